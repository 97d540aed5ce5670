"""One trip through all of a source's samples under `shuffle="chunks"`, as runs of blocks."""

from bisect import bisect_right

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key, mix, permutation
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Recipe, SourceDraws

# Past this many runs, runs get longer: planning then takes the same time at any size.
_MOST_RUNS = 2**18
# A share with fewer blocks is cut finer, so that a batch of 64 meets 32 of them.
_FEWEST_BLOCKS = 40
_BLOCKS_ONCE_CUT = 48


def count_parts(lengths: Integers, blocks: Integers, samples: int, recipe: Recipe) -> Integers:
    """Into how many parts to cut each run, so that any stretch of `samples` meets enough blocks.

    Each part decodes its chunks again, so a run is cut finely only if its blocks are too long.
    """
    limit, part = (
        max(1, samples // min(recipe.lanes, wanted))
        for wanted in (_FEWEST_BLOCKS, _BLOCKS_ONCE_CUT)
    )
    longest = np.where(lengths > blocks * limit, part, limit * recipe.run_blocks)
    return np.maximum(1, -(-lengths // longest))


class Lap:
    """All of a source's samples, as runs of neighbouring blocks in random order.

    For epochs too short to mix whole runs, the lap is several sweeps over them, each in an order
    of its own, and a sweep takes at most one part of a run.
    """

    def __init__(
        self,
        population: Population,
        recipe: Recipe,
        source: SourceDraws,
        key: int,
        epoch_size: int | None,
    ) -> None:
        """Without an `epoch_size`, runs are never cut."""
        index, grid = population.index, population.grids[recipe.lead]
        assert index is not None
        outermost = index.locate(np.array([source.start, source.end - 1], np.int64)).inside()
        first, last = grid.locate(outermost)[0].tolist()
        step = max(recipe.run_blocks, -(-grid.band_count // _MOST_RUNS))
        # The cuts move from lap to lap, so that no block always opens its run.
        cuts = np.arange(first + 1 + key % step, last + 1, step, dtype=np.int64)
        edges = np.r_[source.start, index.samples_before(grid.bounds(cuts)[0]), source.end]
        self._starts, self._lengths = edges[:-1], np.diff(edges)
        self._key, self._sweeps = key, 1
        if epoch_size is not None and epoch_size < len(index):
            blocks = np.diff(np.r_[first, cuts, last + 1])
            self._parts = count_parts(self._lengths, blocks, epoch_size, recipe)
            self._sweeps = int(self._parts.max())
            self._lags = (mix(self._starts, key) % np.uint64(self._sweeps)).astype(np.int64)

    def part(self, low: int, high: int) -> Intervals:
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
        parts = (sweep * self._parts + self._lags) // self._sweeps
        taken: Integers = parts * self._lengths // self._parts
        return taken
