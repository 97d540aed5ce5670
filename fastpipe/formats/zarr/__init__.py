"""Zarr, formats 2 and 3: metadata, codecs and shards, parsed here to keep them off the hot path."""
