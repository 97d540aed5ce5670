"""Where a local array's chunks lie and how they are encoded, in values that C can read.

Chunks are numbered in C order over the array's grid, so those of one band are consecutive. Edge
chunks are stored at full size. The native core declines any band that is not as described here,
absent chunks included, and `StoredArray.read_band` then reads it or explains it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Stamp = tuple[int, int, int, int]  # a file's size, mtime, inode and ctime, as `stores` notes them

# What the core can undo. "shuffle" is by the size of an item, "lz4" has numcodecs' header, and
# "lzf" and "fletcher32" are HDF5's.
FILTERS = ("zstd", "blosc", "lz4", "zlib", "gzip", "lzf", "shuffle", "crc32c", "fletcher32")


class InRows(NamedTuple):
    """Whole rows, one after another in a file, with no padding after the last."""

    path: str
    stamp: Stamp
    start: int


class InTable(NamedTuple):
    """Anywhere in one file."""

    path: str
    stamp: Stamp
    # A row for each chunk: its start, its length (0 if absent), and a bit for each filter that it
    # skipped. In a zip: the start of its header, its length, and its CRC-32, above which
    # lie the top 31 bits of its name's.
    table: NDArray[np.int64]
    is_zip: bool = False


class InCopies(NamedTuple):
    """Band b is the file `f"{prefix}{b}"` in `decoded_dir`, in checked blocks of one chunk each."""

    prefix: str
    sharing: int = 1  # if above 1, band b is block `b % sharing` of file number `b // sharing`


class InFiles(NamedTuple):
    """Chunk j of band b is the whole file `f"{prefix}{b}{suffixes[j]}"`."""

    prefix: str
    suffixes: tuple[str, ...]


class InShards(NamedTuple):
    """Zarr's shards, named as `InFiles` names chunks. An index is little-endian, with a CRC-32C."""

    prefix: str
    suffixes: tuple[str, ...]
    grid: tuple[int, ...]  # of the chunks within a shard
    index_is_last: bool


class ChunkMap(NamedTuple):
    where: InRows | InTable | InCopies | InFiles | InShards
    chunk_shape: tuple[int, ...]
    filters: tuple[str, ...] = ()  # of FILTERS, in the order of encoding
    swap: int = 0  # the width of the numbers whose bytes are stored in reverse, if they are


def swapped_width(stored: np.dtype[Any]) -> int:
    """The `swap` of a ChunkMap."""
    return 0 if stored.isnative else stored.alignment if stored.kind in "cU" else stored.itemsize
