"""Shares `memory` out among the arrays, and finds the widest shuffle that it allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Field
from fastpipe.engine.groups import Group, merge_alike, one_group_per_column
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import Recipe
from fastpipe.plan.samples import SampleIndex
from fastpipe.support.sizes import format_size, size_argument

DEFAULT_MEMORY = "2GiB"
WELL_MIXED_LANES = 32  # below this, sorted data costs points of accuracy: docs/shuffling.md
_MOST_LANES = 8192
_MOST_PAGES = 2**18  # each costs Python objects, which tiny pages would not repay
_READ_AHEAD_SHARE = 0.15
_WHOLE_SHARES = (0.25, 0.5, 0.75)  # of `memory`, for the arrays that are kept whole
_LONGEST_RUN = 8  # in bands of the array whose bands are longest
_CLEARLY_WIDER = 1.3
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


def memory_for_exact_shuffle(fields: Sequence[Field], index: SampleIndex) -> int:
    """The `memory` that holds all the data."""
    return sum(group.total_bytes for group in one_group_per_column(fields, index))


def least_memory(fields: Sequence[Field], index: SampleIndex) -> int:
    """The `memory` that holds the chunks of one sample."""
    return sum(group.least_bytes for group in one_group_per_column(fields, index))


def memory_to_mix_well(fields: Sequence[Field], index: SampleIndex, batch_size: int) -> int:
    memory = least_memory(fields, index)
    while mixes_poorly(plan_budget(fields, index, memory, batch_size, "shuffled")):
        memory += memory // 8 + 1
    return min(memory, memory_for_exact_shuffle(fields, index))


def mixes_poorly(budget: Budget) -> bool:
    return budget.recipe.kind == "lanes" and budget.recipe.lanes < WELL_MIXED_LANES


def plan_budget(
    fields: Sequence[Field], index: SampleIndex, memory: int, batch_size: int, access: str
) -> Budget:
    """`access` is "shuffled", "sequential", or "sampled" for an order that is not ours."""
    groups = one_group_per_column(fields, index)
    _refuse_if_too_small(groups, memory)
    budgets = []
    for share in _WHOLE_SHARES if access == "shuffled" else _WHOLE_SHARES[:1]:
        whole = _choose_whole(groups, memory, share)
        budgets.append(_budget_beside(whole, groups, memory, batch_size, access))
        if budgets[-1].recipe.kind != "lanes":
            return budgets[-1]
    return budgets[_widest([budget.recipe for budget in budgets])]


def _widest(recipes: list[Recipe]) -> int:
    """The number of the first recipe that none after it clearly beats."""
    most = max(recipe.lanes for recipe in recipes)
    return next(n for n, recipe in enumerate(recipes) if recipe.lanes * _CLEARLY_WIDER >= most)


def _budget_beside(
    whole: list[Group], groups: list[Group], memory: int, batch_size: int, access: str
) -> Budget:
    streamed = merge_alike([group for group in groups if group not in whole])
    room = memory - sum(group.total_bytes for group in whole)
    recipe = Recipe("exact" if access == "shuffled" else "sequential")
    needs = [float(group.least_bytes) for group in streamed]
    if access == "shuffled" and any(group.grid.longest_band > 1 for group in streamed):
        # Blocks follow the heaviest chunks, unless those are long ones of a thin array.
        leads = sorted(streamed, key=lambda g: (g.grid.longest_band == 1, -_band_bytes(g)))
        recipes = [_lanes_recipe(streamed, lead, room, batch_size) for lead in leads]
        lead, recipe = leads[_widest(recipes)], recipes[_widest(recipes)]
        needs = [_mean(group.bytes_held(lead.grid), lead.grid) for group in streamed]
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
            f'{worst.name!r} decodes to {chunk}. Pass memory="{size_argument(least)}" or more, '
            "or copy the data into smaller chunks with fastpipe.to_zarr."
        )


def _band_bytes(group: Group) -> int:
    return group.grid.longest_band * group.row_bytes


def _choose_whole(groups: list[Group], memory: int, share: float) -> list[Group]:
    def can_keep(chosen: list[Group], most: float) -> bool:
        kept = sum(group.total_bytes for group in chosen)
        others = sum(group.least_bytes for group in groups if group not in chosen)
        return kept <= most * memory and kept + others <= memory

    if can_keep(groups, 1):
        return list(groups)
    whole = [group for group in groups if group.least_bytes == group.total_bytes]
    # If all else has one row per chunk, keeping these buys an exact shuffle.
    banded = [group for group in groups if group.grid.longest_band > 1 or group in whole]
    if can_keep(banded, _WHOLE_SHARES[-1]):
        whole = banded
    for group in sorted(groups, key=lambda group: group.total_bytes):
        if group not in whole and can_keep([*whole, group], share):
            whole.append(group)
    return whole


def _lanes_recipe(streamed: list[Group], lead: Group, room: int, batch_size: int) -> Recipe:
    grid = lead.grid
    held = np.sum([group.bytes_held(grid) for group in streamed], axis=0)
    mean = _mean(held, grid)
    spread = math.sqrt(_mean((held - mean) ** 2, grid))
    blocks = room / mean
    # Some room goes to blocks being read ahead, and to those that open and close in one batch.
    opened_per_batch = batch_size / _mean(grid.band_rows.astype(np.float64), grid)
    blocks -= min(blocks / 2, max(_READ_AHEAD_SHARE * blocks, 2 * opened_per_batch + 1))
    blocks -= min(blocks / 2, 2 * math.sqrt(blocks) * spread / mean)
    longest = _LONGEST_RUN * max(group.grid.longest_band for group in streamed) // grid.longest_band
    for run_blocks in (2**power for power in range(longest.bit_length())):
        used = np.clip(run_blocks * grid.band_rows, 1, np.maximum(1, grid.source_rows))
        read = sum(
            g.row_bytes * _mean(g.rows_read(grid, run_blocks) / used, grid) for g in streamed
        )
        if read <= (1 + _TOLERATED_REREADS) * sum(group.row_bytes for group in streamed):
            break
    return Recipe("lanes", max(1, min(int(blocks), _MOST_LANES)), lead.name, run_blocks)


def _mean(by_source: NDArray[np.float64], grid: Grid) -> float:
    """Weighted by rows, and summed exactly, since the order depends on the result."""
    return math.fsum((by_source * grid.source_rows).tolist()) / int(grid.row_offsets[-1])


def _share_room(streamed: list[Group], needs: list[float], room: int) -> list[int]:
    """In proportion to `needs`, except that each group gets at least its least."""
    least = [group.least_bytes for group in streamed]
    wanted = [max(0.0, room * n / sum(needs) - low) for n, low in zip(needs, least, strict=True)]
    scale = (room - sum(least)) / (sum(wanted) or 1)
    return [low + int(more * scale) for low, more in zip(least, wanted, strict=True)]
