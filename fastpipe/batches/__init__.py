"""Nested values: walking them, stacking samples into batches, and checking that those agree."""
