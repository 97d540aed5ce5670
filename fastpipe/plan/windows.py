"""Anchor rows to the rows of a window."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan import Integers
from fastpipe.plan.samples import Anchors
from fastpipe.support.cached import cached_property

PAD_MODES = ("edge", "zeros", "stride")
LONGEST_WINDOW = 2**16
FARTHEST_OFFSET = 2**40


@dataclass(frozen=True)
class Window:
    """Row offsets from the anchor. With `offsets=None`: one row, and no time axis."""

    offsets: tuple[int, ...] | None = None
    pad_mode: str = "edge"
    shift: int = 0  # the offset of that one row

    @cached_property
    def steps(self) -> Integers:
        return np.array(self.offsets or (self.shift,), np.int64)

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest offset."""
        return int(self.steps.min()), int(self.steps.max())

    def rows(self, anchors: Anchors) -> tuple[Integers, NDArray[np.bool_]]:
        """The rows to read, shaped (samples, [time]), and which of them stand in for padding.

        Under "zeros" the rows are those of "edge", and the reader blanks the padded ones.
        """
        wanted, first, last = anchors.rows, anchors.first_rows, anchors.last_rows
        if self.offsets is not None:
            wanted, first, last = wanted[:, None] + self.steps, first[:, None], last[:, None]
        elif self.shift:
            wanted = wanted + self.shift
        rows = np.minimum(np.maximum(wanted, first), last)
        is_pad = rows != wanted
        if self.pad_mode == "stride":
            stride = self._stride
            on_grid = np.where(
                wanted < first, rows + (wanted - rows) % stride, rows - (rows - wanted) % stride
            )
            # An episode shorter than the stride may have no row on the grid.
            rows = np.where((on_grid >= first) & (on_grid <= last), on_grid, rows)
        return rows, is_pad

    @cached_property
    def _stride(self) -> int:
        return math.gcd(*np.diff(self.steps).tolist()) or abs(int(self.steps[0])) or 1


def anchor_margins(windows: list[Window], pad: bool | tuple[int, int]) -> tuple[int, int]:
    """The `lead` and `trail` of a SampleIndex."""
    if pad is True:
        return 0, 0
    before, after = pad or (0, 0)
    least = min(window.reach[0] for window in windows)
    greatest = max(window.reach[1] for window in windows)
    return -least - before, greatest - after
