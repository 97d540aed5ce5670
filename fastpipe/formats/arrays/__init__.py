"""`open_arrays`: any format as it is stored, for code that was written for zarr or h5py."""

from fastpipe.formats.arrays.array import CachedArray
from fastpipe.formats.arrays.tree import ArrayGroup, open_arrays

__all__ = ["ArrayGroup", "CachedArray", "open_arrays"]
