"""Columns that are cached together, and the arithmetic of what they need."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column, Field
from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.grid import Grid
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.windows import Window
from fastpipe.support.cached import cached_property

_MOST_PAGES_PER_BAND = 64


class Group:
    """Columns with the same bands and windows, which are therefore always needed together."""

    def __init__(self, columns: list[Column], windows: list[Window], index: SampleIndex) -> None:
        self.columns, self.windows, self.index = columns, windows, index
        self.grid = columns[0].grid
        self.row_bytes = sum(column.row_bytes for column in columns)
        self.reach = min(w.reach[0] for w in windows), max(w.reach[1] for w in windows)

    @property
    def name(self) -> str:
        return max(self.columns, key=lambda column: column.row_bytes).name

    @property
    def band_bytes(self) -> int:
        return self.grid.longest_band * self.row_bytes

    @property
    def passes(self) -> int:
        """How often one trip through the samples reads the data: once for each of `reaches`."""
        return len(self.reaches)

    @cached_property
    def offsets(self) -> Integers:
        """Those of all the windows, ascending."""
        return np.unique(np.concatenate([window.steps for window in self.windows]))

    @cached_property
    def reaches(self) -> list[tuple[int, int]]:
        """`reach`, in parts: the least and greatest of each set of offsets that lie close."""
        # Past a gap of two bands, a block's anchors leave a band between their rows unread.
        gaps = np.flatnonzero(np.diff(self.offsets) >= 2 * self.grid.longest_band) + 1
        return [(int(part[0]), int(part[-1])) for part in np.split(self.offsets, gaps)]

    @cached_property
    def stretches(self) -> tuple[Integers, Integers]:
        """The first and last bands of each stretch that some sample may read."""
        used = self.index.counts > 0
        return self.grid.cover(self.index.episodes.starts[used], self.index.episodes.ends[used])

    @cached_property
    def band_count(self) -> int:
        first, last = self.stretches
        return int((last - first + 1).sum())

    @cached_property
    def total_bytes(self) -> int:
        first, last = self.stretches
        return int((self.grid.bounds(last)[1] - self.grid.bounds(first)[0]).sum()) * self.row_bytes

    @cached_property
    def page_rows(self) -> int:
        """The unit in which whole bands are cached: a band, unless bands have unlike lengths."""
        lengths, longest = self.grid.band_rows[self.grid.source_rows > 0], self.grid.longest_band
        if self.grid.edges is not None:
            lengths = np.diff(self.grid.edges)
        if 5 * int(lengths.sum()) >= 4 * longest * len(lengths):
            return longest
        return max(int(lengths.sum()) // (8 * len(lengths)), -(-longest // _MOST_PAGES_PER_BAND))

    @property
    def page_bytes(self) -> int:
        return self.page_rows * self.row_bytes

    def pages_for(self, rows: Integers) -> Integers:
        return -(-rows // self.page_rows)

    @cached_property
    def least_bytes(self) -> int:
        """Enough for the whole bands of the worst-placed sample."""
        span = self.reach[1] - self.reach[0]
        if any(window.pad_mode == "stride" for window in self.windows) and len(self.windows) > 1:
            rows = sum(len(window.steps) for window in self.windows)
            span += 2 * max(span, *map(abs, self.reach))  # each steps back on a grid of its own
        else:
            rows = len(self.offsets)
        used = self.grid.source_rows > 0
        bands = np.minimum(rows, -(-span // self.grid.band_rows[used]) + 1)
        pages = int((bands * self.pages_for(self.grid.band_rows[used])).max())
        if self._episodes_cross_sources():  # then a window may meet many short bands
            pages = rows * int(self.pages_for(self.grid.band_rows).max())
        if self.grid.edges is not None:  # a window from a band's last row reaches the farthest
            before = offsets_of(self.pages_for(np.diff(self.grid.edges)))
            ends = self.grid.edges[:-1].searchsorted(self.grid.edges[1:] + span)
            pages = min(int((before[ends] - before[:-1]).max()), rows * int(np.diff(before).max()))
        return min(pages * self.page_bytes, self.total_bytes)

    def rows_read(self, lead: Grid, blocks: int) -> NDArray[np.float64]:
        """By source: the mean rows decoded for the anchors of so many neighbouring blocks."""
        together, apart = (
            self._rows_under(lead, blocks, *self.reach),
            self._rows_read_apart(lead, blocks),
        )
        return np.asarray(
            np.minimum(np.minimum(together, apart), self.grid.source_rows), np.float64
        )

    def bytes_held(self, lead: Grid) -> NDArray[np.float64]:
        """By source: the mean cache memory that one open block takes."""
        band = usual_band_rows(self.grid)
        bands = np.maximum(self.rows_read(lead, 1) / band, 1)
        return np.asarray(bands * self.pages_for(band) * self.page_bytes, np.float64)

    def _rows_read_apart(self, lead: Grid, blocks: int) -> Integers:
        rows: Integers = np.sum([self._rows_under(lead, blocks, *r) for r in self.reaches], axis=0)
        return rows

    def _rows_under(self, lead: Grid, blocks: int, least: int, greatest: int) -> Integers:
        band, block = usual_band_rows(self.grid), usual_band_rows(lead)
        step = np.gcd(band, block)  # blocks start at multiples of this within a band
        is_regular = self.grid.edges is None and lead.edges is None
        if not is_regular and self.grid.signature != lead.signature:
            step = np.ones_like(band)
        before, after = -(least // step), -(-greatest // step)
        rows: Integers = blocks * block + (before + after - 1) * step + band
        return rows

    def _episodes_cross_sources(self) -> bool:
        episodes, edges = self.index.episodes, self.grid.row_offsets
        inside = edges.searchsorted(episodes.ends) - edges.searchsorted(episodes.starts, "right")
        return bool((inside > 0).any())


def usual_band_rows(grid: Grid) -> Integers:
    """By source: the mean length of the band around a row."""
    if grid.edges is None:
        return grid.band_rows
    squares = np.diff(offsets_of(np.diff(grid.edges) ** 2)[grid.band_offsets])
    rows: Integers = np.maximum(1, -(-squares // np.maximum(1, grid.source_rows)))
    return rows


def one_group_per_column(
    fields: Sequence[Field], index: SampleIndex, kind: type[Group] = Group
) -> list[Group]:
    windows: dict[Column, dict[Window, None]] = {}
    for field in fields:
        if field.column is not None:
            windows.setdefault(field.column, {})[field.window] = None
    return [kind([column], list(seen), index) for column, seen in windows.items()]


def memory_for_whole_bands(fields: Sequence[Field], index: SampleIndex) -> int:
    """With this much, reading in order decodes each chunk once."""
    return sum(group.least_bytes for group in one_group_per_column(fields, index))


def merge_alike(groups: Sequence[Group]) -> list[Group]:
    alike: dict[object, list[Group]] = {}
    for group in groups:
        alike.setdefault((group.grid.signature, *group.windows), []).append(group)
    return [
        type(same[0])([c for group in same for c in group.columns], same[0].windows, same[0].index)
        for same in alike.values()
    ]
