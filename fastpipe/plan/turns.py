"""One rank's share, divided among workers that take turns, so that each reads chunks of its own."""

from collections.abc import Callable

import numpy as np

from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.exact import Share
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.intervals import Intervals


class Turns:
    """A `Share` in which position p belongs to worker `p // turn % workers`."""

    def __init__(
        self,
        places: Intervals,
        workers: int,
        turn: int,
        key: int,
        share_of: Callable[[Intervals, int], Share],
    ) -> None:
        self._workers, self._turn, self._size = min(workers, max(1, len(places))), turn, len(places)
        edges = offsets_of(self._taken(len(places))).tolist()
        self._shares = [
            share_of(places.cut([edges[worker]], [edges[worker + 1]]), derive_key(key, worker))
            for worker in range(self._workers)
        ]

    def take(self, begin: int, end: int) -> Integers:
        places = np.empty(end - begin, np.int64)
        owners = np.arange(begin, end) // self._turn % self._workers
        stretches = zip(self._taken(begin).tolist(), self._taken(end).tolist(), strict=True)
        for worker, (first, last) in enumerate(stretches):
            if first < last:
                places[owners == worker] = self._shares[worker].take(first, last)
        return places

    def left_after(self, position: int) -> Intervals:
        taken = zip(self._shares, self._taken(min(position, self._size)).tolist(), strict=True)
        return Intervals.join([share.left_after(count) for share, count in taken])

    def _taken(self, position: int) -> Integers:
        """How many of the positions before this one are each worker's."""
        rounds, rest = divmod(position, self._turn * self._workers)
        begun = rest - self._turn * np.arange(self._workers, dtype=np.int64)
        taken: Integers = rounds * self._turn + np.clip(begun, 0, self._turn)
        return taken
