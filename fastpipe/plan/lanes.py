"""Interleaves one rank's cards, so that a batch draws on many blocks while few are open.

The cards are cut into lanes. Each round takes about one card from every lane that is under way,
in shuffled order.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.chunks import Deck
from fastpipe.plan.hashing import mix
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Recipe
from fastpipe.plan.timetables import snapped_to_blocks, zigzag


class Holds(NamedTuple):
    """After each sample: its lane, and the anchor rows which that lane still has open."""

    lanes: Integers
    first_rows: Integers
    end_rows: Integers  # equal to first_rows once the lane is finished
    lane_count: int

    def between(self, start: int, stop: int) -> "Holds":
        part = slice(start, stop)
        return Holds(self.lanes[part], self.first_rows[part], self.end_rows[part], self.lane_count)


class Lanes:
    """The order in which one rank takes its cards. A position counts samples in that order."""

    def __init__(self, deck: Deck, recipe: Recipe, cards: Intervals, key: int) -> None:
        self._deck, self._cards, self._key = deck, cards, key
        self._is_plain = recipe.lanes == 1 or len(cards) == 0
        if not self._is_plain:
            self._edges, self._backward, self._rounds, self._stretches = (
                snapped_to_blocks(deck, cards, recipe.lanes, key)
                if recipe.algorithm == 1
                else zigzag(len(cards), recipe.lanes, deck.mean_block)
            )

    def take(self, begin: int, end: int) -> tuple[Integers, Holds | None]:
        """The sample numbers at positions `begin` up to `end`."""
        if self._is_plain:
            places = np.arange(begin, end, dtype=np.int64)
            return self._deck.samples(self._cards.locate(places)[0]), None
        first_round = self._round_at(begin)
        places, lanes, skipped = self._deal(first_round, self._round_at(end - 1) + 1)
        places, lanes = (part[begin - skipped : end - skipped] for part in (places, lanes))
        finished = places + 1 == self._edges[lanes + 1]
        upcoming = self._deck.blocks(self._cards_at(places + ~finished, lanes))
        end_rows = np.where(finished, upcoming.first_rows, upcoming.end_rows)
        samples = self._deck.samples(self._cards_at(places, lanes))
        return samples, Holds(lanes, upcoming.first_rows, end_rows, len(self._edges) - 1)

    def left_after(self, position: int) -> Intervals:
        """The cards not yet taken at this position."""
        if self._is_plain or position >= len(self._cards):
            return self._cards.cut([position], [len(self._cards)])
        current = self._round_at(position)
        _, lanes, skipped = self._deal(current, current + 1)
        taken = self._taken(np.array([current]))[0]
        taken += np.bincount(lanes[: position - skipped], minlength=len(taken))
        from_end = taken * self._backward
        return self._cards.cut(self._edges[:-1] + taken - from_end, self._edges[1:] - from_end)

    def _cards_at(self, places: Integers, lanes: Integers) -> Integers:
        """`places` count each lane forward, whichever way it runs."""
        mirrored = self._edges[lanes] + self._edges[lanes + 1] - 1 - places
        return self._cards.locate(np.where(self._backward[lanes], mirrored, places))[0]

    def _taken(self, rounds: Integers) -> Integers:
        """Cards taken before each round, by lane. Single IEEE operations are the same anywhere."""
        now = rounds[:, None]
        taken = np.zeros((len(rounds), len(self._edges) - 1), np.int64)
        for cards, begins, ends in self._stretches:
            elapsed = np.maximum(now - begins, 0) / np.maximum(ends - begins, 1e-9)
            taken += (np.minimum(elapsed, 1) * cards).astype(np.int64)
        return taken

    def _round_at(self, position: int) -> int:
        def taken_before(number: int) -> int:
            return int(self._taken(np.array([number])).sum())

        # Lanes keep nearly in step, so the search starts from a narrow bracket around a guess.
        guess, margin = position * self._rounds // len(self._cards), 1
        while True:
            low, high = max(0, guess - margin), min(self._rounds, guess + margin)
            if taken_before(low) <= position < taken_before(high):
                return bisect_right(range(high), position, lo=low + 1, key=taken_before) - 1
            margin *= 8

    def _deal(self, first_round: int, end_round: int) -> tuple[Integers, Integers, int]:
        """The places and lanes of whole rounds, in order, and the position of the first."""
        taken = self._taken(np.arange(first_round, end_round + 1, dtype=np.int64))
        counts = np.diff(taken, axis=0).T  # lane by lane, so that places ascend
        dealt = Intervals(self._edges[:-1] + taken[0], taken[-1] - taken[0])
        places = dealt.locate(np.arange(len(dealt), dtype=np.int64))[0]
        lanes, rounds = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(taken) - 1)
        lots = (mix(places, self._key) >> np.uint64(24)).astype(np.int64)
        # Lanes that share a block run opposite ways, so their turns are kept half a round apart.
        halves = 2 * rounds + self._backward[lanes]
        lanes = lanes[np.argsort(halves << 40 | lots, kind="stable")]
        # The lots choose whose turn it is; a lane's own cards still go in order.
        ordered = np.empty_like(places)
        ordered[np.argsort(lanes, kind="stable")] = places
        return ordered, lanes, int(taken[0].sum())
