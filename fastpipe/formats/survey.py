"""Reads arrays to measure what they cost to decode, or to find damage."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Describable, Fetchable, Verifiable
from fastpipe.formats.protocol import StoredArray
from fastpipe.support.parallel import map_ahead

_BANDS_SAMPLED, _BANDS_TRIED = 5, 500
_COPIED_BYTES = 32 * 2**20
_MOST_SAMPLED_BYTES = 512 * 2**20


class Cost(NamedTuple):
    """Means for one row."""

    stored_bytes: float
    decoded_bytes: float
    decode_seconds: float
    is_keepable: bool = False  # by `decoded_dir`


def sample_cost(array: StoredArray) -> Cost | None:
    """From a few bands spread over the array. None if it has no rows, or bands too large.

    Bands that cannot be read, as in a partial download, are passed over unless all are so.
    """
    shape = (min(array.band_rows, (array.shape or (1,))[0]), *array.shape[1:])
    band_bytes = max(1, math.prod(shape) * array.dtype.itemsize)
    count = min(_BANDS_SAMPLED, array.band_count, _MOST_SAMPLED_BYTES // band_bytes)
    if not count:
        return None
    room, failures = np.empty(shape, array.dtype), []
    totals: list[tuple[float, ...]] = []
    spread = (n * array.band_count // many for many in (count, _BANDS_TRIED) for n in range(many))
    for band in dict.fromkeys(spread):
        try:
            totals.append(_cost_of(array, band, room, is_warm=bool(totals)))
        except (OSError, StoreError) as error:
            failures.append(error)
        if len(totals) == count or (failures and array.is_remote):
            break
    if not totals:
        raise failures[0]
    rows, stored, decoded, seconds, keepable = np.sum(totals, axis=0).tolist()
    return Cost(stored / rows, decoded / rows, seconds / rows, keepable > 0)


def _cost_of(array: StoredArray, band: int, room: NDArray[Any], is_warm: bool) -> tuple[float, ...]:
    out = room[: len(array.rows_of(band))]
    fetched = array.fetch([band]).result()[0] if isinstance(array, Fetchable) else None
    if not is_warm:  # page faults and imports are not the codec's cost
        array.read_band(band, out, fetched)
    start = time.perf_counter()
    array.read_band(band, out, fetched)
    seconds = time.perf_counter() - start
    size = sum(map(len, out.flat)) if array.dtype.hasobject else out.nbytes
    stored = array.stored_bytes(band) if isinstance(array, Describable) else size
    keepable = not array.dtype.hasobject and array.identity(band) is not None
    return len(out), stored, size, seconds, keepable


def seconds_to_read_decoded(size: float) -> float:
    """The time to read `size` bytes of `decoded_dir` from the page cache: a copy and a CRC."""
    source, target = np.ones(_COPIED_BYTES, np.uint8), np.ones(_COPIED_BYTES, np.uint8)
    start = time.perf_counter()
    np.copyto(target, source)
    zlib_ng.crc32(target.data)
    return (time.perf_counter() - start) * size / _COPIED_BYTES


def verify_bands(arrays: Iterable[StoredArray], threads: int) -> Iterator[list[bool | Exception]]:
    """For each band of each array, in order: each chunk's error, or else whether it is present."""
    bands = ((array, band) for array in arrays for band in range(array.band_count))
    return map_ahead(lambda item: _verify(*item), bands, threads, ahead=32)


def _verify(array: StoredArray, band: int) -> list[bool | Exception]:
    if isinstance(array, Verifiable):
        return list(array.verify(band))
    try:
        array.new_band(band)
    except (OSError, StoreError) as error:
        return [error]
    return [True]
