"""The cache for arrays that do not fit: a fixed set of pages that bands take turns in."""

from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.engine.groups import Group
from fastpipe.engine.loads import Job, make_jobs
from fastpipe.plan import Integers


class Pressure(NamedTuple):
    """What eviction must know."""

    now: int
    busy_since: int  # a band used at this time or later has a batch yet to be gathered
    open_rows: tuple[Integers, Integers] | None  # anchors that the shuffle will soon come back to
    is_urgent: bool  # nothing else is under way, so even an open band may go


class PagedCache:
    """Only the planning thread touches the tables; reading threads only fill the arenas.

    A band's entry is the number of its first page.
    """

    def __init__(self, group: Group, pages: int, evict_newest: bool) -> None:
        self.group, self._evict_newest = group, evict_newest
        rows = pages * group.page_rows
        self.arenas = [np.empty((rows, *c.row_shape), c.dtype) for c in group.columns]
        self._entries: dict[int, int] = {}
        self._bands = np.full(pages, -1, np.int64)
        self._last_use = np.zeros(pages, np.int64)
        self._free = list(range(pages - 1, -1, -1))
        widest = -(-group.grid.longest_band // group.page_rows)
        self._page_table = np.zeros((pages, widest), np.int32) if widest > 1 else None

    def make_room(self, bands: Integers, pressure: Pressure) -> tuple[Integers, Integers] | None:
        """Each band's entry or -1, and the distinct absent bands; None if those cannot fit yet."""
        entries = self._look_up(bands)
        absent = entries < 0
        self._last_use[entries[~absent]] = pressure.now
        fresh = bands[absent]
        if len(fresh):
            fresh = np.array(sorted(set(fresh.tolist())), np.int64)  # quicker than np.unique
            needed = len(fresh) if self._page_table is None else int(self._pages_of(fresh).sum())
            if needed > len(self._free) and not self._evict(needed - len(self._free), pressure):
                return None
        return entries, fresh

    def admit(self, bands: Integers, entries: Integers, fresh: Integers, now: int) -> list[Job]:
        """Give pages to the `fresh` bands, and complete `entries`. Follows `make_room`."""
        page_rows = self.group.page_rows
        places: list[int | Integers] = []
        if self._page_table is None:
            taken = np.array(self._take(len(fresh)), np.int64)
            places += (taken * page_rows).tolist()
        else:
            first, end = self.group.grid.bounds(fresh)
            taken = np.empty_like(fresh)
            for number, rows in enumerate((end - first).tolist()):
                pages = self._take(-(-rows // page_rows))
                taken[number] = pages[0]
                self._page_table[pages[0], : len(pages)] = pages
                places.append(self.arena_rows(taken[number : number + 1], np.arange(rows)))
        self._bands[taken], self._last_use[taken] = fresh, now
        self._entries.update(zip(fresh.tolist(), taken.tolist(), strict=True))
        absent = entries < 0
        entries[absent] = taken[fresh.searchsorted(bands[absent])]
        return make_jobs(self.group.columns, self.arenas, fresh, places)

    def arena_rows(self, entries: Integers, places: Integers) -> Integers:
        """Where rows lie, given their bands' entries and their places in those bands."""
        page_rows = self.group.page_rows
        if self._page_table is None:
            return entries * page_rows + places
        page, place = np.divmod(places, page_rows)
        rows: Integers = self._page_table[entries, page].astype(np.int64) * page_rows + place
        return rows

    def forget(self, bands: Integers) -> None:
        entries = list(map(self._entries.pop, bands.tolist()))
        self._bands[entries] = -1
        if self._page_table is None:
            self._free += entries
        else:
            owned = np.arange(self._page_table.shape[1]) < self._pages_of(bands)[:, None]
            self._free += self._page_table[entries][owned].tolist()

    def _look_up(self, bands: Integers) -> Integers:
        # `map` keeps the loop in C. A table indexed by band could have a billion entries.
        found = map(self._entries.get, bands.tolist(), repeat(-1))
        return np.fromiter(found, np.int64, len(bands))

    def _take(self, count: int) -> list[int]:
        pages = self._free[: -count - 1 : -1]
        del self._free[-count:]
        return pages

    def _pages_of(self, bands: Integers) -> Integers:
        first, end = self.group.grid.bounds(bands)
        return self.group.pages_for(end - first)

    def _evict(self, shortfall: int, pressure: Pressure) -> bool:
        idle = np.flatnonzero((self._bands >= 0) & (self._last_use < pressure.busy_since))
        ages = self._last_use[idle]
        bands = self._bands[idle[np.argsort(-ages if self._evict_newest else ages)]]
        closed = len(bands)
        if pressure.open_rows is not None:
            is_open = self._are_open(bands, *pressure.open_rows)
            closed -= int(is_open.sum())
            bands = np.concatenate([bands[~is_open], bands[is_open]])
        if self._page_table is None:
            needed = shortfall
        else:
            needed = int(np.cumsum(self._pages_of(bands)).searchsorted(shortfall)) + 1
        if needed > (len(bands) if pressure.is_urgent else closed):
            return False
        # This looks at every page, so it frees enough for many batches at once.
        self.forget(bands[: max(needed, min(closed, len(self._entries) // 16))])
        return True

    def _are_open(self, bands: Integers, starts: Integers, ends: Integers) -> NDArray[np.bool_]:
        """Which bands a window anchored in one of these row ranges may reach."""
        starts, ends = starts[ends > starts], ends[ends > starts]
        order = np.argsort(starts)
        before, after = self.group.reach
        farthest = np.r_[0, np.maximum.accumulate(ends[order] + after)]
        first, end = self.group.grid.bounds(bands)
        is_open: NDArray[np.bool_] = farthest[(starts[order] + before).searchsorted(end)] > first
        return is_open
