"""Shares `memory` out among the arrays, and finds the widest shuffle that it allows.

A state saved between epochs carries no recipe, and gets it from here. So a change that alters any
recipe needs a new `ALGORITHM_VERSION`, as one in `plan` does.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column, Field
from fastpipe.engine.groups import Group, merge_alike, one_group_per_column, usual_band_rows
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import ALGORITHM_VERSION, Recipe
from fastpipe.plan.samples import SampleIndex
from fastpipe.support.sizes import format_size, size_argument

DEFAULT_MEMORY = "2GiB"
WELL_MIXED_LANES = 32  # below this, sorted data costs points of accuracy
_MOST_LANES = 8192
_MOST_PAGES = 2**18  # each costs Python objects, which tiny pages would not repay
_READ_AHEAD_SHARE = 0.15
_WHOLE_SHARES = (0.25, 0.5, 0.75)  # of `memory`, for the arrays that are kept whole
_LONGEST_RUN = 8  # in bands of the array whose bands are longest
_CLEARLY_WIDER = 1.3
_MOST_LEADS = 16  # each is weighed against every array
_TOLERATED_REREADS = 0.13
_SEQUENTIAL_ROOM = 256 * 2**20


@dataclass(frozen=True)
class Budget:
    memory: int
    whole: list[Group]  # decoded once and kept
    streamed: list[tuple[Group, int]]  # each with its count of cache pages
    recipe: Recipe
    evict_newest: bool  # what a shuffle has just finished with, it needs least

    @property
    def most_threads(self) -> int:
        """Each thread holds about a band of its own, outside the cache."""
        groups = [*self.whole, *(group for group, _ in self.streamed)]
        band = max(c.grid.longest_band * c.row_bytes for group in groups for c in group.columns)
        return max(2, self.memory // (10 * band))


class _Demand(NamedTuple):
    memory: int
    batch_size: int
    access: str
    algorithm: int = ALGORITHM_VERSION


def memory_for_exact_shuffle(fields: Sequence[Field], index: SampleIndex) -> int:
    """The `memory` that holds all the data."""
    return sum(group.total_bytes for group in one_group_per_column(fields, index))


def least_memory(fields: Sequence[Field], index: SampleIndex) -> int:
    """The `memory` that holds the chunks of one sample."""
    return sum(group.least_bytes for group in one_group_per_column(fields, index))


def memory_to_mix_well(fields: Sequence[Field], index: SampleIndex, batch_size: int) -> int:
    groups = one_group_per_column(fields, index)
    sizes, total = [sum(g.least_bytes for g in groups)], sum(g.total_bytes for g in groups)
    while sizes[-1] < total:
        sizes.append(min(total, sizes[-1] + sizes[-1] // 8 + 1))

    def is_enough(memory: int) -> bool:
        return not mixes_poorly(_best_budget(groups, _Demand(memory, batch_size, "shuffled")))

    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)]


def mixes_poorly(budget: Budget) -> bool:
    return budget.recipe.kind == "lanes" and budget.recipe.lanes < WELL_MIXED_LANES


def plan_budget(
    fields: Sequence[Field],
    index: SampleIndex,
    memory: int,
    batch_size: int,
    access: str,
    algorithm: int = ALGORITHM_VERSION,
) -> Budget:
    """`access` is "shuffled", "sequential", or "sampled" for an order that is not ours."""
    groups = one_group_per_column(fields, index)
    _refuse_if_too_small(groups, memory)
    return _best_budget(groups, _Demand(memory, batch_size, access, algorithm))


def _best_budget(groups: list[Group], demand: _Demand) -> Budget:
    budgets = []
    for share in _WHOLE_SHARES if demand.access == "shuffled" else _WHOLE_SHARES[:1]:
        budgets.append(_budget_beside(_choose_whole(groups, demand.memory, share), groups, demand))
        if budgets[-1].recipe.kind != "lanes":
            return budgets[-1]
    return budgets[_widest([budget.recipe for budget in budgets])]


def _widest(recipes: list[Recipe]) -> int:
    """The number of the first recipe that none after it clearly beats."""
    most = max(recipe.lanes for recipe in recipes)
    return next(n for n, recipe in enumerate(recipes) if recipe.lanes * _CLEARLY_WIDER >= most)


def _budget_beside(whole: list[Group], groups: list[Group], demand: _Demand) -> Budget:
    memory, batch_size, access, algorithm = demand
    kept = set(whole)
    streamed = merge_alike([group for group in groups if group not in kept])
    room = memory - sum(group.total_bytes for group in whole)
    recipe = Recipe("exact" if access == "shuffled" else "sequential", algorithm=algorithm)
    needs = [float(group.least_bytes) for group in streamed]
    if access == "shuffled" and any(group.grid.longest_band > 1 for group in streamed):
        # Blocks follow the heaviest chunks, unless those are long ones of a thin array.
        by_grid: dict[object, Group] = {}
        for group in sorted(streamed, key=lambda g: (g.grid.longest_band == 1, -_band_bytes(g))):
            by_grid.setdefault(group.grid.signature, group)
        leads = list(by_grid.values())[: None if algorithm == 1 else _MOST_LEADS]
        recipes = [_lanes_recipe(streamed, lead, room, demand) for lead in leads]
        lead, recipe = leads[_widest(recipes)], recipes[_widest(recipes)]
        needs = [_mean(group.bytes_held(lead.grid, algorithm), lead.grid) for group in streamed]
    elif access == "sequential" and not any(c.is_remote for g in streamed for c in g.columns):
        # Nothing is needed twice, so more room would only cost page faults.
        batch_bytes = batch_size * sum(group.row_bytes for group in streamed)
        room = min(room, max(_SEQUENTIAL_ROOM, 4 * int(sum(needs)), 16 * batch_bytes))
    paged = []
    for group, share in zip(streamed, _share_room(streamed, needs, room), strict=True):
        if share >= group.total_bytes:
            whole.append(group)
        else:
            most = max(_MOST_PAGES, group.least_bytes // group.page_bytes)
            paged.append((group, min(share // group.page_bytes, most)))
    return Budget(memory, whole, paged, recipe, evict_newest=access == "shuffled")


def _refuse_if_too_small(groups: list[Group], memory: int) -> None:
    least = sum(group.least_bytes for group in groups)
    if memory < least:
        worst = max(groups, key=lambda group: group.least_bytes)
        chunk = format_size(_band_bytes(worst))
        raise ValueError(
            f"memory={format_size(memory)} cannot hold the chunks of a single sample: each of "
            f'{worst.name!r} decodes to {chunk}. Pass memory="{size_argument(least)}" or more'
            + smaller_chunks_advice(worst.columns)
        )


def smaller_chunks_advice(columns: Iterable[Column]) -> str:
    """The end of a sentence. `to_zarr` writes whole rows, in chunks of up to 1 MiB."""
    if any(c.grid.longest_band > 1 and c.grid.longest_band * c.row_bytes > 2**20 for c in columns):
        return ", or copy the data into smaller chunks with fastpipe.to_zarr."
    return "."


def _band_bytes(group: Group) -> int:
    return group.grid.longest_band * group.row_bytes


def _choose_whole(groups: list[Group], memory: int, share: float) -> list[Group]:
    if sum(group.total_bytes for group in groups) <= memory:
        return list(groups)
    whole: dict[Group, None] = {}
    kept, needed = 0, sum(group.least_bytes for group in groups)

    def keep_if_they_fit(chosen: list[Group], most: float) -> None:
        nonlocal kept, needed
        fresh = [group for group in chosen if group not in whole]
        size = sum(group.total_bytes for group in fresh)
        more = size - sum(group.least_bytes for group in fresh)
        if kept + size <= most * memory and needed + more <= memory:
            whole.update(dict.fromkeys(fresh))
            kept, needed = kept + size, needed + more

    keep_if_they_fit([group for group in groups if group.least_bytes == group.total_bytes], 1)
    # If all else has one row per chunk, keeping these buys an exact shuffle.
    keep_if_they_fit([group for group in groups if group.grid.longest_band > 1], _WHOLE_SHARES[-1])
    for group in sorted(groups, key=lambda group: group.total_bytes):
        keep_if_they_fit([group], share)
    return list(whole)


def _lanes_recipe(streamed: list[Group], lead: Group, room: int, demand: _Demand) -> Recipe:
    grid, algorithm = lead.grid, demand.algorithm
    block_rows = usual_band_rows(grid)
    held = np.sum([group.bytes_held(grid, algorithm) for group in streamed], axis=0)
    mean = _mean(held, grid)
    spread = math.sqrt(_mean((held - mean) ** 2, grid))
    blocks = room / mean
    # Some room goes to blocks being read ahead, and to those that open and close in one batch.
    opened_per_batch = demand.batch_size / _mean(block_rows.astype(np.float64), grid)
    blocks -= min(blocks / 2, max(_READ_AHEAD_SHARE * blocks, 2 * opened_per_batch + 1))
    blocks -= min(blocks / 2, 2 * math.sqrt(blocks) * spread / mean)
    longest = _LONGEST_RUN * max(group.grid.longest_band for group in streamed) // grid.longest_band
    # Each part of a far-flung window reads the data once, however long the runs are.
    unavoidable = sum(g.row_bytes * (1 if algorithm == 1 else len(g.reaches)) for g in streamed)
    for run_blocks in (2**power for power in range(longest.bit_length())):
        used = np.clip(run_blocks * block_rows, 1, np.maximum(1, grid.source_rows))
        read = sum(
            g.row_bytes * _mean(g.rows_read(grid, run_blocks, algorithm) / used, grid)
            for g in streamed
        )
        if read <= (1 + _TOLERATED_REREADS) * unavoidable:
            break
    lanes = max(1, min(int(blocks), _MOST_LANES))
    return Recipe("lanes", lanes, lead.name, run_blocks, algorithm=algorithm)


def _mean(by_source: NDArray[np.float64], grid: Grid) -> float:
    """Weighted by rows, and summed exactly, since the order depends on the result."""
    return math.fsum((by_source * grid.source_rows).tolist()) / int(grid.row_offsets[-1])


def _share_room(streamed: list[Group], needs: list[float], room: int) -> list[int]:
    """In proportion to `needs`, except that each group gets at least its least."""
    least = [group.least_bytes for group in streamed]
    wanted = [max(0.0, room * n / sum(needs) - low) for n, low in zip(needs, least, strict=True)]
    scale = (room - sum(least)) / (sum(wanted) or 1)
    return [low + int(more * scale) for low, more in zip(least, wanted, strict=True)]
