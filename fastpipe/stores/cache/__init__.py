"""Copies kept on a local disk."""
