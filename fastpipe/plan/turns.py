"""One rank's cards, shared among workers that take turns, so that each reads chunks of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.intervals import Intervals


class Turns:
    """Stands in for a rank's lanes. Position p belongs to worker `p // turn % workers`."""

    def __init__(
        self,
        cards: Intervals,
        workers: int,
        turn: int,
        key: int,
        lanes_of: Callable[[Intervals, int], Any],
    ) -> None:
        self._workers, self._turn = min(workers, max(1, len(cards))), turn
        edges = offsets_of(self._taken(len(cards))).tolist()
        self._size = len(cards)
        self._lanes = [
            lanes_of(cards.cut([edges[worker]], [edges[worker + 1]]), derive_key(key, worker))
            for worker in range(self._workers)
        ]

    def take(self, begin: int, end: int) -> tuple[Integers, None]:
        """The sample numbers at positions `begin` up to `end`."""
        samples = np.empty(end - begin, np.int64)
        owners = np.arange(begin, end) // self._turn % self._workers
        stretches = zip(self._taken(begin).tolist(), self._taken(end).tolist(), strict=True)
        for worker, (first, last) in enumerate(stretches):
            if first < last:
                samples[owners == worker] = self._lanes[worker].take(first, last)[0]
        return samples, None

    def left_after(self, position: int) -> Intervals:
        """The cards not yet taken at this position."""
        taken = zip(self._lanes, self._taken(min(position, self._size)).tolist(), strict=True)
        return Intervals.join([lanes.left_after(count) for lanes, count in taken])

    def _taken(self, position: int) -> Integers:
        """How many of the positions before this one are each worker's."""
        rounds, rest = divmod(position, self._turn * self._workers)
        begun = rest - self._turn * np.arange(self._workers, dtype=np.int64)
        taken: Integers = rounds * self._turn + np.clip(begun, 0, self._turn)
        return taken
