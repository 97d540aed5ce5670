"""The arithmetic of `shuffle="chunks"`, on grids alone."""

from typing import NamedTuple

import numpy as np
import pytest

from fastpipe.datasets.fields import Field
from fastpipe.engine.groups import Group, one_group_per_column
from fastpipe.engine.recipes import chunks_layout
from fastpipe.plan.grid import Grid
from fastpipe.plan.samples import Episodes, SampleIndex
from fastpipe.plan.windows import Window


class Described(NamedTuple):
    """As much of a Column as a budget reads."""

    name: str
    grid: Grid
    row_bytes: int = 100
    is_remote: bool = False


def data_of(grid, offsets=None, keys=1):
    fields = [Field("", "value", Window(offsets), Described(f"k{n}", grid)) for n in range(keys)]
    return fields, SampleIndex(Episodes.from_ends(grid.row_offsets[-1:]))


def recipe_for(data, memory):
    return chunks_layout(one_group_per_column(*data), memory, 32).recipe


def grid_of(lengths):
    return Grid(
        lengths.sum(keepdims=True), lengths.max(keepdims=True), [lengths.cumsum() - lengths]
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_least_memory_holds_any_window_over_unequal_bands(seed):
    draw = np.random.RandomState(seed)
    grid = grid_of(draw.choice([[1, 2, 30], [9, 10]][seed % 2], 40))
    fields, index = data_of(grid, tuple(range(-draw.randint(9), draw.randint(1, 30))))
    (group,) = one_group_per_column(fields, index)
    bands = grid.locate(fields[0].window.rows(index.anchors())[0])[0]
    pages = group.pages_for(np.diff(grid.edges))
    assert group.least_bytes == max(pages[np.unique(own)].sum() for own in bands) * group.page_bytes


def test_one_long_band_does_not_narrow_the_shuffle_of_the_rest():
    regular, uneven = (grid_of(np.array([first] + [10] * 20_000)) for first in (10, 250))
    lanes = [recipe_for(data_of(g), 10**6).lanes for g in (regular, uneven)]
    assert 0.6 * lanes[0] < lanes[1] <= lanes[0]


def test_far_apart_offsets_hold_their_own_chunks_and_none_between():
    grid = Grid(np.array([400_000]), np.array([40]))
    near, far = (
        recipe_for(data_of(grid, tuple(offsets)), 400 * 4000)
        for offsets in (range(16), [*range(16), *range(1000, 1016)])
    )
    assert far.lanes == near.lanes // 2
    assert recipe_for(data_of(grid, (0, 1000)), 400 * 4000).run_blocks == 1


def test_planning_takes_work_in_proportion_to_the_keys(monkeypatch):
    looks = []
    monkeypatch.setattr(Group, "total_bytes", property(lambda _: looks.append(1) or 40_000))
    for keys in (20, 200):
        recipe_for(data_of(Grid(np.array([400]), np.array([100])), keys=keys), keys * 30_000)
        assert keys < len(looks) < 40 * keys
        looks.clear()
