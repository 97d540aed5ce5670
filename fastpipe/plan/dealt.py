"""The exact shuffle on several ranks: each is dealt its own chunks, so their memories add up."""

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.chunks import ChunkOrder
from fastpipe.plan.exact import PlainShare, Share
from fastpipe.plan.hashing import derive_key, mix, permute
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Recipe

_FEWEST_BLOCKS = 100  # in a share. With fewer, every rank draws on all the chunks instead.


def is_dealt(population: Population, recipe: Recipe) -> bool:
    if recipe.kind != "exact" or not recipe.lead or recipe.shares == 1:
        return False
    chosen = None if population.index is None else population.index.chosen
    if chosen is not None and not np.diff(chosen).all():  # repeats could fill a share by themselves
        return False
    block = population.grids[recipe.lead].longest_band
    return block > 1 and len(population) // recipe.shares >= _FEWEST_BLOCKS * block


class DealtOrder(ChunkOrder):
    """The blocks lie in random order, and each rank's share of that row is shuffled exactly."""

    _changes: tuple[tuple[Intervals, int], ...] = ()  # the places left, and the new world size

    def places(self) -> Intervals:
        return Intervals([0], [len(self)])

    def share(self, places: Intervals, key: int) -> Share:
        return PlainShare(places)

    def go_on_with(self, left: Intervals, world_size: int) -> Intervals:
        """A new share joins the ends of several old ones, so it is shuffled again."""
        self._changes += ((left, world_size),)
        return Intervals([0], [len(left)])

    def samples(self, places: Integers) -> Integers:
        for number, (left, ranks) in reversed(list(enumerate(self._changes, 1))):
            places = left.locate(
                _within_shares(places, len(left), ranks, derive_key(self.key, number))
            )[0]
        return super().samples(_within_shares(places, len(self), self._recipe.shares, self.key))


def _within_shares(places: Integers, size: int, shares: int, key: int) -> Integers:
    rank = ((places + 1) * shares - 1) // size
    start, end = rank * size // shares, (rank + 1) * size // shares
    shuffled: Integers = start + permute(places - start, end - start, mix(rank, key))
    return shuffled
