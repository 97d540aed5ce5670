"""What the planner needs of a cache of decoded rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastpipe.engine.groups import Group
from fastpipe.engine.located import Batches
from fastpipe.engine.lookahead import Lookahead
from fastpipe.native.calls import LEFT_ROW
from fastpipe.plan import Integers
from fastpipe.support.allocation import lasting_empty

NOTHING = np.zeros(0, np.int64)


class Situation(NamedTuple):
    """Where the pass stands when some batches are planned."""

    lookahead: Lookahead
    # For each sample, ascending: a band that it is the first to need may take any slot that is
    # out of use by this time.
    free_by: Integers
    is_urgent: bool  # the batches should be planned now, even if rows must be decoded again
    is_idle: bool  # no batch is under way, so waiting would free nothing


class Placement(NamedTuple):
    """Where some batches' rows will lie, and what must be read for that."""

    # In the arenas, shaped (samples, steps). A LEFT_ROW is read straight into its batch.
    rows: Integers
    runs: Integers = NOTHING  # to be read into the arenas, in order of need
    needed_at: Integers = NOTHING  # for each run, the first of the samples that needs its band
    free_at: Integers = NOTHING  # for each run, the time until which its slot is still in use


class Cache:
    """As it stands, this one keeps nothing.

    Only the planning thread touches a cache's tables. Reading threads only fill its arenas.
    """

    reads_ahead = False  # whether planning far ahead may find rows to read
    most_samples = 2**62  # that should make one request

    def __init__(self, group: Group, rows: int = 0) -> None:
        self.group = group
        self.arenas = [lasting_empty((rows, *c.row_shape), c.dtype) for c in group.columns]

    def prepare(self, batches: Batches, situation: Situation) -> Callable[[], Placement] | None:
        """Make room, and give the call that places the batches. None if they should wait."""
        rows = batches.located.rows(self.group)[batches.samples]
        return lambda: Placement(np.full_like(rows, LEFT_ROW))

    def withdraw(self, runs: list[Integers]) -> None:
        """A pass gives the cache up. The reading of these runs may not have finished."""
