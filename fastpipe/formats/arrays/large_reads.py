"""Reads of many rows, which go straight into their result where the cache would only slow them."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.formats.arrays.selection import AxisPart, Places, narrowed, parts_of
from fastpipe.formats.contiguous import ContiguousArray
from fastpipe.formats.protocol import StoredArray
from fastpipe.formats.reading import Load, Reader, carry_out
from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.grid import Grid
from fastpipe.support.allocation import aligned_empty
from fastpipe.support.cpus import usable_cores
from fastpipe.support.parallel import map_concurrently

# Up to so many bands, the cache costs less than setting up a read.
_FEW_BANDS, _FEW_CONTIGUOUS_BANDS, _LARGE_BYTES = 8, 2, 2**20
_SMALL_CHUNK_BYTES = 4096  # decoding one costs about as much as finding it in the cache
_PIECE_BYTES = 4 * 2**20
_GAP_BYTES = 4096  # between wanted rows, up to which one read is cheaper than two
_THREADED_BYTES = 32 * 2**20


def is_large(array: StoredArray, places: list[Places], cache_bytes: int) -> bool:
    """Whether it wants many chunks that are cheap to read again, or more than the cache holds."""
    if array.is_remote or array.band_edges is not None or array.dtype.hasobject or not places:
        return False
    rows, nbytes = places[0], len(places[0]) * _row_bytes(array)
    few = _FEW_CONTIGUOUS_BANDS if isinstance(array, ContiguousArray) else _FEW_BANDS
    if not nbytes or (len(rows) <= few * array.band_rows and nbytes < _LARGE_BYTES):
        return False
    chunk = array.chunk_shape
    sides = zip(places[1:], chunk[1:], array.shape[1:], strict=False)
    if any(len(within) < size and side < size for within, side, size in sides):
        return False  # a patch needs only some of a band's chunks
    is_small = math.prod(chunk) * array.dtype.itemsize <= _SMALL_CHUNK_BYTES
    return array.is_raw or is_small or (nbytes > cache_bytes and len(rows) > array.band_rows)


def read_large(array: StoredArray, places: list[Places]) -> NDArray[Any]:
    """In pieces of whole bands, so that none is decoded twice and little waits to be narrowed."""
    block = aligned_empty((*map(len, places), *array.shape[len(places) :]), array.dtype)
    step = array.band_rows * max(1, _PIECE_BYTES // (array.band_rows * _row_bytes(array)))
    pieces = parts_of(places[0], range(0, array.shape[0], step))
    threads = usable_cores() if block.nbytes > _THREADED_BYTES else 1
    map_concurrently(partial(_read_piece, array, places, block), pieces, threads > 1, threads)
    return block


def _read_piece(
    array: StoredArray, places: list[Places], block: NDArray[Any], piece: AxisPart
) -> None:
    rows, out = places[0][piece.placed], block[piece.placed]
    first, end = int(rows[0]), int(rows[-1]) + 1
    is_dense = (end - first - len(rows)) * _row_bytes(array) <= len(rows) * _GAP_BYTES
    shape = (end - first if is_dense else len(rows), *array.shape[1:])
    values = out if shape == out.shape else aligned_empty(shape, array.dtype)
    if not is_dense:
        _read_runs(array, np.asarray(rows), np.ones(len(rows), np.int64), values)
    elif isinstance(array, ContiguousArray):
        array.read_from(first, values)
    else:
        starts = np.arange(first - first % array.band_rows, end, array.band_rows).clip(first)
        _read_runs(array, starts, np.diff(starts, append=end), values)
    if values is not out:
        kept = range(0, end - first, rows.step) if isinstance(rows, range) else rows - first
        out[...] = narrowed(values, [kept if is_dense else range(len(rows)), *places[1:]])


def _read_runs(array: StoredArray, starts: Integers, counts: Integers, out: NDArray[Any]) -> None:
    grid = Grid(np.array(array.shape[:1]), np.array([array.band_rows]))
    runs = grid.runs(starts, counts, offsets_of(counts)[:-1])
    carry_out((), [Load(Reader([array], array.dtype), runs, out)], bytearray(1))


def _row_bytes(array: StoredArray) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize
