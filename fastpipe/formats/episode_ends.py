"""Where episodes end: from a list of the ends, checked, or from a column."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError, warn
from fastpipe.formats.protocol import StoredArray, StoredEpisodes
from fastpipe.plan import Integers

_MOST_EPISODES = 10**8


def read_ends(array: StoredArray) -> Integers:
    if len(array.shape) != 1 or array.shape[0] > _MOST_EPISODES:
        raise StoreError(
            f"{array.name} must list episode ends, at most {_MOST_EPISODES:,}; "
            f"its shape is {array.shape}"
        )
    return checked_ends(array.read_all(), array.name)


def episodes_in_column(values: NDArray[Any], where: str) -> StoredEpisodes:
    """An episode ends where the value changes. Ascending whole numbers become their numbers."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise StoreError(f"{where} holds NaN, so it cannot say which episode each row is in")
    ends = np.r_[np.flatnonzero(values[1:] != values[:-1]) + 1, len(values)].astype(np.int64)
    if values.dtype.kind == "b" and values.any() and not (values[1:] & values[:-1]).any():
        warn(
            f"{where} is true for single rows, and each becomes an episode of its own. If it marks "
            "last rows, pass episodes=np.flatnonzero(flags) + 1."
        )
    if values.dtype.kind not in "iu" or not len(values):
        return StoredEpisodes(ends)
    numbers = values[ends - 1].astype(np.int64)
    return StoredEpisodes(ends, numbers if (np.diff(numbers) > 0).all() else None)


def checked_ends(values: Any, where: str) -> Integers:
    ends = np.asarray(values)
    if ends.ndim != 1 or ends.dtype.kind not in "iuf" or not np.array_equal(ends, np.floor(ends)):
        raise StoreError(f"{where} must be a list of whole numbers, each episode's exclusive end")
    ends = ends.astype(np.int64)
    falls = np.flatnonzero(np.diff(ends, prepend=0) < 0)
    if len(falls):
        at = int(falls[0])
        raise StoreError(
            f"{where} must not fall, but entry {at} is {ends[at]} after "
            f"{ends[at - 1] if at else 0}. If these are lengths, pass episodes=np.cumsum(lengths)."
        )
    return ends
