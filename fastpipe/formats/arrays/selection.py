"""A numpy index, taken apart into the parts of chunks that it touches.

The places wanted along each axis are gathered, ascending, into one block. numpy then applies what
is left of the index to that block, so its rules for the shape of a result hold by themselves.
The exception is in `apply_rest`.
"""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan import Integers

Places = range | Integers  # ascending, along one axis
_WHOLE, _REVERSED = slice(None), slice(None, None, -1)


class AxisPart(NamedTuple):
    """What one chunk gives, along one axis."""

    chunk: int
    taken: slice | Integers  # within the chunk
    placed: slice  # within the block


def split_index(index: Any, shape: tuple[int, ...]) -> tuple[list[Places], tuple[Any, ...]]:
    """The places on each of the first axes, and the index left to apply to their block."""
    items = index if isinstance(index, tuple) else (index,)
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    places: list[Places] = []
    rest = []
    for item in items:
        axis = len(places)
        if item is Ellipsis:
            places += map(range, shape[axis : axis + spare])
            spare = 0  # numpy refuses a second one
        elif isinstance(item, slice):
            steps = range(shape[axis])[item]
            places.append(steps if steps.step > 0 else steps[::-1])
            item = _WHOLE if steps.step > 0 else _REVERSED
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            at = operator.index(item)
            if not -shape[axis] <= at < shape[axis]:
                raise _outside(at, axis, shape)
            places.append(range(at % shape[axis], at % shape[axis] + 1))
            item = 0
        elif item is not None:
            numbers = _numbers(item, axis, shape)
            unique, inverse = np.unique(numbers, return_inverse=True)
            places.append(unique)
            item = inverse.reshape(numbers.shape) if numbers.ndim else 0
        rest.append(item)
    return places, tuple(rest)


def apply_rest(block: NDArray[Any], rest: tuple[Any, ...]) -> Any:
    """A lone list of places keeps its axis where it is, as in zarr and h5py.

    For `frames[t, :, :, [0, 1, 2]]`, numpy would move the channels to the front.
    """
    if [item.ndim for item in rest if isinstance(item, np.ndarray)] == [1]:
        block = block[tuple(_WHOLE if isinstance(item, np.ndarray) else item for item in rest)]
        kept = (item for item in rest if not isinstance(item, int))
        rest = tuple(_WHOLE if isinstance(item, slice | None) else item for item in kept)
    return block[rest]


def narrowed(values: NDArray[Any], places: Sequence[Places]) -> NDArray[Any]:
    """One axis at a time, since numpy would pair two arrays up."""
    for axis, within in enumerate(places):
        if isinstance(within, range):
            values = values[(*[_WHOLE] * axis, slice(within.start, within.stop, within.step))]
        elif len(within) < values.shape[axis]:
            values = values.take(within, axis)
    return values


def parts_of(places: Places, starts: Sequence[int]) -> list[AxisPart]:
    """`starts` has each chunk's first place."""
    parts, done = [], 0
    if isinstance(places, range):
        while done < len(places):
            first, step = places[done], places.step
            chunk = _chunk_at(first, starts)
            end = min(starts[chunk + 1], places.stop) if chunk + 1 < len(starts) else places.stop
            taken = slice(first - starts[chunk], end - starts[chunk], step)
            count = -((first - end) // step)
            parts.append(AxisPart(chunk, taken, slice(done, done + count)))
            done += count
    elif len(places):
        if isinstance(starts, range):
            chunks = places // starts.step
        else:
            chunks = np.searchsorted(starts, places, side="right") - 1
        cuts = [0, *(np.flatnonzero(np.diff(chunks)) + 1).tolist(), len(places)]
        for begin, end in pairwise(cuts):
            chunk = int(chunks[begin])
            parts.append(AxisPart(chunk, places[begin:end] - starts[chunk], slice(begin, end)))
    return parts


def _chunk_at(place: int, starts: Sequence[int]) -> int:
    return place // starts.step if isinstance(starts, range) else bisect_right(starts, place) - 1


def _numbers(item: Any, axis: int, shape: tuple[int, ...]) -> Integers:
    given, size = np.asarray(item), shape[axis]
    if given.dtype == bool and given.shape == (size,):
        return np.flatnonzero(given)
    if given.dtype == bool or (given.size and given.dtype.kind not in "iu"):
        raise IndexError(
            f"axis {axis} takes an integer, a slice, an array of integers or a mask of {size} "
            f"bools; got {item!r:.80}"
        )
    outside = (given < -size) | (given >= size)
    if outside.any():
        raise _outside(given[outside][0], axis, shape)
    return given.astype(np.int64) % max(1, size)


def _outside(place: int, axis: int, shape: tuple[int, ...]) -> IndexError:
    return IndexError(f"index {place} is out of bounds for axis {axis} with size {shape[axis]}")
