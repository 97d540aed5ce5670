"""Which samples an epoch takes from a source.

A source is an endless series of shuffled laps, of which each epoch takes the next stretch. So no
sample of it comes round again before all the others have.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key, mix, permutation
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Quota, Recipe
from fastpipe.plan.weights import draws_before

# Past this many runs, runs get longer: planning then takes the same time at any size.
_MOST_RUNS = 2**18
# A share with fewer blocks is cut finer, so that a batch of 64 meets 32 of them.
_FEWEST_BLOCKS = 40
_BLOCKS_ONCE_CUT = 48


def stretches_of_epoch(
    population: Population, recipe: Recipe, seed: int, epoch: int
) -> Iterator[tuple[Quota, int, Intervals]]:
    """For each lap that the epoch meets: its quota, its key, and the runs taken from it."""
    quotas = population.quotas
    begins, ends = (
        [number * quota.draws for quota in quotas]
        if recipe.algorithm == 1
        else draws_before(quotas, number, seed)
        for number in (epoch, epoch + 1)
    )
    for quota, begin, end in zip(quotas, begins, ends, strict=True):
        size = quota.end - quota.start
        for lap in range(begin // size, -(-end // size)) if end > begin else ():
            key = derive_key(seed, lap, quota.start)
            low, high = max(0, begin - lap * size), min(size, end - lap * size)
            if recipe.kind == "lanes":
                yield quota, key, _Lap(population, recipe, quota, key).stretch(low, high)
            else:
                yield quota, key, Intervals([quota.start + low], [high - low])


def count_pieces(lengths: Integers, blocks: Integers, samples: int, recipe: Recipe) -> Integers:
    """Into how many pieces to cut each run, so that any stretch of `samples` meets enough blocks.

    Every piece costs a reading. So runs keep the recipe's length, unless their very blocks are cut.
    """
    limit, piece = (
        max(1, samples // min(recipe.lanes, wanted))
        for wanted in (_FEWEST_BLOCKS, _BLOCKS_ONCE_CUT)
    )
    longest = np.where(lengths > blocks * limit, piece, limit * recipe.run_blocks)
    return np.maximum(1, -(-lengths // longest))


class _Lap:
    """All of a quota's samples, as runs of neighbouring blocks in random order.

    For epochs too short to mix whole runs, the lap is several sweeps over them, each in an order
    of its own, and a sweep takes at most one piece of a run.
    """

    def __init__(self, population: Population, recipe: Recipe, quota: Quota, key: int) -> None:
        index, grid = population.index, population.grids[recipe.lead]
        assert index is not None
        outermost = index.locate(np.array([quota.start, quota.end - 1], np.int64)).inside()
        first, last = grid.locate(outermost)[0].tolist()
        step = max(recipe.run_blocks, -(-grid.band_count // _MOST_RUNS))
        # The cuts move from lap to lap, so that no block always opens its run.
        cuts = np.arange(first + 1 + key % step, last + 1, step, dtype=np.int64)
        edges = np.r_[quota.start, index.samples_before(grid.bounds(cuts)[0]), quota.end]
        self._starts, self._lengths = edges[:-1], np.diff(edges)
        self._key, self._sweeps = key, 1
        if len(population) < len(index) and recipe.algorithm > 1:
            blocks = np.diff(np.r_[first, cuts, last + 1])
            self._pieces = count_pieces(self._lengths, blocks, len(population), recipe)
            self._sweeps = int(self._pieces.max())
            self._lags = (mix(self._starts, key) % np.uint64(self._sweeps)).astype(np.int64)

    def stretch(self, low: int, high: int) -> Intervals:
        """The runs at the places `low` up to `high`."""
        if self._sweeps == 1:
            order = permutation(len(self._starts), self._key)
            return Intervals(self._starts[order], self._lengths[order]).cut([low], [high])
        first, last = (
            bisect_right(range(self._sweeps), place, key=lambda n: self._taken_before(n).sum()) - 1
            for place in (low, high - 1)
        )
        skipped = int(self._taken_before(first).sum())
        sweeps = Intervals.join([self._sweep(number) for number in range(first, last + 1)])
        return sweeps.cut([low - skipped], [high - skipped])

    def _sweep(self, number: int) -> Intervals:
        before, after = self._taken_before(number), self._taken_before(number + 1)
        order = permutation(len(before), derive_key(self._key, number))
        return Intervals((self._starts + before)[order], (after - before)[order])

    def _taken_before(self, sweep: int) -> Integers:
        """The samples of each run that the earlier sweeps take."""
        pieces = (sweep * self._pieces + self._lags) // self._sweeps
        taken: Integers = pieces * self._lengths // self._pieces
        return taken
