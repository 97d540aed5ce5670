"""The cache for arrays that fit: each band is decoded on first use, and kept."""

import numpy as np

from fastpipe.engine.groups import Group
from fastpipe.engine.loads import Job, make_jobs
from fastpipe.formats.abilities import Fetchable
from fastpipe.plan import Integers, offsets_of, segment_of

_REQUEST_BYTES = 4 * 2**20
_MOST_BANDS_TOGETHER = 128


class WholeCache:
    """Bands under no episode of this dataset take no room."""

    def __init__(self, group: Group) -> None:
        self.group = group
        first, last = group.stretches
        self._first_bands, self._first_rows = first, group.grid.bounds(first)[0]
        row_offsets = offsets_of(group.grid.bounds(last)[1] - self._first_rows)
        band_offsets = offsets_of(last - first + 1)
        self._row_shifts = row_offsets[:-1] - self._first_rows
        self._band_shifts = band_offsets[:-1] - first
        self._is_shifted = bool(self._row_shifts.any())
        rows = int(row_offsets[-1])
        self.arenas = [np.empty((rows, *c.row_shape), c.dtype) for c in group.columns]
        self._present = np.zeros(int(band_offsets[-1]), np.bool_)
        self._absent = len(self._present)
        self._last_bands, self._together = last, _bands_per_request(group)

    @property
    def is_complete(self) -> bool:
        return self._absent == 0

    def arena_rows(self, rows: Integers) -> Integers:
        if not self._is_shifted:
            return rows
        return rows + self._row_shifts[segment_of(self._first_rows, rows)]

    def admit(self, bands: Integers) -> tuple[Integers, list[Job]]:
        """Count these bands as present. Returns those that were not, and the jobs to load them."""
        present = self._present[self._flags(bands)]
        if present.all():
            return bands[:0], []
        fresh = np.unique(bands[~present])
        if self._together > 1:
            fresh = self._with_neighbours(fresh)
        self._present[self._flags(fresh)] = True
        self._absent -= len(fresh)
        places = self.arena_rows(self.group.grid.bounds(fresh)[0]).tolist()
        return fresh, make_jobs(self.group.columns, self.arenas, fresh, places)

    def forget(self, bands: Integers) -> None:
        self._present[self._flags(bands)] = False
        self._absent += len(bands)

    def _with_neighbours(self, bands: Integers) -> Integers:
        starts = np.unique(bands // self._together) * self._together
        near = (starts[:, None] + np.arange(self._together)).ravel()
        stretch = segment_of(self._first_bands, near)
        near = near[(stretch >= 0) & (near <= self._last_bands[stretch])]
        return near[~self._present[self._flags(near)]]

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
    band_bytes = group.grid.longest_band * group.row_bytes // len(arrays)
    return max(1, min(_REQUEST_BYTES // band_bytes, _MOST_BANDS_TOGETHER))
