"""Writes any dataset to a Zarr store that ChunkLoader reads fast."""

from fastpipe.convert.conversion import to_zarr

__all__ = ["to_zarr"]
