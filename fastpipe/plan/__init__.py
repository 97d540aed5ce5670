"""Which rows make a sample, and which samples make a batch. Integers only: no data, no torch.

A saved state replays this arithmetic from its recipe. A change to the order that a recipe gives
needs a new `recipe.ALGORITHM`, with the old one kept in `loaders/migrate.py`.
"""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def offsets_of(lengths: Integers) -> Integers:
    """Where each length starts when they are laid end to end, and then their total."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def segment_of(offsets: Integers, values: Integers) -> Integers:
    """For each value, the last of the ascending `offsets` that is not past it."""
    return offsets.searchsorted(values, side="right") - 1
