"""The cache for arrays that do not fit: a fixed set of pages that bands take turns in."""

from collections.abc import Callable
from functools import partial
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from fastpipe.engine.cache import NOTHING, Admission, Cache, Pressure, in_order_of_need
from fastpipe.engine.groups import Group
from fastpipe.engine.located import Piece
from fastpipe.errors import warn
from fastpipe.plan import Integers
from fastpipe.support.sizes import format_size, size_argument

_DISTRUST = 256  # how many times its estimate the first band of strings may turn out to be


class PagedCache(Cache):
    """A band's entry is the number of its first page."""

    def __init__(self, group: Group, pages: int, evict_newest: bool) -> None:
        super().__init__(group, pages * group.page_rows, group.page_rows)
        self._evict_newest = evict_newest
        self._entries: dict[int, int] = {}
        self._bands = np.full(pages, -1, np.int64)
        self._last_use = np.zeros(pages, np.int64)
        self._free = list(range(pages - 1, -1, -1))
        widest = -(-group.grid.longest_band // group.page_rows)
        self._page_table = np.zeros((pages, widest), np.int32) if widest > 1 else None

    def prepare(self, piece: Piece, pressure: Pressure) -> Callable[[], Admission] | None:
        bands = piece.located.bands(self.group)[0][piece.samples]
        times = np.repeat(pressure.now + piece.batch_of_samples(), bands.shape[1])
        entries = self._look_up(bands.ravel())
        is_present = entries >= 0
        self._last_use[entries[is_present]] = times[is_present]
        absent, fresh, needed_by = np.flatnonzero(~is_present), NOTHING, NOTHING
        if len(absent):
            fresh, needed_by = in_order_of_need(piece, bands, absent)
            if not self._make_room(fresh, pressure, piece):
                return None

        def admit() -> Admission:
            pages = NOTHING
            if len(absent):
                pages = self._give_pages(fresh) * self.page_rows
                entries[absent] = self._look_up(bands.ravel()[absent])
                self._last_use[entries[absent]] = times[absent]
            places = piece.located.bands(self.group)[1][piece.samples]
            rows = self._arena_rows(entries.reshape(places.shape), places)
            return Admission(rows, fresh, needed_by, pages)

        return admit

    def forget(self, bands: Integers) -> None:
        entries = np.array(list(map(self._entries.pop, bands.tolist())), np.int64)
        self._free += self._pages_at(entries).tolist()
        self._bands[entries] = -1

    def _make_room(self, fresh: Integers, pressure: Pressure, piece: Piece) -> bool:
        needed = len(fresh) if self._page_table is None else int(self._page_counts(fresh).sum())
        shortfall = needed - len(self._free)
        pages_of = lambda entries: self._page_counts(self._bands[entries])  # noqa: E731
        return shortfall <= 0 or self._evict(shortfall, pages_of, pressure)

    def _give_pages(self, fresh: Integers) -> Integers:
        """Shaped (bands, pages)."""
        counts = None if self._page_table is None else self._page_counts(fresh)
        count = len(fresh) if counts is None else int(counts.sum())
        pages = np.array(self._free[: -count - 1 : -1], np.int64)[:, None]
        del self._free[-count:]
        if self._page_table is not None and counts is not None:
            taken, pages = pages, np.zeros((len(fresh), self._page_table.shape[1]), np.int64)
            pages[np.arange(pages.shape[1]) < counts[:, None]] = taken[:, 0]
            self._page_table[pages[:, 0]] = pages
        self._bands[pages[:, 0]] = fresh
        self._entries.update(zip(fresh.tolist(), pages[:, 0].tolist(), strict=True))
        return pages

    def _arena_rows(self, entries: Integers, places: Integers) -> Integers:
        """Where rows lie, given their bands' entries and their places in those bands."""
        if self._page_table is None:
            return entries * self.page_rows + places
        page, place = np.divmod(places, self.page_rows)
        rows: Integers = self._page_table[entries, page].astype(np.int64) * self.page_rows + place
        return rows

    def _look_up(self, bands: Integers) -> Integers:
        # `map` keeps the loop in C. A table indexed by band could have a billion entries.
        found = map(self._entries.get, bands.tolist(), repeat(-1))
        return np.fromiter(found, np.int64, len(bands))

    def _page_counts(self, bands: Integers) -> Integers:
        if self._page_table is None:
            return np.ones_like(bands)
        first, end = self.group.grid.bounds(bands)
        return self.group.pages_for(end - first)

    def _pages_at(self, entries: Integers) -> Integers:
        if self._page_table is None:
            return entries
        counts = self._page_counts(self._bands[entries])
        owned = np.arange(self._page_table.shape[1]) < counts[:, None]
        return self._page_table[entries][owned].astype(np.int64)

    def _evict(
        self, shortfall: int, weigh: Callable[[Integers], Integers], pressure: Pressure
    ) -> bool:
        """Free entries that weigh `shortfall` together, if there are such."""
        idle = np.flatnonzero((self._bands >= 0) & (self._last_use < pressure.busy_since))
        ages = self._last_use[idle]
        idle = idle[np.argsort(-ages if self._evict_newest else ages)]
        closed = len(idle)
        if pressure.open_rows is not None:
            is_open = self._are_open(self._bands[idle], *pressure.open_rows)
            closed -= int(is_open.sum())
            idle = np.concatenate([idle[~is_open], idle[is_open]])
        needed = int(np.cumsum(weigh(idle)).searchsorted(shortfall)) + 1
        if needed > (len(idle) if pressure.is_urgent else closed):
            return False
        # This looks at every page, so it frees enough for many batches at once.
        self.forget(self._bands[idle[: max(needed, min(closed, len(self._entries) // 16))]])
        return True

    def _are_open(self, bands: Integers, starts: Integers, ends: Integers) -> NDArray[np.bool_]:
        """Which bands a window anchored in one of these row ranges may read."""
        starts, ends = starts[ends > starts], ends[ends > starts]
        order = np.argsort(starts)
        farthest = np.concatenate([[-(2**62)], np.maximum.accumulate(ends[order])])
        first, end = self.group.grid.bounds(bands)
        least, greatest = np.array(self.group.reaches).T[:, :, None]
        reached = farthest[starts[order].searchsorted(end - least)] + greatest > first
        return np.asarray(reached.any(axis=0))


class StringCache(PagedCache):
    """Pages hold only pointers to strings of any length, so their true sizes are counted too."""

    def __init__(self, group: Group, pages: int, evict_newest: bool, limit: int) -> None:
        super().__init__(group, pages, evict_newest)
        self._limit, self._estimate = limit, group.grid.longest_band * group.row_bytes
        self._sizes = np.zeros(pages, np.int64)  # by entry; 0 until the band has been measured
        self._held = self._loading = self._largest = 0
        self._measured = self._bytes_measured = 0
        self._has_warned = False

    def note_loaded(self, bands: Integers) -> None:
        for entry in self._look_up(bands).tolist():
            pages = self._pages_at(np.array([entry]))
            size = 1
            for arena in self.arenas:
                values = arena.reshape(len(self._bands), -1)[pages]
                size += values.nbytes
                if values.dtype.hasobject:
                    size += sum(map(len, filter(None, values.flat)))
            self._sizes[entry], self._largest = size, max(self._largest, size)
            self._held, self._bytes_measured = self._held + size, self._bytes_measured + size
        self._loading, self._measured = self._loading - len(bands), self._measured + len(bands)

    def forget(self, bands: Integers) -> None:
        entries = self._look_up(bands)
        self._held -= int(self._sizes[entries].sum())
        self._loading -= int((self._sizes[entries] == 0).sum())
        self._sizes[entries] = 0
        for arena in self.arenas:
            if arena.dtype.hasobject:
                arena.reshape(len(self._bands), -1)[self._pages_at(entries)] = None
        super().forget(bands)

    def _give_pages(self, fresh: Integers) -> Integers:
        self._loading += len(fresh)
        return super()._give_pages(fresh)

    def _make_room(self, fresh: Integers, pressure: Pressure, piece: Piece) -> bool:
        if not super()._make_room(fresh, pressure, piece):
            return False
        each = max(self._largest, _DISTRUST * self._estimate // (1 + self._measured))
        reserved = (self._loading + len(fresh)) * each
        if self._held + reserved <= self._limit:
            return True
        self._warn_if_underestimated()
        is_one_sample = pressure.is_urgent and piece.cuts[-1] - piece.cuts[0] == 1
        if is_one_sample:  # it must be let in, so nothing is dropped for a mere suspicion
            reserved = len(fresh) * self._largest
        elif 2 * reserved > self._limit:
            return False
        shortfall = self._held + reserved - self._limit
        evict = partial(self._evict, weigh=self._sizes.__getitem__, pressure=pressure)
        return shortfall <= 0 or evict(shortfall) or (is_one_sample and self._drop_idle(pressure))

    def _drop_idle(self, pressure: Pressure) -> bool:
        self.forget(self._bands[(self._bands >= 0) & (self._last_use < pressure.busy_since)])
        return True

    def _warn_if_underestimated(self) -> None:
        excess = self._bytes_measured / max(1, self._measured * self._estimate)
        if excess > 2 and self._bytes_measured > self._limit and not self._has_warned:
            self._has_warned = True
            warn(
                f"The values of {self.group.name!r} are {excess:.0f} times as long as a sample of "
                f"them suggested, so chunks are decoded again to keep within "
                f'{format_size(self._limit)}. memory="'
                f'{size_argument(int(1.5 * excess * self.group.total_bytes))}" would hold them all.'
            )
