"""One epoch's samples in a row, before ranks and lanes deal them out.

Under "lanes" the deck is runs of neighbouring blocks in random order, each block shuffled within
itself, so that any stretch of it reads few chunks. Nothing here has an entry per sample.
"""

from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key, mix, permutation, permute
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Quota, Recipe

# Past this many runs, runs get longer: planning then takes the same time at any size.
_MOST_RUNS = 2**18


class Blocks(NamedTuple):
    """The block around each of some cards."""

    first_rows: Integers
    end_rows: Integers
    cards_before: Integers  # within the block
    cards_from: Integers  # this card, and those after it in the block


class Deck:
    """Maps cards, numbered 0 up to `len(deck)`, to sample numbers."""

    def __init__(self, population: Population, recipe: Recipe, seed: int, epoch: int) -> None:
        self._population, self._recipe = population, recipe
        self.key = derive_key(seed, epoch)
        parts, facts = [], []
        for quota in population.quotas:
            # A source is an endless series of shuffled laps, of which each epoch takes the next
            # stretch. So no sample of it comes round again before all the others have.
            size, begin = quota.end - quota.start, epoch * quota.draws
            for lap in range(begin // size, -(-(begin + quota.draws) // size)):
                key = derive_key(seed, lap, quota.start)
                low = begin - lap * size
                parts.append(
                    self._lap(quota, key).cut([max(0, low)], [min(size, low + quota.draws)])
                )
                facts.append((quota.start, quota.end, key))
        runs = Intervals.join(parts)
        lap_of_run = np.repeat(np.arange(len(parts)), [len(part.starts) for part in parts])
        if recipe.kind == "lanes" and len(parts) > 1:
            order = permutation(len(lap_of_run), self.key)
            runs, lap_of_run = Intervals(runs.starts[order], runs.lengths[order]), lap_of_run[order]
        self._runs = runs
        starts, ends, self._keys = np.array(facts, np.uint64)[lap_of_run].T
        self._quota_starts, self._quota_ends = starts.astype(np.int64), ends.astype(np.int64)

    def __len__(self) -> int:
        return len(self._runs)

    def samples(self, cards: Integers) -> Integers:
        kind = self._recipe.kind
        if kind == "exact" and len(self._keys) > 1:
            cards = permute(cards, len(self), self.key)
        unshuffled, run = self._runs.locate(cards)
        if kind == "sequential":
            return unshuffled
        start, end = self._quota_starts[run], self._quota_ends[run]
        if kind == "lanes":
            _, _, start, end = self._block_bounds(unshuffled, run)
        places = permute(unshuffled - start, end - start, mix(start, self._keys[run]))
        samples: Integers = start + places
        return samples

    def blocks(self, cards: Integers) -> Blocks:
        unshuffled, run = self._runs.locate(cards)
        first_rows, end_rows, start, end = self._block_bounds(unshuffled, run)
        before = np.minimum(unshuffled - start, cards - self._runs.offsets[run])
        after = np.minimum(end - unshuffled, self._runs.offsets[run + 1] - cards)
        return Blocks(first_rows, end_rows, before, after)

    def _block_bounds(
        self, samples: Integers, run: Integers
    ) -> tuple[Integers, Integers, Integers, Integers]:
        """In rows, then in samples. Blocks are cut in rows, since chunks are."""
        index, grid = self._population.index, self._population.grids[self._recipe.lead]
        assert index is not None
        first_rows, end_rows = grid.bounds(grid.locate(index.locate(samples).inside())[0])
        start = np.maximum(index.samples_before(first_rows), self._quota_starts[run])
        end = np.minimum(index.samples_before(end_rows), self._quota_ends[run])
        return first_rows, end_rows, start, end

    def _lap(self, quota: Quota, key: int) -> Intervals:
        if self._recipe.kind != "lanes":
            return Intervals([quota.start], [quota.end - quota.start])
        index, grid = self._population.index, self._population.grids[self._recipe.lead]
        assert index is not None
        outermost = index.locate(np.array([quota.start, quota.end - 1], np.int64)).inside()
        first, last = grid.locate(outermost)[0].tolist()
        step = max(self._recipe.run_blocks, -(-grid.band_count // _MOST_RUNS))
        # The cuts move from lap to lap, so that no block always opens its run.
        cuts = np.arange(first + 1 + key % step, last + 1, step, dtype=np.int64)
        edges = np.r_[quota.start, index.samples_before(grid.bounds(cuts)[0]), quota.end]
        order = permutation(len(edges) - 1, key)
        return Intervals(edges[:-1][order], np.diff(edges)[order])
