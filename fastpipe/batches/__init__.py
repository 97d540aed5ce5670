"""Nested values: walking them, and stacking samples into batches."""
