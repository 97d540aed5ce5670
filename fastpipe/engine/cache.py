"""What the planner needs of a cache of decoded bands."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastpipe.engine.groups import Group
from fastpipe.engine.located import Piece
from fastpipe.plan import Integers
from fastpipe.support.allocation import lasting_empty

NOTHING = np.zeros(0, np.int64)


class Pressure(NamedTuple):
    """What eviction must know."""

    now: int  # the time of the piece's first batch
    busy_since: int  # a band used at this time or later has a batch yet to be gathered
    open_rows: tuple[Integers, Integers] | None  # anchors that the shuffle will soon come back to
    is_urgent: bool  # nothing else is under way, so even an open band may go


class Admission(NamedTuple):
    rows: Integers  # where the piece's rows will lie in the arenas, shaped (samples, steps)
    fresh: Integers = NOTHING  # the bands that must be loaded for that, in order of need
    needed_by: Integers = NOTHING  # for each, the first of the piece's batches that needs it
    pages: Integers = NOTHING  # and the arena row where each of its pages starts


class Cache(ABC):
    """Only the planning thread touches its tables; reading threads only fill the arenas."""

    reads_ahead = True  # whether planning far ahead may find bands to load

    def __init__(self, group: Group, rows: int, page_rows: int) -> None:
        self.group, self.page_rows = group, page_rows
        self.arenas = [lasting_empty((rows, *c.row_shape), c.dtype) for c in group.columns]

    @abstractmethod
    def prepare(self, piece: Piece, pressure: Pressure) -> Callable[[], Admission] | None:
        """Make room for the piece, and give the call that admits it. None if it cannot fit yet."""

    @abstractmethod
    def forget(self, bands: Integers) -> None:
        """Drop bands that are present, or were counted as such."""

    def note_loaded(self, bands: Integers) -> None:  # noqa: B027
        """The batch that first needed these has been delivered."""


def in_order_of_need(piece: Piece, bands: Integers, absent: Integers) -> tuple[Integers, Integers]:
    """The distinct bands at the flat places `absent`, and the batch that first needs each."""
    fresh, first = np.unique(bands.ravel()[absent], return_index=True)
    needed_by = piece.batch_of_samples()[absent[first] // bands.shape[1]]
    order = needed_by.argsort(kind="stable")
    return fresh[order], needed_by[order]
