"""The caches that never evict: one for arrays that fit, one for rows that an epoch uses once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastpipe.engine.cache import Admission, Cache, Pressure, in_order_of_need
from fastpipe.engine.groups import Group
from fastpipe.engine.located import Piece
from fastpipe.formats.abilities import Fetchable
from fastpipe.native.calls import LEFT_ROW
from fastpipe.plan import Integers, offsets_of, segment_of

_REQUEST_BYTES = 4 * 2**20
_MOST_BANDS_TOGETHER = 128


class WholeCache(Cache):
    """Each band is decoded on first use, and kept. Those under no episode take no room."""

    def __init__(self, group: Group) -> None:
        first, last = group.stretches
        self._first_bands, self._first_rows = first, group.grid.bounds(first)[0]
        row_offsets = offsets_of(group.grid.bounds(last)[1] - self._first_rows)
        band_offsets = offsets_of(last - first + 1)
        super().__init__(group, int(row_offsets[-1]), group.grid.longest_band)
        self._row_shifts = row_offsets[:-1] - self._first_rows
        self._band_shifts = band_offsets[:-1] - first
        self._is_shifted = bool(self._row_shifts.any())
        self._present = np.zeros(int(band_offsets[-1]), np.bool_)
        self._absent = len(self._present)
        self._last_bands, self._together = last, _bands_per_request(group)

    def prepare(self, piece: Piece, pressure: Pressure) -> Callable[[], Admission]:
        return partial(self._admit, piece)

    def forget(self, bands: Integers) -> None:
        self._mark(bands, False)

    def _admit(self, piece: Piece) -> Admission:
        rows = self._arena_rows(piece.located.rows(self.group)[piece.samples])
        if not self._absent:
            return Admission(rows)
        bands = piece.located.bands(self.group)[0][piece.samples]
        absent = np.flatnonzero(~self._present[self._flags(bands)])
        if not len(absent):
            return Admission(rows)
        fresh, needed_by = in_order_of_need(piece, bands // self._together, absent)
        if self._together > 1:
            fresh, needed_by = self._absent_among(fresh, needed_by)
        self._mark(fresh, True)
        return Admission(rows, fresh, needed_by, self._arena_rows(self.group.grid.bounds(fresh)[0]))

    def _mark(self, bands: Integers, are_present: bool) -> None:
        self._present[self._flags(bands)] = are_present
        self._absent += -len(bands) if are_present else len(bands)
        self.reads_ahead = self._absent > 0

    def _absent_among(self, lots: Integers, needed_by: Integers) -> tuple[Integers, Integers]:
        near = (lots[:, None] * self._together + np.arange(self._together)).ravel()
        stretch = segment_of(self._first_bands, near)
        wanted = np.flatnonzero((stretch >= 0) & (near <= self._last_bands[stretch]))
        wanted = wanted[~self._present[self._flags(near[wanted])]]
        return near[wanted], needed_by[wanted // self._together]

    def _arena_rows(self, rows: Integers) -> Integers:
        if not self._is_shifted:
            return rows
        return rows + self._row_shifts[segment_of(self._first_rows, rows)]

    def _flags(self, bands: Integers) -> Integers:
        if not self._is_shifted:
            return bands
        return bands + self._band_shifts[segment_of(self._first_bands, bands)]


class FirstComeCache(Cache):
    """For bands of one row under a shuffle, where no row is needed again sooner than another.

    A row has one slot, and stays there if it finds that free. Every other row is decoded straight
    into its batch, since passing through a cache would only cost a copy.
    """

    reads_ahead = False

    def __init__(self, group: Group, slots: int) -> None:
        super().__init__(group, slots, 1)
        self._holders = np.full(slots, -1, np.int64)
        self._free = slots

    def prepare(self, piece: Piece, pressure: Pressure) -> Callable[[], Admission]:
        return partial(self._admit, piece)

    def forget(self, bands: Integers) -> None:
        self._holders[bands % len(self._holders)] = -1
        self._free += len(bands)

    def _admit(self, piece: Piece) -> Admission:
        bands = piece.located.bands(self.group)[0][piece.samples]
        slots = bands % len(self._holders)
        claims = np.flatnonzero(self._holders[slots] < 0) if self._free else slots[:0, 0]
        if not len(claims):
            return Admission(np.where(self._holders[slots] == bands, slots, LEFT_ROW))
        claims = np.sort(claims[np.unique(slots.ravel()[claims], return_index=True)[1]])
        fresh, taken = bands.ravel()[claims], slots.ravel()[claims]
        self._holders[taken] = fresh
        self._free -= len(fresh)
        rows = np.where(self._holders[slots] == bands, slots, LEFT_ROW)
        return Admission(rows, fresh, piece.batch_of_samples()[claims // bands.shape[1]], taken)


def _bands_per_request(group: Group) -> int:
    """All bands will be needed, so those in a remote shard may as well share a request."""
    arrays = [column.arrays[0] for column in group.columns]
    if not all(
        a.is_remote and isinstance(a, Fetchable) and a.request_of(0) == a.request_of(1)
        for a in arrays
    ):
        return 1
    band_bytes = group.grid.longest_band * group.row_bytes // len(arrays)
    return max(1, min(_REQUEST_BYTES // band_bytes, _MOST_BANDS_TOGETHER))
