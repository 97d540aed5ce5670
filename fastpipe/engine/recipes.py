"""Chooses how a dataset is shuffled. Only `shuffle="chunks"` depends on `memory`."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column
from fastpipe.engine.groups import Group, merge_alike, usual_band_rows
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import Recipe

WELL_MIXED_LANES = 32  # below this, sorted data costs points of accuracy
_PAIR_LANES = 256  # on sorted data, 100 open pairs trained as well as an exact shuffle
_PAIRS = " in pairs"

# States that earlier releases saved between epochs get their recipe from these.
_MOST_LANES = 8192
_READ_AHEAD_SHARE = 0.15
_WHOLE_SHARES = (0.25, 0.5, 0.75)  # of `memory`, for the arrays that are kept whole
_LONGEST_RUN = 8  # in bands of the array whose bands are longest
_CLEARLY_WIDER = 1.3
_MOST_LEADS = 16  # each is weighed against every array
_TOLERATED_REREADS = 0.13


class Layout(NamedTuple):
    """An order in which neighbouring rows come together, and the memory that it assumes."""

    recipe: Recipe
    whole: list[Group]  # decoded once and kept
    streamed: list[Group]
    needs: list[float]  # the bytes of each of those that one open block takes


def grids_of(columns: Sequence[Column]) -> dict[str, Grid]:
    """By name, all that a recipe's `lead` may be."""
    grids = {column.name: column.grid for column in columns}
    for column in columns:
        edges = [array.keyframe_edges for array in column.arrays]
        if all(own is not None and np.diff(own).max() <= 2 for own in edges):
            rows = column.grid.source_rows
            grids[column.name + _PAIRS] = Grid(rows, np.full_like(rows, 2), edges)
    return grids


def exact_recipe(groups: Sequence[Group], grids: dict[str, Grid], is_one_lap: bool) -> Recipe:
    """For `shuffle=True`. Ranks are dealt chunks only if an epoch has every sample once.

    Video with a keyframe every two frames is the one exception to an exact shuffle: a pair is
    decoded once, and its frames come some hundreds of samples apart.
    """
    lead = max(groups, key=lambda group: group.row_bytes).name
    if lead + _PAIRS in grids:
        return Recipe("chunks", _PAIR_LANES, lead + _PAIRS)
    return Recipe("exact", lead=lead if is_one_lap else "")


def sequential_layout(groups: list[Group], memory: int) -> Layout:
    whole, streamed = _divide(groups, memory, _WHOLE_SHARES[0])
    return Layout(Recipe("sequential"), whole, streamed, [g.least_bytes for g in streamed])


def chunks_layout(groups: list[Group], memory: int, batch_size: int) -> Layout:
    """For `shuffle="chunks"`: the widest shuffle that decodes each chunk about once."""
    memory = max(memory, sum(group.least_bytes for group in groups))
    layouts = []
    for share in _WHOLE_SHARES:
        whole, streamed = _divide(groups, memory, share)
        if all(group.grid.longest_band == 1 for group in streamed):
            return Layout(Recipe("exact"), whole, streamed, [])
        # Blocks follow the heaviest chunks, unless those are long ones of a thin array.
        by_grid: dict[object, Group] = {}
        for group in sorted(streamed, key=lambda g: (g.grid.longest_band == 1, -g.band_bytes)):
            by_grid.setdefault(group.grid.signature, group)
        leads = list(by_grid.values())[:_MOST_LEADS]
        room = memory - sum(group.total_bytes for group in whole)
        recipes = [_lanes_recipe(streamed, lead, room, batch_size) for lead in leads]
        lead, recipe = leads[_widest(recipes)], recipes[_widest(recipes)]
        needs = [_mean(group.bytes_held(lead.grid), lead.grid) for group in streamed]
        layouts.append(Layout(recipe, whole, streamed, needs))
    return layouts[_widest([layout.recipe for layout in layouts])]


def mixes_poorly(recipe: Recipe) -> bool:
    return recipe.kind == "chunks" and recipe.lanes < WELL_MIXED_LANES


def memory_to_mix_well(groups: list[Group], batch_size: int) -> int:
    sizes, total = [sum(g.least_bytes for g in groups)], sum(g.total_bytes for g in groups)
    while sizes[-1] < total:
        sizes.append(min(total, sizes[-1] + sizes[-1] // 8 + 1))

    def is_enough(memory: int) -> bool:
        return not mixes_poorly(chunks_layout(groups, memory, batch_size).recipe)

    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)]


def _widest(recipes: list[Recipe]) -> int:
    """The number of the first recipe that none after it clearly beats."""
    most = max(recipe.lanes for recipe in recipes)
    return next(n for n, recipe in enumerate(recipes) if recipe.lanes * _CLEARLY_WIDER >= most)


def _divide(groups: list[Group], memory: int, share: float) -> tuple[list[Group], list[Group]]:
    """Those that are kept whole, in about `share` of the memory, and the rest."""
    if sum(group.total_bytes for group in groups) <= memory:
        return list(groups), []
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
    return list(whole), merge_alike([group for group in groups if group not in whole])


def _lanes_recipe(streamed: list[Group], lead: Group, room: int, batch_size: int) -> Recipe:
    grid = lead.grid
    block_rows = usual_band_rows(grid)
    held = np.sum([group.bytes_held(grid) for group in streamed], axis=0)
    mean = _mean(held, grid)
    spread = math.sqrt(_mean((held - mean) ** 2, grid))
    blocks = room / mean
    # Some room goes to blocks being read ahead, and to those that open and close in one batch.
    opened_per_batch = batch_size / _mean(block_rows.astype(np.float64), grid)
    blocks -= min(blocks / 2, max(_READ_AHEAD_SHARE * blocks, 2 * opened_per_batch + 1))
    blocks -= min(blocks / 2, 2 * math.sqrt(blocks) * spread / mean)
    longest = _LONGEST_RUN * max(group.grid.longest_band for group in streamed) // grid.longest_band
    unavoidable = sum(group.row_bytes * group.passes for group in streamed)
    for run_blocks in (2**power for power in range(longest.bit_length())):
        used = np.clip(run_blocks * block_rows, 1, np.maximum(1, grid.source_rows))
        read = sum(
            g.row_bytes * _mean(g.rows_read(grid, run_blocks) / used, grid) for g in streamed
        )
        if read <= (1 + _TOLERATED_REREADS) * unavoidable:
            break
    return Recipe("chunks", max(1, min(int(blocks), _MOST_LANES)), lead.name, run_blocks)


def _mean(by_source: NDArray[np.float64], grid: Grid) -> float:
    """Weighted by rows, and summed exactly, since the order depends on the result."""
    return math.fsum((by_source * grid.source_rows).tolist()) / int(grid.row_offsets[-1])
