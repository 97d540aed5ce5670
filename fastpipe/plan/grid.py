"""Joined sources, each cut into bands of its own length."""

import numpy as np

from fastpipe.plan import Integers, offsets_of, segment_of


class Grid:
    """Numbers the bands of one array across all sources, with no table of bands."""

    def __init__(self, source_rows: Integers, band_rows: Integers) -> None:
        self.source_rows = source_rows
        # A band longer than its source holds only that source's rows.
        self.band_rows = np.maximum(1, np.minimum(band_rows, source_rows))
        self.row_offsets = offsets_of(source_rows)
        self.band_offsets = offsets_of(-(-source_rows // self.band_rows))
        self.band_count = int(self.band_offsets[-1])
        self.longest_band = int(self.band_rows.max())

    def locate(self, rows: Integers) -> tuple[Integers, Integers]:
        """Each row's band, and its place within that band."""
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
        if len(self.source_rows) == 1:
            first = bands * self.longest_band
            return first, np.minimum(first + self.longest_band, self.row_offsets[1])
        source, number = self.origin(bands)
        length = self.band_rows[source]
        first = self.row_offsets[source] + number * length
        return first, np.minimum(first + length, self.row_offsets[source + 1])

    def cover(self, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        """The bands under ascending, non-empty row ranges, as disjoint (first, last) stretches."""
        first, last = self.locate(starts)[0], self.locate(ends - 1)[0]
        gap = first[1:] > last[:-1] + 1
        return first[np.r_[True, gap]], last[np.r_[gap, True]]
