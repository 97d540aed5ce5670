"""Where episodes end: from a list of the ends, checked, or from a column."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.protocol import StoredArray, StoredEpisodes
from fastpipe.plan import Integers

_MOST_EPISODES = 10**8
_LAST_ROW = re.compile(r"done|terminal|terminat|truncat|time_?out|last|(?<![a-z])end", re.I)
_FIRST_ROW = re.compile(r"first|start|begin", re.I)
_RLDS_FLAG = re.compile(r"is_(first|last)\b")  # true once in each episode, even in one of one row


def read_ends(array: StoredArray) -> Integers:
    if len(array.shape) != 1 or array.shape[0] > _MOST_EPISODES:
        raise StoreError(
            f"{array.name} must list episode ends, at most {_MOST_EPISODES:,}; "
            f"its shape is {array.shape}"
        )
    return checked_ends(array.read_all(), array.name)


def episodes_in_column(values: NDArray[Any], where: str, flags: bool = True) -> StoredEpisodes:
    """An episode ends where the value changes, or as `flags` on single rows say.

    Ascending whole numbers become the episodes' numbers.
    """
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise StoreError(
            f"{where} holds NaN, so it cannot say which episode each row is in. Pass the ends, or "
            "None, as episodes=."
        )
    if flags and (ends := _flagged_ends(values, where)) is not None:
        return StoredEpisodes(ends)
    ends = np.r_[np.flatnonzero(values[1:] != values[:-1]) + 1, len(values)].astype(np.int64)
    if values.dtype.kind not in "iu" or not len(values):
        return StoredEpisodes(ends)
    numbers = values[ends - 1].astype(np.int64)
    return StoredEpisodes(ends, numbers if (np.diff(numbers) > 0).all() else None)


def _flagged_ends(values: NDArray[Any], where: str) -> Integers | None:
    """None unless the values are flags on each episode's last row, or on its first."""
    if values.dtype.kind not in "biuf" or not values.any() or not np.isin(values, (0, 1)).all():
        return None
    name, rows = re.split(r"[/\\]", where)[-1], np.flatnonzero(values)
    is_last, is_first = bool(_LAST_ROW.search(name)), bool(_FIRST_ROW.search(name))
    repeats = rows[1:][np.diff(rows) == 1]
    if is_last == is_first:
        # Otherwise the values take turns, or are the numbers of episodes 0 and 1.
        are_single = 2 * len(repeats) < len(rows)
        are_few = len(rows) - len(repeats) > 1 and 2 * len(rows) < len(values)
        if not (are_single and (are_few or values.dtype.kind == "b")):
            return None
        is_first, is_last = bool(values[0]), bool(values[-1])
    if (len(repeats) and not _RLDS_FLAG.search(name)) or (is_first and is_last):
        cause = "its first and last row"
        cause = f"rows {repeats[0] - 1} and {repeats[0]}" if len(repeats) else cause
        raise StoreError(
            f"{where} is true for {cause}, so it is not clear where its episodes end. Pass the "
            "ends: episodes=np.flatnonzero(flags) + 1, if each true row is an episode's last."
        )
    return np.union1d(rows[rows > 0] if is_first else rows + 1, [len(values)]).astype(np.int64)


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
