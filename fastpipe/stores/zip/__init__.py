"""Zip files, local or remote."""
