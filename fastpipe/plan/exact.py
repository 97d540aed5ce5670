"""The exact shuffle and the sequential order, and what every other order builds on.

An order lays an epoch's samples out in a row, and a *place* counts along that row. Each rank takes
a contiguous share of the places. Nothing here has an entry for each sample.

Each source is an endless series of shuffled laps, of which an epoch takes the next stretch. So no
sample of it comes round again before all the others have.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key, mix, permute, permute_all
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Recipe, SourceDraws
from fastpipe.plan.weights import draws_before


class Share(Protocol):
    """The order in which one rank takes its places. A position counts samples in that order."""

    def take(self, begin: int, end: int) -> Integers:
        """The places at positions `begin` up to `end`."""

    def left_after(self, position: int) -> Intervals:
        """The places not yet taken at this position."""


class PlainShare:
    """Takes its places from first to last."""

    def __init__(self, places: Intervals) -> None:
        self._places = places

    def take(self, begin: int, end: int) -> Integers:
        return self._places.cut([begin], [end]).values()

    def left_after(self, position: int) -> Intervals:
        return self._places.cut([position], [len(self._places)])


def shuffled_laps(size: int, seed: int, epochs: range) -> Integers:
    """A row of `ExactOrder.samples` for each epoch, where an epoch is one lap of one source."""
    keys = np.array([derive_key(seed, epoch, 0) for epoch in epochs], np.uint64)
    return permute_all(size, mix(np.zeros(len(epochs), np.int64), keys))


class ExactOrder:
    """One epoch: maps places, numbered 0 up to `len(order)`, to sample numbers."""

    def __init__(self, population: Population, recipe: Recipe, seed: int, epoch: int) -> None:
        self._population, self._recipe = population, recipe
        self.key = derive_key(seed, epoch)
        laps = list(self._laps(seed, epoch))
        self._runs, lap_of_run = self._arrange([runs for _, _, runs in laps])
        facts = np.array([(source.start, source.end, key) for source, key, _ in laps], np.uint64)
        starts, ends, self._keys = facts[lap_of_run].T
        self._source_starts, self._source_ends = starts.astype(np.int64), ends.astype(np.int64)

    def __len__(self) -> int:
        return len(self._runs)

    def places(self) -> Intervals:
        """Every place, in the order in which the ranks share them out."""
        return Intervals([0], [len(self)])

    def share(self, places: Intervals, key: int) -> Share:
        return PlainShare(places)

    def go_on_with(self, left: Intervals, world_size: int) -> Intervals:
        """The places that the ranks of a new world size share out, given those that are left."""
        return left

    def samples(self, places: Integers) -> Integers:
        if self._recipe.kind == "sequential":
            return self._runs.locate(places)[0]
        if len(self._keys) > 1:
            places = permute(places, len(self), self.key)
        unshuffled, run = self._runs.locate(places)
        return self._shuffle(unshuffled, run, self._source_starts[run], self._source_ends[run])

    def _shuffle(
        self, samples: Integers, run: Integers, start: Integers, end: Integers
    ) -> Integers:
        """Where each sample lands in its lap's shuffle of those from `start` up to `end`."""
        shuffled: Integers = start + permute(
            samples - start, end - start, mix(start, self._keys[run])
        )
        return shuffled

    def _laps(self, seed: int, epoch: int) -> Iterator[tuple[SourceDraws, int, Intervals]]:
        """For each lap that the epoch meets: its source, its key, and the runs taken from it."""
        begins, ends = (self._draws_before(number, seed) for number in (epoch, epoch + 1))
        for source, begin, end in zip(self._population.sources, begins, ends, strict=True):
            size = source.end - source.start
            for lap in range(begin // size, -(-end // size)) if end > begin else ():
                key = derive_key(seed, lap, source.start)
                low, high = max(0, begin - lap * size), min(size, end - lap * size)
                yield source, key, self._part_of_lap(source, key, low, high)

    def _draws_before(self, epoch: int, seed: int) -> list[int]:
        return draws_before(self._population.sources, epoch, seed)

    def _part_of_lap(self, source: SourceDraws, key: int, low: int, high: int) -> Intervals:
        """The runs of unshuffled sample numbers that fill the lap from `low` up to `high`."""
        return Intervals([source.start + low], [high - low])

    def _arrange(self, laps: list[Intervals]) -> tuple[Intervals, Integers]:
        """All the runs in one row, and the lap of each."""
        counts = [len(runs.starts) for runs in laps]
        return Intervals.join(laps), np.repeat(np.arange(len(laps)), counts)
