"""Joined sources, each cut into bands of its own length."""

from collections.abc import Sequence

import numpy as np

from fastpipe.plan import Integers, offsets_of, segment_of
from fastpipe.support.cached import cached_property


class Grid:
    """Numbers the bands of one array across all sources. Regular ones need no table of bands."""

    def __init__(
        self, source_rows: Integers, band_rows: Integers, edges: Sequence[Integers | None] = ()
    ) -> None:
        """A source whose bands differ in length has their first rows in `edges`."""
        self.source_rows = source_rows
        # A band longer than its source holds only that source's rows.
        self.band_rows = np.maximum(1, np.minimum(band_rows, source_rows))  # each source's longest
        self.row_offsets = offsets_of(source_rows)
        counts = -(-source_rows // self.band_rows)
        self.edges: Integers | None = None  # every band's first row, then the count of rows
        if any(own is not None for own in edges):
            firsts = [
                offset + (np.arange(0, rows, step) if own is None else own[own < rows])
                for offset, rows, step, own in zip(
                    self.row_offsets, source_rows, self.band_rows, edges, strict=False
                )
            ]
            counts = np.array(list(map(len, firsts)), np.int64)
            self.edges = np.concatenate([*firsts, self.row_offsets[-1:]]).astype(np.int64)
        self.band_offsets = offsets_of(counts)
        self.band_count = int(self.band_offsets[-1])
        self.longest_band = int(self.band_rows.max())

    @cached_property
    def signature(self) -> tuple[bool, bytes]:
        """Equal for grids that cut the same sources alike."""
        return self.edges is None, (self.band_rows if self.edges is None else self.edges).tobytes()

    def locate(self, rows: Integers) -> tuple[Integers, Integers]:
        """Each row's band, and its place within that band."""
        if self.edges is not None:
            bands = segment_of(self.edges, rows)
            return bands, rows - self.edges[bands]
        if len(self.source_rows) == 1:
            return np.divmod(rows, self.longest_band)
        source = segment_of(self.row_offsets, rows)
        bands, places = np.divmod(rows - self.row_offsets[source], self.band_rows[source])
        return bands + self.band_offsets[source], places

    def origin(self, bands: Integers) -> tuple[Integers, Integers]:
        """Each band's source, and its number within that source."""
        if len(self.source_rows) == 1:
            return np.zeros(len(bands), np.int64), bands
        source = segment_of(self.band_offsets, bands)
        return source, bands - self.band_offsets[source]

    def bounds(self, bands: Integers) -> tuple[Integers, Integers]:
        """Each band's first row and exclusive end."""
        if self.edges is not None:
            return self.edges[bands], self.edges[bands + 1]
        if len(self.source_rows) == 1:
            first = bands * self.longest_band
            return first, np.minimum(first + self.longest_band, self.row_offsets[1])
        source, number = self.origin(bands)
        length = self.band_rows[source]
        first = self.row_offsets[source] + number * length
        return first, np.minimum(first + length, self.row_offsets[source + 1])

    def runs(self, rows: Integers, counts: Integers, targets: Integers) -> Integers:
        """A table of runs, as `native/calls.py` has it. No run may cross the edge of a band."""
        bands, places = self.locate(rows)
        return np.column_stack([*self.origin(bands), places, counts, targets, np.zeros_like(rows)])

    def runs_of_rows(self, rows: Integers, targets: Integers) -> Integers:
        """The same for single rows in any order. Neighbours that stay neighbours make one run."""
        if self.longest_band == 1:
            order = rows.argsort()
            return self.runs(rows[order], np.ones_like(rows), targets[order])
        goes_on = (np.diff(rows) == 1) & (np.diff(targets) == 1) & (self.locate(rows)[1][1:] > 0)
        edges = np.flatnonzero(np.concatenate([[True], ~goes_on, [True]]))
        order = rows[edges[:-1]].argsort(kind="stable")
        firsts = edges[order]
        return self.runs(rows[firsts], edges[order + 1] - firsts, targets[firsts])

    def cover(self, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        """The bands under ascending, non-empty row ranges, as disjoint (first, last) stretches."""
        first, last = self.locate(starts)[0], self.locate(ends - 1)[0]
        gap = first[1:] > last[:-1] + 1
        return first[np.r_[True, gap]], last[np.r_[gap, True]]
