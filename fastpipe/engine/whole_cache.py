"""The cache for arrays that fit."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastpipe.engine.cache import Cache, Placement, Situation
from fastpipe.engine.groups import Group
from fastpipe.engine.located import Batches
from fastpipe.formats.abilities import Fetchable
from fastpipe.native.calls import BAND, SOURCE
from fastpipe.plan import Integers, offsets_of, segment_of

_REQUEST_BYTES = 4 * 2**20
_MOST_BANDS_TOGETHER = 128


class WholeCache(Cache):
    """Each band is decoded on first use, and kept. Those under no episode take no room."""

    reads_ahead = True

    def __init__(self, group: Group) -> None:
        first, last = group.stretches
        self._first_bands, self._first_rows = first, group.grid.bounds(first)[0]
        row_offsets = offsets_of(group.grid.bounds(last)[1] - self._first_rows)
        band_offsets = offsets_of(last - first + 1)
        super().__init__(group, int(row_offsets[-1]))
        self._row_shifts = row_offsets[:-1] - self._first_rows
        self._band_shifts = band_offsets[:-1] - first
        self._is_shifted = bool(self._row_shifts.any())
        self._present = np.zeros(int(band_offsets[-1]), np.bool_)
        self._absent = len(self._present)
        self._last_bands, self._together = last, _bands_per_request(group)
        if any(arena.dtype.hasobject for arena in self.arenas):
            # That strings fit is only an estimate, which is checked as batches are delivered.
            self.most_samples = self._absent // 64

    def prepare(self, batches: Batches, situation: Situation) -> Callable[[], Placement]:
        return partial(self._place, batches.located.rows(self.group)[batches.samples])

    def withdraw(self, runs: list[Integers]) -> None:
        for part in runs:
            self._mark(self.group.grid.band_offsets[part[:, SOURCE]] + part[:, BAND], False)

    def _place(self, rows: Integers) -> Placement:
        grid, placed = self.group.grid, self._arena_rows(rows)
        if not self._absent:
            return Placement(placed)
        bands = grid.locate(rows.ravel())[0]
        absent = np.flatnonzero(~self._present[self._flags(bands)])
        if not len(absent):
            return Placement(placed)
        fresh, first = np.unique(bands[absent] // self._together, return_index=True)
        order = first.argsort()
        fresh, needed_at = fresh[order], absent[first[order]] // rows.shape[1]
        if self._together > 1:
            fresh, needed_at = self._absent_among(fresh, needed_at)
        self._mark(fresh, True)
        start, end = grid.bounds(fresh)
        return Placement(placed, grid.runs(start, end - start, self._arena_rows(start)), needed_at)

    def _mark(self, bands: Integers, are_present: bool) -> None:
        self._present[self._flags(bands)] = are_present
        self._absent += -len(bands) if are_present else len(bands)
        self.reads_ahead = self._absent > 0
        if not self._absent:
            self.most_samples = Cache.most_samples

    def _absent_among(self, sets: Integers, needed_at: Integers) -> tuple[Integers, Integers]:
        """The absent bands of these sets of `_together` bands, and when each is needed."""
        near = (sets[:, None] * self._together + np.arange(self._together)).ravel()
        stretch = segment_of(self._first_bands, near)
        wanted = np.flatnonzero((stretch >= 0) & (near <= self._last_bands[stretch]))
        wanted = wanted[~self._present[self._flags(near[wanted])]]
        return near[wanted], needed_at[wanted // self._together]

    def _arena_rows(self, rows: Integers) -> Integers:
        if not self._is_shifted:
            return rows
        return rows + self._row_shifts[segment_of(self._first_rows, rows)]

    def _flags(self, bands: Integers) -> Integers:
        if not self._is_shifted:
            return bands
        return bands + self._band_shifts[segment_of(self._first_bands, bands)]


def _bands_per_request(group: Group) -> int:
    """All bands will be needed, so those in a remote shard may as well share a request."""
    arrays = [column.arrays[0] for column in group.columns]
    if not all(
        a.is_remote and isinstance(a, Fetchable) and a.request_of(0) == a.request_of(1)
        for a in arrays
    ):
        return 1
    return max(1, min(_REQUEST_BYTES * len(arrays) // group.band_bytes, _MOST_BANDS_TOGETHER))
