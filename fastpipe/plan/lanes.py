"""Interleaves one rank's share, so that a batch draws on many blocks while few are open.

The share is cut into lanes. Each round takes about one sample from every lane that is under way,
in shuffled order.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan import Integers
from fastpipe.plan.hashing import mix
from fastpipe.plan.intervals import Intervals

_GOLDEN = (math.sqrt(5) - 1) / 2
_SHORT_LANE = 0.3  # of a block. Longer ones mix better, but open more blocks than the budget has.


class Timetable(NamedTuple):
    edges: Integers  # lane i has the positions `edges[i]` up to `edges[i + 1]`
    backward: NDArray[np.bool_]  # by lane: whether it takes them from last to first
    rounds: int
    # By lane: so many samples go at a steady pace, from one round until another.
    stretches: tuple[tuple[Integers, NDArray[np.float64], NDArray[np.float64]], ...]


def zigzag(size: int, lanes: int, block: float) -> Timetable:
    r"""A timetable that ignores where blocks begin, and so favours no sample at any position.

    Neighbouring lanes run in opposite directions. Where their edge cuts a block, they both begin
    in it or both end in it, so it is still read once. To keep as many blocks open at an epoch's
    ends as in its middle, two short lanes lie between each two long ones:

        last round      /\/\        /\/\
                       /    \      /    \
                      /      \    /      \
        first round \/        \/\/        \/
    """
    lanes = min(lanes, math.ceil(size / block))
    block = min(block, size / lanes)
    edges = np.arange(lanes + 1) * size / lanes
    # Lanes begin at all depths of their blocks, or they would all need their next ones at once.
    inner = edges[2:-1:2]
    depths = np.arange(1, len(inner) + 1) * _GOLDEN % 1 * block
    inner += (depths - inner + block / 2) % block - block / 2
    edges[1:-1:2] = (edges[:-2:2] + edges[2::2]) / 2
    short = np.minimum(_SHORT_LANE * block, np.diff(edges) / 3)
    cuts = np.column_stack([edges[:-1], edges[:-1] + short, edges[1:] - short])
    places = np.r_[np.rint(cuts.ravel()).astype(np.int64), size]
    rounds = math.ceil(size / lanes - 2 * _SHORT_LANE * block)
    brief = _SHORT_LANE * block
    early, long, late = (0.0, brief), (0, rounds), (rounds - brief, rounds)
    numbers = np.flatnonzero(np.diff(places))
    begins, ends = np.array([early, long, late, late, long, early])[numbers % 6].T
    places = np.r_[places[numbers], size]
    return Timetable(places, numbers % 2 == 0, rounds, ((np.diff(places), begins, ends),))


class Lanes:
    """A `Share` that follows a timetable."""

    def __init__(self, places: Intervals, timetable: Timetable, key: int) -> None:
        self._places, self._key = places, key
        self._edges, self._backward, self._rounds, self._stretches = timetable

    def take(self, begin: int, end: int) -> Integers:
        steps, lanes, skipped = self._deal(self._round_at(begin), self._round_at(end - 1) + 1)
        steps, lanes = (part[begin - skipped : end - skipped] for part in (steps, lanes))
        mirrored = self._edges[lanes] + self._edges[lanes + 1] - 1 - steps
        return self._places.locate(np.where(self._backward[lanes], mirrored, steps))[0]

    def left_after(self, position: int) -> Intervals:
        if position >= len(self._places):
            return Intervals([], [])
        current = self._round_at(position)
        _, lanes, skipped = self._deal(current, current + 1)
        taken = self._taken(np.array([current]))[0]
        taken += np.bincount(lanes[: position - skipped], minlength=len(taken))
        from_end = taken * self._backward
        return self._places.cut(self._edges[:-1] + taken - from_end, self._edges[1:] - from_end)

    def _taken(self, rounds: Integers) -> Integers:
        """Samples taken before each round, by lane. Each IEEE operation is the same anywhere."""
        now = rounds[:, None]
        taken = np.zeros((len(rounds), len(self._edges) - 1), np.int64)
        for count, begins, ends in self._stretches:
            elapsed = np.maximum(now - begins, 0) / np.maximum(ends - begins, 1e-9)
            taken += (np.minimum(elapsed, 1) * count).astype(np.int64)
        return taken

    def _round_at(self, position: int) -> int:
        def taken_before(number: int) -> int:
            return int(self._taken(np.array([number])).sum())

        # Lanes keep nearly in step, so the search starts from a narrow bracket around a guess.
        guess, margin = position * self._rounds // len(self._places), 1
        while True:
            low, high = max(0, guess - margin), min(self._rounds, guess + margin)
            if taken_before(low) <= position < taken_before(high):
                return bisect_right(range(high), position, lo=low + 1, key=taken_before) - 1
            margin *= 8

    def _deal(self, first_round: int, end_round: int) -> tuple[Integers, Integers, int]:
        """For each sample of whole rounds: its step and its lane. Then the first one's position.

        A step counts along the share as if every lane ran forward.
        """
        taken = self._taken(np.arange(first_round, end_round + 1, dtype=np.int64))
        counts = np.diff(taken, axis=0).T  # lane by lane, so that steps ascend
        steps = Intervals(self._edges[:-1] + taken[0], taken[-1] - taken[0]).values()
        lanes, rounds = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(taken) - 1)
        hashes = (mix(steps, self._key) >> np.uint64(24)).astype(np.int64)
        # Lanes that share a block run opposite ways, so their turns are kept half a round apart.
        halves = 2 * rounds + self._backward[lanes]
        lanes = lanes[np.argsort(halves << 40 | hashes, kind="stable")]
        # The hashes choose only whose turn it is. A lane's own steps still go in order.
        ordered = np.empty_like(steps)
        ordered[np.argsort(lanes, kind="stable")] = steps
        return ordered, lanes, int(taken[0].sum())
