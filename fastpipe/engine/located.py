"""Sample numbers to the rows that they need, worked out for many batches at once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Field
from fastpipe.engine.groups import Group
from fastpipe.engine.lookahead import Lookahead
from fastpipe.plan import Integers
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.windows import Window

ROWS_AT_ONCE = 2**16


class Located:
    """The rows of some consecutive samples. Every array here has one row for each sample."""

    def __init__(
        self, samples: Integers, time: int, index: SampleIndex, windows: Sequence[Window]
    ) -> None:
        self.time, self.anchors = time, index.locate(samples)
        self.windows = {window: window.rows(self.anchors) for window in windows}
        self._rows: dict[Group, Integers] = {}
        self._derived: dict[int, NDArray[Any]] = {}

    def rows(self, group: Group) -> Integers:
        """The rows of all the group's windows, side by side: shaped (samples, steps)."""
        if group not in self._rows:
            self._rows[group] = np.column_stack([self.windows[w][0] for w in group.windows])
        return self._rows[group]

    def derived(self, field: Field) -> NDArray[Any]:
        """The values of a field that has no column."""
        if id(field) not in self._derived:
            values = field.derive(self.anchors, self.windows[field.window][1])
            self._derived[id(field)] = np.ascontiguousarray(values)
        return self._derived[id(field)]


class Batches(NamedTuple):
    """Consecutive batches that are planned together."""

    located: Located
    cuts: list[int]  # batch i has the located samples from cuts[i] up to cuts[i + 1]

    @property
    def size(self) -> int:
        return len(self.cuts) - 1

    @property
    def longest(self) -> int:
        return max(end - start for start, end in pairwise(self.cuts))

    @property
    def samples(self) -> slice:
        return slice(self.cuts[0], self.cuts[-1])

    @property
    def times(self) -> range:
        return range(self.located.time + self.cuts[0], self.located.time + self.cuts[-1])

    def split(self, count: int) -> tuple["Batches", "Batches"]:
        located, cuts = self
        return Batches(located, cuts[: count + 1]), Batches(located, cuts[count:])


def locate(lookahead: Lookahead, index: SampleIndex, fields: Sequence[Field]) -> Iterator[Batches]:
    windows = list(dict.fromkeys(field.window for field in fields))
    rows_per_sample = sum(len(window.steps) for window in windows)
    for time, span in iter(lookahead.take, None):
        step = max(1, ROWS_AT_ONCE // (rows_per_sample * span.cuts[1]))
        for number in range(0, len(span.cuts) - 1, step):
            cuts = span.cuts[number : number + step + 1]
            located = Located(span.samples[cuts[0] : cuts[-1]], time + cuts[0], index, windows)
            yield Batches(located, [cut - cuts[0] for cut in cuts])
