"""`shuffle="chunks"`: runs of neighbouring blocks in random order, each block shuffled in itself.

Any stretch of that row reads few chunks. A rank goes through its share in many lanes at once.
"""

import math
from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.exact import ExactOrder, PlainShare, Share
from fastpipe.plan.hashing import derive_key, permutation
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.lanes import Lanes, Timetable, zigzag
from fastpipe.plan.laps import Lap, count_parts
from fastpipe.plan.recipe import Population, Recipe, SourceDraws
from fastpipe.plan.turns import Turns
from fastpipe.support.cached import cached_property

_BLOCKS_SAMPLED = 1024


class Blocks(NamedTuple):
    """The block around each of some places."""

    first_rows: Integers
    places_before: Integers  # within the block
    places_from: Integers  # this place, and those after it in the block


class ChunkOrder(ExactOrder):
    def places(self) -> Intervals:
        """Starts at a random place and wraps round, so that long blocks are not favoured."""
        first = derive_key(self.key) % len(self)
        return Intervals([first, 0], [len(self) - first, first])

    def share(self, places: Intervals, key: int) -> Share:
        recipe = self._recipe
        if recipe.workers > 1:
            return Turns(places, recipe.workers, recipe.turn, key, self._in_lanes)
        return self._in_lanes(places, key)

    def samples(self, places: Integers) -> Integers:
        unshuffled, run = self._runs.locate(places)
        return self._shuffle(unshuffled, run, *self._block_bounds(unshuffled, run)[1:])

    def blocks(self, places: Integers) -> Blocks:
        unshuffled, run = self._runs.locate(places)
        first_rows, start, end = self._block_bounds(unshuffled, run)
        before = np.minimum(unshuffled - start, places - self._runs.offsets[run])
        after = np.minimum(end - unshuffled, self._runs.offsets[run + 1] - places)
        return Blocks(first_rows, before, after)

    def _in_lanes(self, places: Intervals, key: int) -> Share:
        if self._recipe.lanes == 1 or len(places) == 0:
            return PlainShare(places)
        return Lanes(places, self._timetable(places, key), key)

    def _timetable(self, places: Intervals, key: int) -> Timetable:
        return zigzag(len(places), self._recipe.lanes, self._mean_block)

    @cached_property
    def _mean_block(self) -> float:
        """About how many places in a row share a block."""
        probes = min(len(self), _BLOCKS_SAMPLED)
        blocks = self.blocks(np.arange(probes, dtype=np.int64) * len(self) // probes)
        # A block is met in proportion to its length, which a harmonic mean undoes.
        return probes / math.fsum((1 / (blocks.places_before + blocks.places_from)).tolist())

    def _part_of_lap(self, source: SourceDraws, key: int, low: int, high: int) -> Intervals:
        return Lap(self._population, self._recipe, source, key, len(self._population)).part(
            low, high
        )

    def _arrange(self, laps: list[Intervals]) -> tuple[Intervals, Integers]:
        runs, lap_of_run = super()._arrange(laps)
        if len(laps) > 1:
            order = permutation(len(lap_of_run), self.key)
            runs, lap_of_run = Intervals(runs.starts[order], runs.lengths[order]), lap_of_run[order]
        if self._recipe.shares > 1:
            runs, origins = self._spread_over_shares(runs)
            lap_of_run = lap_of_run[origins]
        return runs, lap_of_run

    def _spread_over_shares(self, runs: Intervals) -> tuple[Intervals, Integers]:
        """Cut runs that would fill too much of one share. Also gives the run of each part."""
        index, grid = self._population.index, self._population.grids[self._recipe.lead]
        assert index is not None
        share, count = len(runs) // self._recipe.shares, len(runs.starts)
        if count_parts(runs.lengths, np.ones_like(runs.lengths), share, self._recipe).max() == 1:
            return runs, np.arange(count, dtype=np.int64)
        first, last = (
            grid.locate(index.locate(samples).inside())[0]
            for samples in (runs.starts, runs.starts + runs.lengths - 1)
        )
        parts = count_parts(runs.lengths, last - first + 1, share, self._recipe)
        blocks = np.minimum(parts, last - first + 1)
        parts = -(-parts // blocks) * blocks  # as many of each block
        turns, run = Intervals(np.zeros_like(parts), parts).locate(np.arange(parts.sum()))
        # A run's parts lie evenly along the epoch, and come from each of its blocks in turn.
        order = np.argsort((turns + run / count) / parts[run], kind="stable")
        turns, run = turns[order], run[order]
        lengths, blocks, parts = runs.lengths[run], blocks[run], parts[run]
        part = turns % blocks * (parts // blocks) + turns // blocks
        begins, ends = part * lengths // parts, (part + 1) * lengths // parts
        return Intervals(runs.starts[run] + begins, ends - begins), run[ends > begins]

    def _block_bounds(
        self, samples: Integers, run: Integers
    ) -> tuple[Integers, Integers, Integers]:
        """Its first row, then its bounds in samples. Blocks are cut in rows, since chunks are."""
        index, grid = self._population.index, self._population.grids[self._recipe.lead]
        assert index is not None
        first_rows, end_rows = grid.bounds(grid.locate(index.locate(samples).inside())[0])
        start = np.maximum(index.samples_before(first_rows), self._source_starts[run])
        end = np.minimum(index.samples_before(end_rows), self._source_ends[run])
        return first_rows, start, end


def open_blocks(population: Population, recipe: Recipe, world_size: int) -> int:
    """How many blocks a rank's lanes draw on at once. A short share has few to open."""
    order = ChunkOrder(population, recipe._replace(shares=world_size), seed=0, epoch=0)
    share = max(1, len(order) // world_size)
    probes = min(share, 8 * recipe.lanes)
    blocks = order.blocks(np.arange(probes, dtype=np.int64) * share // probes)
    return min(recipe.lanes, len(np.unique(blocks.first_rows)))
