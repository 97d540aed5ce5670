"""The core's functions, as Python calls them. Each declines whatever it cannot do."""

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.native import core as core
from fastpipe.native.chunk_map import FILTERS, ChunkMap, InCopies, InFiles, InRows, InTable

# The columns of a table of runs: COUNT rows from row FIRST of a band go to row TO onwards. KEY is
# that of the band's copy in `decoded_dir`. A band's runs stand together, and it is decoded once.
SOURCE, BAND, FIRST, COUNT, TO, KEY = range(6)
NOT_NATIVE = 1  # the handle of an array that the core does not read
LEFT_ROW = -1
# (arena, rows, out), for `out[i] = arena[rows[i]]`. A LEFT_ROW is left as it is, and a row below
# that is cleared.
Take = tuple[NDArray[Any], NDArray[np.int64], NDArray[Any]]

# The functions that each filter calls, in the order of the core's `Codecs`.
_DEFLATE = "deflate._deflate"
_CODECS = (
    (("zstd",), "numcodecs.zstd", "ZSTD_createDCtx"),
    (("zstd",), "numcodecs.zstd", "ZSTD_freeDCtx"),
    (("zstd",), "numcodecs.zstd", "ZSTD_decompressDCtx"),
    (("zstd",), "numcodecs.zstd", "ZSTD_DCtx_reset"),
    (("zstd",), "numcodecs.zstd", "ZSTD_decompressStream"),
    (("blosc",), "numcodecs.blosc", "blosc_decompress_ctx"),
    (("lz4",), "numcodecs.lz4", "LZ4_decompress_safe"),
    (("zlib", "gzip"), _DEFLATE, "libdeflate_alloc_decompressor"),
    (("zlib", "gzip"), _DEFLATE, "libdeflate_free_decompressor"),
    (("zlib",), _DEFLATE, "libdeflate_zlib_decompress_ex"),
    (("gzip",), _DEFLATE, "libdeflate_gzip_decompress_ex"),
    (("lzf",), "h5py.h5z", "lzf_decompress"),
    (("crc32",), _DEFLATE, "libdeflate_crc32"),
    (("crc32c",), "google_crc32c._crc32c", "crc32c_value"),
)
_WAYS = ("whole", "ranges", "blocks", "streamed")
_THREAD = threading.local()


class Described(NamedTuple):
    """The core's own record of an array."""

    owner: Any  # keeps the record alive
    handle: int


def entry_point(module: str, name: str) -> int | None:
    """The address of a function in an extension module, or in a library that it links."""
    try:
        library = ctypes.CDLL(import_module(module).__file__)
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    except (ImportError, OSError, AttributeError):
        return None


def can_decode(filters: Sequence[str]) -> bool:
    return core is not None and all(map(_link, filters))


def describe(
    chunks: ChunkMap, shape: tuple[int, ...], band_rows: int, item_bytes: int
) -> Described | None:
    where, needs = chunks.where, [*chunks.filters]
    shard_grid, table, stamp, start = (1,) * len(shape), b"", (0, 0, 0, 0), 0
    names: tuple[str, ...]
    if isinstance(where, InRows):
        kind, names, stamp, start = 0, (where.path,), where.stamp, where.start
    elif isinstance(where, InTable):
        kind, names, stamp = 1 + where.is_zip, (where.path,), where.stamp
        table, needs = where.table.astype(np.int64).tobytes(), needs + ["crc32"] * where.is_zip
    elif isinstance(where, InCopies):
        kind, names, needs, start = 3, (where.prefix, ""), ["crc32"], where.sharing
    else:
        kind, names = 4, (where.prefix, *where.suffixes)
        if not isinstance(where, InFiles):
            kind, shard_grid, needs = 5 + where.index_is_last, where.grid, [*needs, "crc32c"]
    if not can_decode(needs):
        return None
    found = core.describe(
        kind,
        np.array([shape, chunks.chunk_shape, shard_grid], np.int64).tobytes(),
        band_rows,
        item_bytes,
        chunks.swap,
        _numbered(chunks.filters),
        b"".join(os.fsencode(name) + b"\0" for name in names),
        table,
        *stamp,
        start,
    )
    return Described(*found) if found else None


def run(
    takes: Sequence[Take],
    loads: Sequence[tuple[NDArray[np.uint64], NDArray[np.int64], NDArray[Any]]],
    stop: bytearray,
) -> NDArray[np.bool_] | None:
    """Does it all in one release of the GIL, or ends early once `stop[0]` is set.

    A load is a handle for each source, a table of runs, and their memory. If any run was declined,
    the result has a flag for each run of each load.
    """
    if core is None:
        for take in takes:
            _take(*take)
        return np.ones(sum(len(runs) for _, runs, _ in loads), bool)
    flags = core.run(_scratch(), stop, [*takes, *loads], len(takes))
    return np.frombuffer(flags, bool) if flags else None


def read_band(array: Described, band: int, out: NDArray[Any]) -> bool:
    """Whether `out` now holds the band's first rows."""
    return read_runs(array, np.array([[0, band, 0, len(out), 0, 0]], np.int64), out)


def read_runs(array: Described, runs: NDArray[np.int64], out: NDArray[Any]) -> bool:
    return run((), [(np.array([array.handle], np.uint64), runs, out)], bytearray(1)) is None


def decode(
    filters: tuple[str, ...], item_bytes: int, data: memoryview, out: memoryview, skipped: int = 0
) -> bool:
    """Whether undoing the filters, less those with a bit in `skipped`, has filled `out` exactly."""
    return can_decode(filters) and core.decode(
        _scratch(), _numbered(filters), item_bytes, skipped, data, out
    )


def peek(array: Described, band: int) -> tuple[str, int] | None:
    """How parts of the band's first chunk would be read, and the size of its Blosc blocks."""
    found = core.peek(_scratch(), array.owner, band)
    return (_WAYS[found[0]], found[1]) if found else None


def _take(arena: NDArray[Any], rows: NDArray[np.int64], out: NDArray[Any]) -> None:
    if (rows == LEFT_ROW).any():
        out[rows >= 0] = arena[rows[rows >= 0]]
    else:
        arena.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice
    out[rows < LEFT_ROW] = 0


def _scratch() -> Any:
    if not hasattr(_THREAD, "scratch"):
        _THREAD.scratch = core.new_scratch()
    return _THREAD.scratch


@cache
def _numbered(filters: tuple[str, ...]) -> bytes:
    return bytes(map(FILTERS.index, filters))


@cache
def _link(name: str) -> bool:
    """Hands the core the functions that a filter needs. False where a library hides them."""
    for slot, (filters, module, function) in enumerate(_CODECS):
        if name in filters:
            if (address := entry_point(module, function)) is None:
                return False
            core.link_codec(slot, address)
    return True
