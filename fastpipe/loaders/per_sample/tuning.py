"""`shuffle="chunks"` for a user's dataset: from what a few samples read, to a recipe.

Nothing says which rows a sample reads; only that neighbours read neighbouring rows. So blocks are
cut in sample numbers, and do not line up with chunks. Each lane takes a long run of small blocks:
it holds few chunks at once, and shares only the chunks at the ends of its run with other lanes.

All ranks must come to the same recipe. It therefore depends on the sizes of the reads, and
not on their places, which a dataset may draw at random.
"""

from collections.abc import Sequence
from math import ceil, fsum, prod
from typing import NamedTuple

import numpy as np

from fastpipe.engine.recipes import WELL_MIXED_LANES
from fastpipe.loaders.per_sample.probe import ArrayUse
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import Population, Recipe, SourceDraws
from fastpipe.plan.samples import Episodes, SampleIndex

_RUN_SLABS = 8  # so that the ends of runs add an eighth to the decoding
_LEAST_LANE_SLABS = 5  # the ends of lanes cost as much as those of runs
_TOLERATED_DECODING = 1.25  # an exact shuffle is worth this much
_USABLE_SHARE = 0.85  # of the cache: finished chunks linger until they are the longest unused
_SMALL_SHARE = 0.02  # an array within this share of the cache simply stays there
_FEWEST_SLABS_HELD = 16
_MOST_LANES = 4096


class _Slab(NamedTuple):
    """The chunks that a stretch of neighbouring samples reads of one array."""

    nbytes: int
    fewest_samples: float  # two estimates of that stretch: the low one is safe for blocks,
    most_samples: float  # and the high one for runs
    per_sample: float  # how many slabs a window of this length reads, on average
    jumps: int  # to other slabs, as for a goal image
    array_bytes: float  # with those of its counterparts in other files


class Tuning(NamedTuple):
    recipe: Recipe
    memory_to_mix_well: int = 0  # if there is less


def population_of(size: int) -> Population:
    """Blocks are any power of two long, and named by that, so a saved recipe needs no probe."""
    rows = np.array([size], np.int64)
    blocks = [2**power for power in range(size.bit_length())]
    grids = {str(block): Grid(rows, np.array([block], np.int64)) for block in blocks}
    return Population((SourceDraws(0, size, size),), SampleIndex(Episodes.from_ends(rows)), grids)


def tune(
    samples: Sequence[Sequence[ArrayUse]],
    size: int,
    memory: int,
    *,
    workers: int,
    keeps_cache: bool,
    turn: int,
    world_size: int,
) -> Tuning:
    """`workers` is the number of caches, which share `memory`."""
    share = memory / workers
    slabs = _slabs(samples, size, share)
    if not slabs:
        return Tuning(Recipe("exact"))
    seen = sum(map(bool, samples))
    total = fsum(slab.array_bytes for slab in slabs) / seen
    needed = fsum(slab.nbytes / slab.most_samples for slab in slabs)
    stretch = fsum(slab.nbytes * slab.per_sample for slab in slabs) / needed
    # Workers that end with the epoch would each decode everything, in every epoch.
    repays_lanes = (
        workers > 1 and not keeps_cache and size > 2 * WELL_MIXED_LANES * workers * stretch
    )
    if stretch <= _TOLERATED_DECODING or (total <= _USABLE_SHARE * share and not repays_lanes):
        return Tuning(Recipe("exact"))

    shared = [slab for slab in slabs if slab.most_samples > 1 or slab.per_sample > 1] or slabs
    lead = max(shared, key=lambda slab: slab.nbytes / slab.most_samples)
    # A worker has room for few lanes, and short blocks let each hold less.
    block = _power_of_two(min(lead.fewest_samples / (2 if workers == 1 else 8), size))
    held = fsum(_bytes_held(slab, block if slab in shared else 0) for slab in slabs) / seen
    fitting, enough = int(_USABLE_SHARE * share / held), ceil(WELL_MIXED_LANES / workers)
    long_enough = int(size / (world_size * workers * _LEAST_LANE_SLABS * stretch))
    lanes = max(1, min(fitting, max(enough, long_enough), _MOST_LANES))
    run_blocks = ceil(_RUN_SLABS * stretch / block)
    recipe = Recipe("chunks", lanes, str(block), run_blocks, workers=workers, turn=turn)
    wanted = min(enough * held, total) * workers / _USABLE_SHARE
    return Tuning(recipe, ceil(wanted) if fitting < enough and wanted > memory else 0)


