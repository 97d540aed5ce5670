"""All that is known of earlier releases: their loader states, and how 0.1.0 ordered an epoch.

An old state finishes its own epoch with the batches that it would have got. Later epochs follow
the loader's own recipe.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastpipe.engine.groups import Group, usual_band_rows
from fastpipe.plan import Integers
from fastpipe.plan.chunks import ChunkOrder
from fastpipe.plan.exact import ExactOrder
from fastpipe.plan.grid import Grid
from fastpipe.plan.hashing import permutation
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.lanes import Timetable
from fastpipe.plan.laps import Lap
from fastpipe.plan.recipe import ALGORITHM, Population, Recipe, SourceDraws
from fastpipe.plan.schedule import current_order
from fastpipe.plan.state import STATE

# The recipe that a loader would give to shuffle="chunks" in so much memory, with such groups.
ChunksRecipe = Callable[[int, type[Group]], Recipe]


def migrate(state: Any, recipe: Recipe, chunks_recipe: ChunksRecipe | None) -> Any:
    """The state in today's version. `recipe` is the loader's own."""
    if STATE.check(state, "This state") > 1:
        return state
    with STATE.parsing("This loader state"):
        facts, algorithm = {"adjustments": [], **state["fingerprint"]}, state["algorithm"]
        memory, saved = facts.pop("memory", None), state["recipe"]
        if saved is None:  # between two epochs, version 1 left the recipe to the loader
            if chunks_recipe and memory and facts["shuffle"]:
                recipe = chunks_recipe(memory, _FirstGroup if algorithm == 1 else Group)
            saved = recipe._asdict()
        kind = "chunks" if saved["kind"] == "lanes" else saved["kind"]
        recipe_now = {**saved, "kind": kind, "algorithm": algorithm}
        recipe_now["seeds_samples"] = not state["batches"]  # workers were seeded for each batch
        return {
            **state,
            **STATE.header(),
            "taken": state["legs"],
            "recipe": recipe_now,
            "fingerprint": facts,
        }


def order_of(population: Population, recipe: Recipe, seed: int, epoch: int) -> ExactOrder:
    if recipe.algorithm == ALGORITHM:
        return current_order(population, recipe, seed, epoch)
    kind = _FirstChunkOrder if recipe.kind == "chunks" else _FirstExactOrder
    return kind(population, recipe._replace(shares=1), seed, epoch)


class _FirstExactOrder(ExactOrder):
    def _draws_before(self, epoch: int, seed: int) -> list[int]:
        """Weights were rounded the same way in every epoch."""
        return [epoch * source.draws for source in self._population.sources]


class _FirstChunkOrder(_FirstExactOrder, ChunkOrder):
    """It took long blocks early and short ones late."""

    def places(self) -> Intervals:
        return Intervals([0], [len(self)])

    def _part_of_lap(self, source: SourceDraws, key: int, low: int, high: int) -> Intervals:
        return Lap(self._population, self._recipe, source, key, None).part(low, high)

    def _timetable(self, places: Intervals, key: int) -> Timetable:
        """Lanes begin at block edges. Each goes through its first block at a pace of its own,
        between two thirds and twice the usual, and makes up the difference in its last.
        """
        size, lanes = len(places), self._recipe.lanes
        even = np.arange(lanes, dtype=np.int64) * size // lanes
        values, which = places.locate(even)
        snapped = np.maximum(even - self.blocks(values).places_before, places.offsets[which])
        edges = np.r_[np.unique(snapped), size]
        lengths = np.diff(edges)
        count = len(lengths)
        rounds = -(-size // count)
        first_block = self.blocks(places.locate(edges[:-1])[0]).places_from
        outer = np.where(first_block < lengths, np.minimum(first_block, lengths // 2), 0)
        pace = 0.5 + (permutation(count, key) + 0.5) / count
        first_ends = rounds * (outer / lengths) * pace
        last_begins = first_ends + rounds * ((lengths - 2 * outer) / lengths)
        stretches = (
            (outer, np.zeros(count), first_ends),
            (lengths - 2 * outer, first_ends, last_begins),
            (outer, last_begins, np.full(count, float(rounds))),
        )
        return Timetable(edges, np.zeros(count, bool), rounds, stretches)


class _FirstGroup(Group):
    """It did not notice that far-apart offsets leave the chunks between them unread."""

    @property
    def passes(self) -> int:
        return 1

    def _rows_read_apart(self, lead: Grid, blocks: int) -> Integers:
        steps = sum(len(window.steps) for window in self.windows)
        rows: Integers = steps * (blocks * usual_band_rows(lead) + usual_band_rows(self.grid))
        return rows
