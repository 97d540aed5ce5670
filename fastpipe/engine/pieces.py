"""Sample numbers to the rows and bands that they need, worked out for many batches at once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastpipe.datasets.fields import Field
from fastpipe.engine.groups import Group
from fastpipe.plan import Integers
from fastpipe.plan.lanes import Holds
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.schedule import Span
from fastpipe.plan.windows import Window

_ROWS_AT_ONCE = 2**16


class Located:
    """The rows of some consecutive batches. Every array here has one row per sample."""

    def __init__(self, samples: Integers, index: SampleIndex, windows: Sequence[Window]) -> None:
        self.anchors = index.locate(samples)
        self.windows = [window.rows(self.anchors) for window in windows]
        self._numbers = {window: number for number, window in enumerate(windows)}
        self._bands: dict[Group, tuple[Integers, Integers]] = {}
        self._rows: dict[Group, Integers] = {}

    def rows(self, group: Group) -> Integers:
        """The rows of all the group's windows, side by side."""
        if group not in self._rows:
            parts = [self.windows[self._numbers[window]][0] for window in group.windows]
            self._rows[group] = parts[0] if len(parts) == 1 else np.column_stack(parts)
        return self._rows[group]

    def bands(self, group: Group) -> tuple[Integers, Integers]:
        """The band of each of `rows`, and its place there."""
        if group not in self._bands:
            self._bands[group] = group.grid.locate(self.rows(group))
        return self._bands[group]


class Piece(NamedTuple):
    """A batch, or part of one whose chunks do not fit the cache together."""

    located: Located
    start: int
    stop: int
    holds: Holds | None
    is_part: bool = False
    ends_batch: bool = True

    def halves(self) -> tuple["Piece", "Piece"]:
        middle = (self.start + self.stop) // 2
        return (
            Piece(self.located, self.start, middle, self.holds, True, False),
            Piece(self.located, middle, self.stop, self.holds, True, self.ends_batch),
        )


def distinct_windows(fields: Sequence[Field]) -> list[Window]:
    return list(dict.fromkeys(field.window for field in fields))


def pieces_of(spans: Iterator[Span], index: SampleIndex, windows: list[Window]) -> Iterator[Piece]:
    rows_per_sample = sum(len(window.steps) for window in windows)
    for samples, cuts, holds in spans:
        step = max(1, _ROWS_AT_ONCE // (rows_per_sample * cuts[1]))
        for number in range(0, len(cuts) - 1, step):
            some = cuts[number : number + step + 1]
            begin, end = some[0], some[-1]
            located = Located(samples[begin:end], index, windows)
            held = holds and holds.between(begin, end)
            for start, stop in pairwise(some):
                yield Piece(located, start - begin, stop - begin, held)