def _bytes_held(slab: _Slab, block: int) -> float:
    return slab.nbytes * (slab.per_sample + slab.jumps + block / slab.fewest_samples)


def _power_of_two(most: float) -> int:
    return 1 << max(0, int(most).bit_length() - 1)


def _slabs(samples: Sequence[Sequence[ArrayUse]], size: int, share: float) -> list[_Slab]:
    """One for each use of an array that matters: one that neighbours share, and that is large."""
    by_name = [{use.name: use for use in sample} for sample in samples]
    pairs: dict[str | tuple[tuple[int, ...], int], list[tuple[ArrayUse, ArrayUse]]] = {}
    for one, other in zip(by_name[::2], by_name[1::2], strict=True):
        for name, use in one.items():
            if name in other:
                # An array that only some samples read has counterparts in other files or groups.
                is_whole = all(name in sample for sample in by_name if sample)
                kind = name if is_whole else (use.shape[1:], use.item_bytes)
                pairs.setdefault(kind, []).append((use, other[name]))
    slabs = []
    for kind, alike in pairs.items():
        uses, is_whole = [use for pair in alike for use in pair], isinstance(kind, str)
        firsts = np.array([use.first for use in uses])
        moving = np.flatnonzero(np.ptp(firsts, axis=0)).tolist()
        if not moving or (is_whole and _nbytes(uses[0]) <= _SMALL_SHARE * share):
            continue
        count = tuple(np.max([use.extent for use in uses], axis=0).tolist())
        jumps = tuple(np.max([use.jumps for use in uses], axis=0).tolist())
        steps = np.abs(firsts[1::2] - firsts[::2])[:, moving[0]]
        slides = len(moving) == 1 and np.median(steps) <= 1
        for use in uses:
            typical = use._replace(extent=count, jumps=jumps)
            slabs.append(_slab(typical, moving, slides, size, is_whole, share))
    return slabs


def _slab(
    use: ArrayUse, moving: list[int], slides: bool, size: int, is_whole: bool, share: float
) -> _Slab:
    """Slabs lie along the first axis that samples move on; a later one, if those are too large."""
    shape, chunk, count = use.shape, use.chunk, use.extent
    for axis in moving:
        inner = [other for other in moving if other > axis]
        sides = [ceil(places / side) * side for places, side in zip(count, chunk, strict=True)]
        sides[axis] = chunk[axis]
        nbytes = use.item_bytes * prod(
            shape[at] if at in inner else side for at, side in enumerate(sides)
        )
        if nbytes * _FEWEST_SLABS_HELD <= share:
            break
    tiles = prod(shape[at] / count[at] for at in inner)
    # Windows that slide start at every row. Patches and documents tile the array.
    estimates = [chunk[axis] * tiles / (1 if slides else count[axis])]
    if is_whole:
        outer = prod(count[at] / shape[at] for at in moving if at < axis)
        estimates.append(size * outer * chunk[axis] / shape[axis])
    per_sample = 1 + (count[axis] - 1) / chunk[axis]
    array_bytes = _nbytes(use) if is_whole else nbytes * size / estimates[0]
    return _Slab(nbytes, min(estimates), max(estimates), per_sample, use.jumps[axis], array_bytes)


def _nbytes(use: ArrayUse) -> int:
    return use.item_bytes * prod(use.shape)
