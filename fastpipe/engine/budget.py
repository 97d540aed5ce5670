"""Shares `memory` out among the arrays, and says what each cache keeps. No order depends on it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fastpipe.engine.costs import RowCost, row_cost
from fastpipe.engine.groups import Group, merge_alike
from fastpipe.engine.recipes import Layout
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.support.cpus import usable_cores
from fastpipe.support.sizes import format_size, size_argument
from fastpipe.support.spare_memory import DEFAULT_MEMORY, SpareMemory

_MOST_USES = 2**22  # of pages, that a cache looks ahead by
_MOST_THREADS, _MOST_DEPTH = 16, 6
_MOST_SLOTS = 2**21
_INDEX_BYTES = 160  # for each slot: its own tables, and its part of the table of coming uses
_FREE_INDEX_BYTES = 8 * 2**20
_SMALL_SHARE = 0.25  # of `memory`, for arrays that are simply kept whole
_SEQUENTIAL_ROOM = 256 * 2**20
_COPY_COST = 0.25  # of passing a row through a cache, as a share of decoding it
_LEAST_GAIN = 0.02  # the share of one-row bands that a cache must hold to be worth its memory
_LEAST_PAGE_BYTES = 4096  # under a long window
_LONGEST_OPEN = 2**18  # in samples, between two uses of a chunk under shuffle="chunks"


class Demand(NamedTuple):
    """What a loader asks of the engine."""

    groups: list[Group]  # one for each column
    batch_size: int
    layout: Layout | None = None  # None for an order that may jump anywhere
    threads: int | None = None
    disk: DecodedDir | None = None
    shares: int = 1  # the ranks among which the chunks are dealt
    is_foreseen: bool = True  # whether the order is known far ahead


class Retention(NamedTuple):
    """The size and the policy of a cache for what does not fit. Times are counted in samples."""

    group: Group
    slots: int
    page_rows: int  # the rows in a slot
    horizon: int  # a page is kept only if it is next used within this time
    # Under a random order, a band is decoded once in each `horizon`, at a phase of its own. This
    # is then the mean time between uses of a band. If it is 0, each use renews a page's stay.
    band_gap: int = 0
    soon: int = 0  # a page that is due within this time gives way only as a last resort

    @property
    def is_first_come(self) -> bool:
        is_one_row = self.group.grid.longest_band == 1 and _may_skip_cache(self.group)
        return is_one_row and not self.soon and self.slots > 0


@dataclass
class Budget:
    memory: int
    threads: int
    whole: list[Group] = field(default_factory=list)  # decoded once and kept
    retained: list[Retention] = field(default_factory=list)
    uncached: list[Group] = field(default_factory=list)  # read straight into each batch
    decoded_bytes: float = 0  # an estimate, for each later epoch of all the samples

    @property
    def depth(self) -> int:
        """The batches that are gathered ahead of the consumer."""
        return min(self.threads + 1, _MOST_DEPTH) if self.threads else 0

    @property
    def decodings(self) -> float:
        """About how often a later epoch decodes each chunk."""
        groups = [*self.whole, *(kept.group for kept in self.retained), *self.uncached]
        return self.decoded_bytes / sum(group.total_bytes for group in groups)


def plan_budget(demand: Demand, memory: int) -> Budget:
    groups, layout = demand.groups, demand.layout
    band = max(group.band_bytes for group in groups)
    budget = Budget(memory, _threads(demand, max(2, memory // (10 * band))))
    if sum(group.total_bytes for group in groups) <= memory:
        budget.whole = list(groups)
    elif layout and layout.needs and _least_bytes(layout) <= memory:
        _share_for_layout(budget, layout, demand)
    else:
        _share_for_any_order(budget, demand)
    return budget


def plan_with_spare_memory(demand: Demand, memory: int | None) -> tuple[Budget, SpareMemory | None]:
    """Without a given `memory`, the default grows where that spares decoding."""
    budget = plan_budget(demand, memory or DEFAULT_MEMORY)
    if memory is None and budget.decoded_bytes:
        claim = SpareMemory(sum(group.total_bytes for group in demand.groups) - DEFAULT_MEMORY)
        larger = plan_budget(demand, DEFAULT_MEMORY + claim.nbytes)
        if larger.decoded_bytes < 0.9 * budget.decoded_bytes:
            return larger, claim
    return budget, None


def least_memory(demand: Demand) -> int:
    """Enough to decode one chunk, and to hold one sample."""
    buffer = max(row_cost(group.columns[0], demand.disk).buffer_bytes for group in demand.groups)
    sample = sum(len(group.offsets) * group.row_bytes for group in demand.groups)
    return min(buffer + sample, sum(group.least_bytes for group in demand.groups))


def refuse_if_too_small(demand: Demand, memory: int) -> None:
    if memory >= sum(group.least_bytes for group in demand.groups):
        return
    if memory < (least := least_memory(demand)):
        unit = "one chunk" if demand.disk is None else "the chunks of one row, for decoded_dir,"
        # `to_zarr` writes whole rows, in chunks of up to 1 MiB.
        is_long = any(g.grid.longest_band > 1 and g.band_bytes > 2**20 for g in demand.groups)
        raise ValueError(
            f"memory={format_size(memory)} cannot hold {unit} and one sample. Pass "
            f'memory="{size_argument(least)}" or more'
            + (", or copy the data into smaller chunks with fastpipe.to_zarr." if is_long else ".")
        )


def _threads(demand: Demand, most: int) -> int:
    return min(usable_cores(), _MOST_THREADS, most) if demand.threads is None else demand.threads


def _least_bytes(layout: Layout) -> int:
    return sum(g.total_bytes for g in layout.whole) + sum(g.least_bytes for g in layout.streamed)


def _share_for_layout(budget: Budget, layout: Layout, demand: Demand) -> None:
    """Neighbouring rows come together, so whole bands are cached while they are in use."""
    recipe, streamed, needs = layout.recipe, layout.streamed, layout.needs
    budget.whole = list(layout.whole)
    spare = budget.memory - _least_bytes(layout)
    if recipe.kind == "sequential" and not any(c.is_remote for g in streamed for c in g.columns):
        # Nothing is needed twice, so more room would only cost page faults.
        batch_bytes = demand.batch_size * sum(group.row_bytes for group in streamed)
        spare = min(spare, max(_SEQUENTIAL_ROOM, 3 * int(sum(needs)), 16 * batch_bytes))
    # In proportion to the needs, except that each group gets at least its least.
    room = spare + sum(group.least_bytes for group in streamed)
    wanted = [
        max(0, room * n / sum(needs) - g.least_bytes) for g, n in zip(streamed, needs, strict=True)
    ]
    block = max(group.grid.longest_band for group in streamed)
    for group, more in zip(streamed, wanted, strict=True):
        share = group.least_bytes + int(more * spare / (sum(wanted) or 1))
        if share >= group.total_bytes:
            budget.whole.append(group)
            continue
        # Each open band is used once in a round of the lanes, and each of its pages less often.
        soon = 8 * recipe.lanes * -(-group.grid.longest_band // group.page_rows)
        reach = group.reach[1] - group.reach[0]
        horizon = 2 * soon + min(2 * recipe.lanes * (block + reach), _LONGEST_OPEN)
        slots = min(share // group.page_bytes, _MOST_SLOTS)
        budget.retained.append(Retention(group, slots, group.page_rows, horizon, soon=soon))
        budget.decoded_bytes += group.total_bytes * group.passes


def _share_for_any_order(budget: Budget, demand: Demand) -> None:
    """Single rows are cached. Those that are cheap to read by themselves are not cached at all."""
    groups = sorted(demand.groups, key=lambda group: group.total_bytes)
    disk = demand.disk
    if disk is not None and sum(group.total_bytes for group in groups) > disk.limit:
        disk = None
    costs = {group: row_cost(group.columns[0], disk) for group in groups}
    # A tenth on top of `memory` is allowed for the threads' buffers. The rest comes out of it.
    buffer = max(row_cost(group.columns[0], demand.disk).buffer_bytes for group in groups)
    budget.threads = _threads(demand, max(1, budget.memory // max(1, 3 * buffer)))
    room = budget.memory - max(0, max(1, budget.threads) * buffer - budget.memory // 10)
    small = _SMALL_SHARE * room
    while groups and groups[0].total_bytes <= small:
        small, room = small - groups[0].total_bytes, room - groups[0].total_bytes
        budget.whole.append(groups.pop(0))
    free = [
        group for group in groups if costs[group].wasted_rows is None and _may_skip_cache(group)
    ]
    groups = [group for group in groups if group not in free]
    # Rows are held for half a horizon on average, so a cache of over half the data is better spent
    # on keeping some arrays for good.
    while groups and sum(g.total_bytes for g in groups) + groups[0].total_bytes <= 2 * room:
        room -= groups[0].total_bytes
        budget.whole.append(groups.pop(0))
    for kept in _retentions(groups, room, budget, demand):
        alone = _decodings_uncached(kept.group, costs[kept.group])
        copying = _COPY_COST if kept.group.grid.longest_band > 1 else _LEAST_GAIN
        if alone <= _decodings(kept, demand) + copying and _may_skip_cache(kept.group):
            groups.remove(kept.group)
            free.append(kept.group)
            budget.decoded_bytes += alone * kept.group.total_bytes
    budget.uncached = merge_alike(free)
    budget.retained = _retentions(merge_alike(groups), room, budget, demand)
    budget.decoded_bytes += sum(
        _decodings(k, demand) * k.group.total_bytes for k in budget.retained
    )


def _may_skip_cache(group: Group) -> bool:
    """Remote rows must be fetched ahead, and strings are gathered under the GIL."""
    return not any(column.is_remote or column.holds_strings for column in group.columns)


def _decodings_uncached(group: Group, cost: RowCost) -> float:
    if group.columns[0].arrays[0].keyframe_edges is not None:
        return math.inf  # an exact shuffle of video may bring a pair of frames together
    return len(group.offsets) + group.passes * (cost.wasted_rows or 0)


def _retentions(groups: list[Group], room: int, budget: Budget, demand: Demand) -> list[Retention]:
    """Sharing by these weights makes the sum of the bytes decoded the least."""
    weights = [group.total_bytes * math.sqrt(len(group.offsets)) for group in groups]
    in_flight = (budget.depth + 2) * demand.batch_size
    return [
        _retention(group, int(max(0, room) * weight / sum(weights)), in_flight, demand)
        for group, weight in zip(groups, weights, strict=True)
    ]


def _retention(group: Group, room: int, in_flight: int, demand: Demand) -> Retention:
    steps, band = len(group.offsets), group.grid.longest_band
    if not demand.is_foreseen and band > 1 and room >= group.least_bytes:  # the latest bands stay
        slots = min(room // group.page_bytes, _MOST_SLOTS)
        return Retention(group, slots, group.page_rows, in_flight, soon=1)
    page_rows = 1
    if group.reach[1] - group.reach[0] < 2 * steps:  # a long window of small rows shares pages
        page_rows = max(1, min(steps // 4, _LEAST_PAGE_BYTES // group.row_bytes, band))
    pages_per_sample = steps if page_rows == 1 else steps / page_rows + 1
    page_bytes, index_room = page_rows * group.row_bytes, max(_FREE_INDEX_BYTES, room // 20)
    slots = min(room // page_bytes, (room + index_room) // (page_bytes + _INDEX_BYTES), _MOST_SLOTS)
    held = max(slots / pages_per_sample - in_flight, slots / pages_per_sample / 2)  # in samples
    # A band that is decoded waits about `bands` samples after its horizon for its next use, and
    # its rows are held for half a horizon on average. This horizon makes those rows fill `held`.
    bands = max(1, group.band_count // demand.shares)
    horizon = held + math.sqrt(held * held + 2 * held * bands)
    horizon *= bands / (bands + 3)  # with few bands, each is a large step, and is read ahead too
    most_uses = min(_MOST_USES, 4 * max(slots, index_room // _INDEX_BYTES))
    horizon = max(1, min(horizon, most_uses / pages_per_sample))
    return Retention(group, slots, page_rows, int(horizon), bands if page_rows < band else 0)


def _decodings(kept: Retention, demand: Demand) -> float:
    group = kept.group
    if group.grid.longest_band == 1 or kept.soon:
        missed = max(0, 1 - kept.slots * kept.page_rows * group.row_bytes / group.total_bytes)
        return missed * (len(group.offsets) + group.passes * (group.grid.longest_band - 1))
    samples, bands = len(group.index) / demand.shares, group.band_count / demand.shares
    is_split = 1 + (group.reach[1] - group.reach[0]) / group.grid.longest_band
    decodings = samples / (kept.horizon + bands / min(is_split, len(group.offsets)))
    return max(decodings, 1) if demand.shares > 1 else decodings
