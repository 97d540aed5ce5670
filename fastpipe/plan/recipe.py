"""The few numbers that fix an epoch's order. They travel in saved states."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fastpipe.plan.grid import Grid
from fastpipe.plan.samples import SampleIndex

ALGORITHM_VERSION = 1


class Recipe(NamedTuple):
    """How to shuffle. These are tuned to the memory budget, and may be tuned anew in a release."""

    kind: str  # "sequential", "exact" or "lanes"
    lanes: int = 1  # blocks open at once on each rank
    lead: str = ""  # the array whose bands are the blocks
    run_blocks: int = 1  # neighbouring blocks that a lane takes one after another


class Quota(NamedTuple):
    """An epoch takes `draws` samples from those numbered `start` up to `end`."""

    start: int
    end: int
    draws: int


@dataclass(frozen=True)
class Population:
    """What there is to be ordered."""

    quotas: tuple[Quota, ...]
    index: SampleIndex | None = None  # these two are needed by "lanes" alone
    grids: Mapping[str, Grid] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(quota.draws for quota in self.quotas)
