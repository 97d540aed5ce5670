"""Reading arrays for their own sake: to measure what they cost, or to find damage."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Describable, Fetchable, Verifiable
from fastpipe.formats.protocol import StoredArray

_BANDS_SAMPLED = 5
_MOST_SAMPLED_BYTES = 512 * 2**20


class Cost(NamedTuple):
    """Means for one row."""

    stored_bytes: float
    decoded_bytes: float
    decode_seconds: float


def sample_cost(array: StoredArray) -> Cost | None:
    """From a few bands spread over the array. None if it has no rows, or bands too large."""
    shape = (min(array.band_rows, (array.shape or (1,))[0]), *array.shape[1:])
    band_bytes = max(1, math.prod(shape) * array.dtype.itemsize)
    count = min(_BANDS_SAMPLED, array.band_count, _MOST_SAMPLED_BYTES // band_bytes)
    if not count:
        return None
    room = np.empty(shape, array.dtype)
    rows, stored, decoded, seconds = 0, 0, 0, 0.0
    for number in range(count):
        band = number * array.band_count // count
        out = room[: len(array.rows_of(band))]
        fetched = array.fetch([band]).result()[0] if isinstance(array, Fetchable) else None
        if not number:  # page faults and imports are not the codec's cost
            array.read_band(band, out, fetched)
        start = time.perf_counter()
        array.read_band(band, out, fetched)
        seconds += time.perf_counter() - start
        rows += len(out)
        size = sum(map(len, out.flat)) if array.dtype.hasobject else out.nbytes
        stored += array.stored_bytes(band) if isinstance(array, Describable) else size
        decoded += size
    return Cost(stored / rows, decoded / rows, seconds / rows)


def verify_bands(arrays: Iterable[StoredArray], threads: int) -> Iterator[list[bool | Exception]]:
    """For each band of each array, in order: each chunk's error, or else whether it is present."""
    bands = ((array, band) for array in arrays for band in range(array.band_count))
    with ThreadPoolExecutor(threads) as pool:
        # In lots, since `map` would queue a billion bands at once.
        while lot := list(itertools.islice(bands, 32 * threads)):
            yield from pool.map(lambda item: _verify(*item), lot)


def _verify(array: StoredArray, band: int) -> list[bool | Exception]:
    if isinstance(array, Verifiable):
        return list(array.verify(band))
    try:
        array.new_band(band)
    except (OSError, StoreError) as error:
        return [error]
    return [True]
