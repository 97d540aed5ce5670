"""Reading arrays for their own sake: to measure what they cost, or to find damage."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fastpipe.formats.protocol import StoredArray

_BANDS_SAMPLED = 5
_MOST_SAMPLED_BYTES = 512 * 2**20


class Cost(NamedTuple):
    """Means for one row."""

    stored_bytes: float
    decoded_bytes: float
    decode_seconds: float


def band_count(array: StoredArray) -> int:
    return -(-(array.shape or (1,))[0] // array.band_rows)


def sample_cost(array: StoredArray) -> Cost | None:
    """From a few bands spread over the array. None if it has no rows, or bands too large."""
    total = (array.shape or (1,))[0]
    shape = (min(array.band_rows, total), *array.shape[1:])
    band_bytes = max(1, math.prod(shape) * array.dtype.itemsize)
    count = min(_BANDS_SAMPLED, band_count(array), _MOST_SAMPLED_BYTES // band_bytes)
    if not count:
        return None
    room = np.empty(shape, array.dtype)
    rows, stored, decoded, seconds = 0, 0, 0, 0.0
    for number in range(count):
        band = number * band_count(array) // count
        out = room[: total - band * array.band_rows]
        [fetched] = array.fetch([band])
        if not number:  # page faults and imports are not the codec's cost
            array.read_band(band, out, fetched)
        start = time.perf_counter()
        array.read_band(band, out, fetched)
        seconds += time.perf_counter() - start
        rows += len(out)
        stored += array.size_of(fetched)
        decoded += sum(map(len, out.flat)) if array.dtype.hasobject else out.nbytes
    return Cost(stored / rows, decoded / rows, seconds / rows)


def verify_bands(arrays: Iterable[StoredArray], threads: int) -> Iterator[list[bool | Exception]]:
    """What `StoredArray.verify` finds in each band of each array, in order."""
    bands = ((array, band) for array in arrays for band in range(band_count(array)))
    with ThreadPoolExecutor(threads) as pool:
        # In lots, since `map` would queue a billion bands at once.
        while lot := list(itertools.islice(bands, 32 * threads)):
            yield from pool.map(lambda item: list(item[0].verify(item[1])), lot)
