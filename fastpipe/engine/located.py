"""Sample numbers to the rows and bands that they need, worked out for many batches at once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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

    def __init__(self, span: Span, index: SampleIndex, windows: Sequence[Window]) -> None:
        self.anchors = index.locate(span.samples)
        self.holds: Holds | None = span.holds
        self.batches = np.repeat(np.arange(len(span.cuts) - 1), np.diff(span.cuts))
        self.windows = {window: window.rows(self.anchors) for window in windows}
        self._bands: dict[Group, tuple[Integers, Integers]] = {}
        self._rows: dict[Group, Integers] = {}
        self._derived: dict[int, NDArray[Any]] = {}

    def rows(self, group: Group) -> Integers:
        """The rows of all the group's windows, side by side: shaped (samples, steps)."""
        if group not in self._rows:
            self._rows[group] = np.column_stack([self.windows[w][0] for w in group.windows])
        return self._rows[group]

    def bands(self, group: Group) -> tuple[Integers, Integers]:
        """The band of each of `rows`, and its place there."""
        if group not in self._bands:
            self._bands[group] = group.grid.locate(self.rows(group))
        return self._bands[group]

    def derived(self, field: Field) -> NDArray[Any]:
        """The values of a field that has no column."""
        if id(field) not in self._derived:
            values = field.derive(self.anchors, self.windows[field.window][1])
            self._derived[id(field)] = np.ascontiguousarray(values)
        return self._derived[id(field)]


class Piece(NamedTuple):
    """Batches that are planned together; or a part of one whose bands do not fit together."""

    located: Located
    cuts: list[int]  # batch i has the located samples from cuts[i] up to cuts[i + 1]
    is_part: bool = False
    ends_batch: bool = True

    @property
    def samples(self) -> slice:
        return slice(self.cuts[0], self.cuts[-1])

    def batch_of_samples(self) -> Integers:
        """Counted from this piece's first."""
        batches = self.located.batches[self.samples]
        return np.asarray(batches - batches[0])

    def split(self, batches: int) -> tuple["Piece", "Piece"]:
        return Piece(self.located, self.cuts[: batches + 1]), Piece(
            self.located, self.cuts[batches:]
        )

    def halves(self) -> tuple["Piece", "Piece"]:
        """Of a single batch."""
        start, stop = self.cuts
        middle = (start + stop) // 2
        return (
            Piece(self.located, [start, middle], True, False),
            Piece(self.located, [middle, stop], True, self.ends_batch),
        )


def pieces_of(
    spans: Iterator[Span], index: SampleIndex, fields: Sequence[Field]
) -> Iterator[Piece]:
    windows = list(dict.fromkeys(field.window for field in fields))
    rows_per_sample = sum(len(window.steps) for window in windows)
    for span in spans:
        step = max(1, _ROWS_AT_ONCE // (rows_per_sample * span.cuts[1]))
        for number in range(0, len(span.cuts) - 1, step):
            some = span.cuts[number : number + step + 1]
            begin, end, cuts = some[0], some[-1], [cut - some[0] for cut in some]
            holds = span.holds and span.holds.between(begin, end)
            yield Piece(Located(Span(span.samples[begin:end], cuts, holds), index, windows), cuts)
