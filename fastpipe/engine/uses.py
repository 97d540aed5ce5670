"""A table of when each page of an array will be used, as far as a cache looks ahead."""

import numpy as np

from fastpipe.engine.groups import Group
from fastpipe.engine.located import ROWS_AT_ONCE, Located
from fastpipe.engine.lookahead import Lookahead
from fastpipe.plan import Integers
from fastpipe.plan.intervals import Intervals

NEVER = 2**60
# Rows looked at before the first batch. The reach then grows so much faster than time passes.
_FIRST_ROWS, _GROWTH = 2**20, 64


class Uses:
    """A page is `page_rows` rows of one band, and is named by its first row.

    The table is one sorted array of keys, each a page and then a time, so every question is a
    binary search. A page's *entry* is the place of its first key.
    """

    def __init__(self, group: Group, page_rows: int, lookahead: Lookahead, now: int) -> None:
        self._group, self._page_rows, self.lookahead = group, page_rows, lookahead
        self._steps = sum(len(window.steps) for window in group.windows)
        self._start = self._base = self._known = now  # keys count time from `_base`
        self._bits = 62 - int(group.grid.row_offsets[-1]).bit_length()  # for the time
        self._mask = 2**self._bits - 1
        self.keys = np.array([NEVER * 4], np.int64)  # so that no search runs off the end

    def pages_of(self, rows: Integers) -> Integers:
        if self._page_rows == 1:
            return rows
        return rows - self._group.grid.locate(rows)[1] % self._page_rows

    def extend(self, times: range, reach: int) -> bool:
        """Cover these times, and about `reach` beyond. Says whether entries have moved."""
        reach = min(reach, _FIRST_ROWS // self._steps + _GROWTH * (times.start - self._start))
        if self._known >= times.stop + reach:
            return False
        wanted = times.stop + reach + max(reach // 2, ROWS_AT_ONCE // 8 // self._steps)
        samples = self.lookahead.between(self._known, min(wanted, times.start + self._mask))
        if self._known + len(samples) < times.stop:
            raise ValueError(f"A batch of so many rows may have at most {self._mask:,} samples")
        if not len(samples):
            return False
        passed, old = times.start - self._base, self.keys[:-1]
        parts = [old[(old & self._mask) >= passed] - passed, self.keys[-1:]]
        step = max(1, ROWS_AT_ONCE // self._steps)
        for at in range(0, len(samples), step):
            located = Located(samples[at : at + step], 0, self._group.index, self._group.windows)
            pages = self.pages_of(located.rows(self._group))
            first = self._known + at - times.start
            keys = (pages << self._bits | np.arange(first, first + len(pages))[:, None]).ravel()
            parts.append(keys[np.concatenate([[True], keys[1:] != keys[:-1]])])
        self.keys = np.concatenate(parts)
        self.keys.sort()
        self._base, self._known = times.start, self._known + len(samples)
        return True

    def uses_per_page(self, duration: int) -> float:
        """Among the pages that are used within this time from the start of the table."""
        pages = self.keys[:-1][(self.keys[:-1] & self._mask) < duration] >> self._bits
        return len(pages) / (1 + int((pages[1:] != pages[:-1]).sum()))

    def entries(self, pages: Integers) -> Integers:
        """Of pages that the table has."""
        return self.keys.searchsorted(pages << self._bits)

    def next_use(self, pages: Integers, since: int) -> Integers:
        keys = self.keys[self.keys.searchsorted((pages << self._bits) + (since - self._base))]
        return np.where(keys >> self._bits == pages, (keys & self._mask) + self._base, NEVER)

    def within(
        self, first_rows: Integers, end_rows: Integers, since: int, until: Integers
    ) -> tuple[Integers, Integers, Integers]:
        """The pages in ascending row ranges that are used from `since` up to each range's `until`.

        Also gives when each is first used in that time, and the number of its range.
        """
        low, high = self.entries(first_rows), self.entries(end_rows)
        keys = self.keys[Intervals(low, high - low).values()]
        which, times = np.repeat(np.arange(len(low)), high - low), (keys & self._mask) + self._base
        wanted = np.flatnonzero((times >= since) & (times < until[which]))
        pages = keys[wanted] >> self._bits
        is_first = np.ones(len(pages), bool)
        is_first[1:] = pages[1:] != pages[:-1]
        return pages[is_first], times[wanted[is_first]], which[wanted[is_first]]
