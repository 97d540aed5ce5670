"""Carries out takes and loads: in one call of the native core, and what that leaves, in Python."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column
from fastpipe.errors import StoreError
from fastpipe.formats import StoredArray
from fastpipe.formats.chunk_map import FILTERS, InFiles, InRows, InShards
from fastpipe.formats.codecs.libraries import entry_point
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.native import core
from fastpipe.plan import Integers

LEFT_ROW = -1
_UNASKED, _NOT_NATIVE = 0, 1

# The functions that each filter calls, in the order of the core's `Codecs`.
_DEFLATE = "deflate._deflate"
_CODECS = (
    (("zstd",), "numcodecs.zstd", "ZSTD_createDCtx"),
    (("zstd",), "numcodecs.zstd", "ZSTD_freeDCtx"),
    (("zstd",), "numcodecs.zstd", "ZSTD_decompressDCtx"),
    (("blosc",), "numcodecs.blosc", "blosc_decompress_ctx"),
    (("lz4",), "numcodecs.lz4", "LZ4_decompress_safe"),
    (("zlib", "gzip"), _DEFLATE, "libdeflate_alloc_decompressor"),
    (("zlib", "gzip"), _DEFLATE, "libdeflate_free_decompressor"),
    (("zlib",), _DEFLATE, "libdeflate_zlib_decompress_ex"),
    (("gzip",), _DEFLATE, "libdeflate_gzip_decompress_ex"),
    (("lzf",), "h5py.h5z", "lzf_decompress"),
    (("zip",), _DEFLATE, "libdeflate_crc32"),
    (("crc32c",), "google_crc32c._crc32c", "crc32c_value"),
)


_THREAD = threading.local()


def is_native(array: StoredArray) -> bool:
    """Whether the core reads this array's chunks."""
    return _describe(array) is not None


class ColumnReader:
    """Tells the core of each source's array once, when its first band is wanted."""

    def __init__(self, column: Column, decoded_dir: DecodedDir | None = None) -> None:
        self.column, self._decoded_dir = column, decoded_dir
        self.row_bytes = math.prod(column.row_shape) * column.dtype.itemsize
        self.is_native = core is not None and self.row_bytes > 0 and not column.dtype.hasobject
        self.handles = np.full(len(column.arrays), _UNASKED, np.uint64)
        self._descriptions: list[Any] = []  # the handles point into these
        self._lock = threading.Lock()

    def introduce(self, table: Integers) -> bool:
        """Whether the core now knows any of these bands' arrays."""
        with self._lock:
            for source, band in dict(table[:, :2].tolist()).items():
                if self.handles[source] == _UNASKED:
                    array = self.column.arrays[source]
                    described = _describe(array) if self._suits_core(array, band) else None
                    self._descriptions.append(described)
                    self.handles[source] = described[1] if described else _NOT_NATIVE
            if (self.handles == _NOT_NATIVE).all():
                self.is_native = False
        return bool((self.handles[table[:, 0]] != _NOT_NATIVE).any())

    def read_band(self, array: StoredArray, band: int, out: NDArray[Any], fetched: Any) -> None:
        if self._decoded_dir is None:
            array.read_band(band, out, fetched)
        else:
            self._decoded_dir.read_band(array, band, out, fetched)

    def _suits_core(self, array: StoredArray, band: int) -> bool:
        alike = (array.dtype, array.shape[1:]) == (self.column.dtype, self.column.row_shape)
        return alike and (self._decoded_dir is None or array.identity(band) is None)


Readers = Mapping[Column, ColumnReader]


class Take(NamedTuple):
    """`out[i] = arena[rows[i]]`, but a LEFT_ROW is left as it is, and a `blanked` one cleared."""

    arena: NDArray[Any]
    rows: Integers
    out: NDArray[Any]


class Load(NamedTuple):
    """Bands of one column, to be decoded into `out`."""

    reader: ColumnReader
    # For each band: its source, its number there, its count of rows (0 to pass it over), and then
    # the row of `out` at which each of its pages starts.
    table: Integers
    out: NDArray[Any]
    page_rows: int


def blanked(rows: Integers) -> Integers:
    """Marks rows to be cleared. Applied again, it gives them back."""
    return -3 - rows


