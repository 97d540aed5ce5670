"""The cache for a shuffle of bands of one row, where no row is worth more than another."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastpipe.engine.cache import Cache, Placement, Situation
from fastpipe.engine.groups import Group
from fastpipe.engine.located import Batches
from fastpipe.native.calls import LEFT_ROW, TO
from fastpipe.plan import Integers


class FirstComeCache(Cache):
    """A row has one slot, and stays there for good if it finds that free.

    An epoch uses a row once, so looking ahead could gain nothing. Every other row is decoded
    straight into its batch, since passing through a cache would only cost a copy.
    """

    def __init__(self, group: Group, slots: int) -> None:
        super().__init__(group, slots)
        self._holders = np.full(slots, -1, np.int64)

    def prepare(self, batches: Batches, situation: Situation) -> Callable[[], Placement]:
        return partial(self._place, batches.located.rows(self.group)[batches.samples])

    def withdraw(self, runs: list[Integers]) -> None:
        for part in runs:
            self._holders[part[:, TO]] = -1

    def _place(self, rows: Integers) -> Placement:
        slots = rows % len(self._holders)
        claims = np.flatnonzero(self._holders[slots] < 0)
        if not len(claims):
            return Placement(np.where(self._holders[slots] == rows, slots, LEFT_ROW))
        claims = np.sort(claims[np.unique(slots.ravel()[claims], return_index=True)[1]])
        fresh, taken = rows.ravel()[claims], slots.ravel()[claims]
        self._holders[taken] = fresh
        runs = self.group.grid.runs(fresh, np.ones_like(fresh), taken)
        placed = np.where(self._holders[slots] == rows, slots, LEFT_ROW)
        return Placement(placed, runs, claims // rows.shape[1])
