"""Says how often chunks will be decoded, and what would make that less."""

from fastpipe.engine.budget import Budget, Demand, plan_budget
from fastpipe.support.sizes import format_size, size_argument

MANY_DECODINGS = 4
DRAW_AHEAD = "draw_ahead=True costs nothing, unless your sampler reacts to the training"


def describe_decoding(budget: Budget) -> str:
    if not budget.retained and not budget.uncached:
        return "each chunk decoded once for all epochs"
    if not budget.decoded_bytes:
        return "rows read singly from the disk"
    return f"each chunk decoded about {_figure(budget.decodings)} time(s) an epoch"


def ways_to_decode_less(demand: Demand, budget: Budget) -> str:
    """For an order that jumps between chunks."""
    total, enough = sum(group.total_bytes for group in demand.groups), budget.memory
    while plan_budget(demand, enough).decodings > MANY_DECODINGS / 2:
        enough = min(total, enough + enough // 2)
    is_remote = any(group.columns[0].is_remote for group in demand.groups)
    on_disk = (
        "cache_dir= spares fetching them again"
        if is_remote
        else f"decoded_dir= decodes them once, for {format_size(total)} of a fast local disk"
    )
    drawing = "" if demand.is_foreseen else f"{DRAW_AHEAD}; "
    return (
        f"In {format_size(budget.memory)} of memory, this order decodes each chunk about "
        f"{_figure(budget.decodings)} times an epoch. To be faster: {drawing}"
        f'memory="{size_argument(enough)}" costs only that RAM; {on_disk}; fastpipe.to_zarr '
        'writes a copy in small chunks; shuffle="chunks" costs nothing but mixes less, which can '
        "lose accuracy where neighbouring rows are alike."
    )


def _figure(decodings: float) -> str:
    return f"{decodings:,.0f}" if decodings >= 10 else f"{decodings:.1f}".removesuffix(".0")