def carry_out(
    takes: Sequence[Take], loads: Sequence[Load], stop: bytearray, fetched: Sequence[Any] = ()
) -> None:
    """Ends early, with work undone, once `stop[0]` is set. `fetched` serves a lone remote load."""
    native, in_python = list[Load](), list[Load]()
    for load in loads:
        (native if load.reader.is_native and not fetched else in_python).append(load)
    if core is None:
        for take in takes:
            _take(*take)
    elif takes or native:
        for load in _run(takes, native, stop):
            unasked = (load.reader.handles[load.table[:, 0]] == _UNASKED).any()
            again = unasked and load.reader.introduce(load.table)
            for declined in _run((), [load], stop) if again else [load]:
                _load(declined, stop, ())
    for load in in_python:
        _load(load, stop, fetched)


def _run(takes: Sequence[Take], loads: Sequence[Load], stop: bytearray) -> list[Load]:
    """Gives the bands that the core declined."""
    parts = [(arena, rows, out, out.nbytes // rows.size, 0) for arena, rows, out in takes]
    parts += [(r.handles, table, out, r.row_bytes, page_rows) for r, table, out, page_rows in loads]
    try:
        scratch = _THREAD.scratch
    except AttributeError:
        scratch = _THREAD.scratch = core.new_scratch()
    if not (flags := core.run(scratch, stop, parts)):
        return []
    cuts = np.cumsum([len(load.table) for load in loads])[:-1]
    return [
        load._replace(table=load.table[declined])
        for load, declined in zip(loads, np.split(np.frombuffer(flags, bool), cuts), strict=True)
        if declined.any()
    ]


def _take(arena: NDArray[Any], rows: Integers, out: NDArray[Any]) -> None:
    if rows.min() >= 0:
        arena.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice
    elif (rows == LEFT_ROW).any():
        out[rows >= 0], out[rows < LEFT_ROW] = arena[rows[rows >= 0]], 0
    else:
        arena.take(rows, axis=0, out=out, mode="clip")
        out[rows < 0] = 0


def _load(load: Load, stop: bytearray, fetched: Sequence[Any]) -> None:
    arrays, out, page_rows = load.reader.column.arrays, load.out, load.page_rows
    for at, (source, band, rows, *pages) in enumerate(load.table.tolist()):
        if stop[0] or not rows:
            continue
        array, stored = arrays[source], fetched[at] if fetched else None
        if rows <= page_rows and array.dtype == out.dtype:
            load.reader.read_band(array, band, out[pages[0] : pages[0] + rows], stored)
            continue
        decoded = np.empty((rows, *out.shape[1:]), array.dtype)
        load.reader.read_band(array, band, decoded, stored)
        for first, page in zip(range(0, rows, page_rows), pages, strict=False):
            part = decoded[first : first + page_rows]
            out[page : page + len(part)] = part


@cache
def _link(name: str) -> bool:
    """Hands the core the functions that a filter needs. False where a library hides them."""
    for slot, (filters, module, function) in enumerate(_CODECS):
        if name in filters:
            if (address := entry_point(module, function)) is None:
                return False
            core.link_codec(slot, address)
    return True


def _describe(array: StoredArray) -> tuple[Any, int] | None:
    """The core's own description of the array, and its address."""
    try:
        found = None if core is None or array.dtype.hasobject else array.chunk_map()
    except (OSError, StoreError):  # reading a band in Python explains it
        return None
    if found is None or array.band_edges is not None:
        return None
    where, needs = found.where, [*found.filters]
    shard_grid, table, stamp, start = (1,) * len(array.shape), b"", (0, 0), 0
    if isinstance(where, InFiles | InShards):
        kind, names = 3, (where.prefix, *where.suffixes)
        if isinstance(where, InShards):
            kind, shard_grid, needs = 4 + where.index_is_last, where.grid, [*needs, "crc32c"]
    elif isinstance(where, InRows):
        kind, names, stamp, start = 0, (where.path,), where.stamp, where.start
    else:
        kind, names, stamp = 1 + where.is_zip, (where.path,), where.stamp
        table, needs = where.table.astype(np.int64).tobytes(), needs + ["zip"] * where.is_zip
    if not all(map(_link, needs)):
        return None
    described: tuple[Any, int] | None = core.describe(
        kind,
        np.array([array.shape, array.chunk_shape, shard_grid], np.int64).tobytes(),
        array.dtype.itemsize,
        found.swap,
        bytes(map(FILTERS.index, found.filters)),
        b"".join(os.fsencode(name) + b"\0" for name in names),
        table,
        *stamp,
        start,
    )
    return described
