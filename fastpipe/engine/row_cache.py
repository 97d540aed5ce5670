"""The cache for arrays that do not fit. It knows the coming order, and keeps what is due soonest.

When a band must be decoded, those of its pages are kept that fall due before its next turn. A page
has *expired* once it has no use left before then, and its slot is the first to be used again.

Under a random order, each band's turns come once in a `horizon`, at a phase of its own. The cache
then holds half a horizon of rows, evenly over time. If every band were decoded at the same moment,
it would have to hold a whole one.

A slot that expires early in a plan may be given to a band that is needed later in the same plan.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.engine.budget import Retention
from fastpipe.engine.cache import NOTHING, Cache, Placement, Situation
from fastpipe.engine.located import Batches
from fastpipe.engine.uses import NEVER, Uses
from fastpipe.native.calls import LEFT_ROW, TO
from fastpipe.plan import Integers

_GOLDEN = 0.6180339887498949  # its multiples spread the most evenly
_LEAST_FREED = 64  # a search for room looks at every slot, so it frees one in so many
_LEAST_REACH = 2**15  # in samples. It lets an epoch's last rows stay for the next.


class _Fresh(NamedTuple):
    """Pages to be read: band by band in order of need, and then by row."""

    pages: Integers = NOTHING
    due: Integers = NOTHING
    until: Integers = NOTHING  # the end of their band's turn
    needed_at: Integers = NOTHING  # the first sample that needs their band

    def select(self, chosen: Integers) -> "_Fresh":
        return _Fresh(*(part[chosen] for part in self))


class RowCache(Cache):
    reads_ahead = True

    def __init__(self, retention: Retention) -> None:
        group, slots = retention.group, retention.slots
        super().__init__(group, slots * retention.page_rows)
        self._retention, self._page_rows = retention, retention.page_rows
        self._horizon = retention.horizon
        self._is_remote = any(column.is_remote for column in group.columns)
        if not retention.soon:  # a request's slots are taken all at once
            self.most_samples = retention.horizon // 32
        # By slot: its page or -1, that page's next unplanned use, the end of its stay, and the
        # time up to which planned batches use the slot.
        self._pages = np.full(slots, -1, np.int64)
        self._times = np.zeros((3, slots), np.int64)
        self._due, self._until, self._busy_until = self._times
        self._free = np.arange(slots)
        self._full_until = 0  # searching again before this time would find little
        self._uses: Uses | None = None
        self._slots = np.zeros(0, np.int32)  # by entry of `_uses`; -1 where the page is absent

    def prepare(self, batches: Batches, situation: Situation) -> Callable[[], Placement] | None:
        times, uses = batches.times, self._look_ahead(batches, situation)
        rows = batches.located.rows(self.group)[batches.samples]
        pages = uses.pages_of(rows)
        entries = uses.entries(pages)
        slots = self._slots[entries].astype(np.int64)
        fresh, kept, until = self._pages_to_read(pages, slots < 0, times, uses)
        expiring = NOTHING
        if len(fresh.pages) > len(self._free):
            expiring, freed_at = self._expiring(slots, kept, times, situation.free_by)
            supply = freed_at.searchsorted(situation.free_by[fresh.needed_at], "right")
            needed = np.concatenate([slots[slots >= 0], kept])
            self._make_room(fresh.due, self._shortfall(supply).max(), needed, times, situation)
            while len(supply) and (lacking := self._shortfall(supply)).max() > 0:
                worst = lacking.argmax()  # only the pages up to this one compete for those slots
                latest = fresh.due[: worst + 1].argsort(kind="stable")[-lacking[worst] :]
                lacks_needed = fresh.due[latest[0]] < times.stop
                if not (situation.is_idle or (situation.is_urgent and not lacks_needed)):
                    return None
                others = np.delete(np.arange(len(supply)), latest)
                fresh, supply = fresh.select(others), supply[others]
        prolonged = kept, until
        return partial(self._place, rows - pages, entries, fresh, expiring, prolonged, times)

    def withdraw(self, runs: list[Integers]) -> None:
        self._uses = None
        self._pages[np.concatenate([NOTHING, *(r[:, TO] // self._page_rows for r in runs)])] = -1
        self._free = np.flatnonzero(self._pages < 0)
        self._busy_until[:] = self._full_until = 0

    def _look_ahead(self, batches: Batches, situation: Situation) -> Uses:
        times, retention = batches.times, self._retention
        if self._uses is None:
            self._uses = Uses(self.group, self._page_rows, situation.lookahead, times.start)
        uses = self._uses
        least = min(_LEAST_REACH // len(self.group.offsets), len(self.group.index))
        if uses.extend(times, max(self._horizon, least if retention.soon else 0)):
            if retention.band_gap and self._horizon == retention.horizon:
                # A page that is used twice takes one slot, so an order with repeats sees farther.
                repeats = min(uses.uses_per_page(retention.horizon) ** 0.75, 2)
                self._horizon = int(retention.horizon * repeats) + 1
                uses.extend(times, self._horizon)
            held = np.flatnonzero(self._pages >= 0)
            self._due[held] = uses.next_use(self._pages[held], times.start)
            held = held[self._due[held] < NEVER]
            self._slots = np.full(len(uses.keys), -1, np.int32)
            self._slots[uses.entries(self._pages[held])] = held
        return uses

    def _pages_to_read(
        self, pages: Integers, is_absent: NDArray[np.bool_], times: range, uses: Uses
    ) -> tuple[_Fresh, Integers, Integers]:
        """Also gives the slots that already hold pages of those bands, and their new `until`."""
        absent = np.flatnonzero(is_absent)
        if not len(absent):
            return _Fresh(), NOTHING, NOTHING
        grid = self.group.grid
        bands, first = np.unique(grid.locate(pages.ravel()[absent])[0], return_index=True)
        needed_at = absent[first] // pages.shape[1]
        until = np.maximum(self._turn_ends(bands, times.start + needed_at, uses), times.stop)
        wanted, due, band = uses.within(*grid.bounds(bands), times.start, until)
        slots = self._slots[uses.entries(wanted)].astype(np.int64)
        fresh, held = (slots < 0).nonzero()[0], slots >= 0
        fresh = fresh[needed_at[band[fresh]].argsort(kind="stable")]
        found = _Fresh(wanted[fresh], due[fresh], until[band[fresh]], needed_at[band[fresh]])
        return found, slots[held], until[band[held]]

    def _turn_ends(self, bands: Integers, now: Integers, uses: Uses) -> Integers:
        horizon, gap, pass_end = (
            self._horizon,
            self._retention.band_gap,
            uses.lookahead.end,
        )
        if not gap:
            return self._renewed(now, uses)
        # A band that is seldom used starts a turn at any time, and gets a whole horizon from there.
        phases = (bands * _GOLDEN % 1 * horizon).astype(np.int64)
        earliest = now + min(horizon, 2 * gap)
        ends: Integers = np.minimum(earliest + (phases - earliest) % horizon, now + horizon)
        if pass_end is not None and 2 * (pass_end - now[0]) <= horizon:  # all the rest fits
            return np.maximum(ends, pass_end)
        return ends

    def _renewed(self, now: Integers, uses: Uses) -> Integers:
        """The end of a stay that is renewed now. Open bands come before those of a later epoch."""
        pass_end = uses.lookahead.end if self._retention.soon else None
        return np.minimum(now + self._horizon, pass_end or NEVER)

    def _expiring(
        self, slots: Integers, kept: Integers, times: range, free_by: Integers
    ) -> tuple[Integers, Integers]:
        """The slots that come free while these batches' bands are read, and when, in that order."""
        if free_by[0] == free_by[-1]:
            return NOTHING, NOTHING
        due, until, busy_until = after = self._times.copy()
        self._note_uses(after, slots, times)
        expires = (due >= until) & (busy_until > free_by[0]) & (busy_until <= free_by[-1])
        expires[kept] = False
        found = (expires & (self._pages >= 0)).nonzero()[0]
        found = found[busy_until[found].argsort()]
        return found, busy_until[found]

    def _shortfall(self, supply: Integers) -> Integers:
        """The slots lacking up to each fresh page, given how many expire in time for it."""
        return np.arange(1, len(supply) + 1) - len(self._free) - supply

    def _make_room(
        self, due: Integers, short: int, needed: Integers, times: range, at: Situation
    ) -> None:
        """Frees expired slots. If it is urgent, `short` of them may be any that are due later than
        the fresh pages are.
        """
        is_short = at.is_urgent or (self._is_remote and not self._retention.soon)
        free_by, short = at.free_by[0], max(0, short)
        if free_by < self._full_until and not is_short:
            return
        is_idle = (self._pages >= 0) & (self._busy_until <= free_by)
        is_idle[needed] = False
        idle = np.flatnonzero(is_idle)
        # The greatest go first: pages with no known use, least recently used first; then the other
        # expired ones, and then the rest, each by the time of their next use.
        rank = self._due[idle]
        rank = np.where(rank >= self._until[idle], rank + NEVER, rank)
        rank -= np.where(rank == 2 * NEVER, self._busy_until[idle], 0)
        least = len(self._pages) // _LEAST_FREED
        count = min(len(idle), max(len(due) - len(self._free), least))
        order = np.argpartition(-rank, count - 1)[:count] if count else NOTHING
        order = order[np.argsort(-rank[order])]
        rank, limits = rank[order], np.full(count, NEVER - 1)
        if is_short:
            soon = times.stop + (0 if at.is_idle else self._retention.soon)
            limits[:short] = np.maximum(np.sort(due)[len(due) - short :][:count], soon - 1)
            limits[short:least] = max(soon, times.stop + self._horizon // 2)
        freed = idle[order[rank > limits]]
        if len(freed) < short:
            self._full_until = free_by + 4 * least // len(self.group.offsets)
        self._empty(freed)
        self._free = np.concatenate([self._free, freed])

    def _empty(self, slots: Integers) -> None:
        assert self._uses is not None
        entries = self._uses.entries(self._pages[slots])
        self._slots[entries[self._slots[entries] == slots]] = -1
        self._pages[slots] = -1

    def _note_uses(self, table: Integers, slots: Integers, times: range) -> None:
        """In a table like `_times`. `slots` is shaped (samples, steps), with -1 for none."""
        assert self._uses is not None
        due, until, busy_until = table
        held = (slots.ravel() >= 0).nonzero()[0]
        used, now = slots.ravel()[held], times.start + 1 + held // slots.shape[1]
        np.maximum.at(busy_until, used, now)
        due[used] = self._uses.next_use(self._pages[used], times.stop)
        if not self._retention.band_gap:
            until[used] = self._renewed(now, self._uses)

    def _place(
        self,
        within: Integers,
        entries: Integers,
        fresh: _Fresh,
        expiring: Integers,
        prolonged: tuple[Integers, Integers],
        times: range,
    ) -> Placement:
        """`within` is each row's place in its page."""
        assert self._uses is not None
        self._until[prolonged[0]] = prolonged[1]
        slots, reading = self._slots[entries].astype(np.int64), (NOTHING, NOTHING, NOTHING)
        self._note_uses(self._times, slots, times)
        if count := len(fresh.pages):
            expiring = expiring[: max(0, count - len(self._free))]
            self._empty(expiring)
            taken, self._free = np.concatenate([self._free[:count], expiring]), self._free[count:]
            grid, counts = self.group.grid, np.ones_like(taken)
            if self._page_rows > 1:
                ends = grid.bounds(grid.locate(fresh.pages)[0])[1]
                counts = np.minimum(self._page_rows, ends - fresh.pages)
            runs = grid.runs(fresh.pages, counts, taken * self._page_rows)
            reading = runs, fresh.needed_at, self._busy_until[taken]
            self._slots[self._uses.entries(fresh.pages)] = taken
            self._pages[taken], self._due[taken], self._until[taken] = fresh[:3]
            self._busy_until[taken] = times.start + fresh.needed_at + 1
            filled = np.where(slots < 0, self._slots[entries], -1)
            self._note_uses(self._times, filled, times)
            slots = np.maximum(slots, filled)
        return Placement(np.where(slots >= 0, slots * self._page_rows + within, LEFT_ROW), *reading)
