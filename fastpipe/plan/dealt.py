"""The exact shuffle on several ranks: each is dealt its own chunks, so their memories add up."""

from fastpipe.plan import Integers
from fastpipe.plan.chunks import ChunkOrder
from fastpipe.plan.exact import PlainShare, Share
from fastpipe.plan.hashing import mix, permute
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Recipe

_FEWEST_BLOCKS = 100  # in a share. With fewer, every rank draws on all the chunks instead.


def is_dealt(population: Population, recipe: Recipe) -> bool:
    if recipe.kind != "exact" or not recipe.lead or recipe.shares == 1:
        return False
    block = population.grids[recipe.lead].longest_band
    return block > 1 and len(population) // recipe.shares >= _FEWEST_BLOCKS * block


class DealtOrder(ChunkOrder):
    """The blocks lie in random order, and each rank's share of that row is shuffled exactly."""

    def places(self) -> Intervals:
        return Intervals([0], [len(self)])

    def share(self, places: Intervals, key: int) -> Share:
        return PlainShare(places)

    def samples(self, places: Integers) -> Integers:
        size, shares = len(self), self._recipe.shares
        rank = ((places + 1) * shares - 1) // size
        start, end = rank * size // shares, (rank + 1) * size // shares
        return super().samples(start + permute(places - start, end - start, mix(rank, self.key)))
