"""A list of where episodes end, checked."""

from typing import Any

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.formats.protocol import StoredArray
from fastpipe.plan import Integers

_MOST_EPISODES = 10**8


def read_ends(array: StoredArray) -> Integers:
    if len(array.shape) != 1 or array.shape[0] > _MOST_EPISODES:
        raise StoreError(
            f"{array.name} must list episode ends, at most {_MOST_EPISODES:,}; "
            f"its shape is {array.shape}"
        )
    return checked_ends(array.read_all(), array.name)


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
