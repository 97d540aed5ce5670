"""The few numbers that fix an epoch's order. They travel in saved states."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from fastpipe.plan.grid import Grid
from fastpipe.plan.samples import SampleIndex

ALGORITHM_VERSION = 2


class Recipe(NamedTuple):
    """How to shuffle. These are tuned to the memory budget, and may be tuned anew in a release."""

    kind: str  # "sequential", "exact" or "lanes"
    lanes: int = 1  # blocks open at once on each rank, or in each worker
    lead: str = ""  # the array whose bands are the blocks
    run_blocks: int = 1  # neighbouring blocks that a lane takes one after another
    workers: int = 1  # on each rank, each with lanes of its own
    turn: int = 1  # samples that a worker takes at a time
    shares: int = 1  # the ranks and workers that began the epoch. Schedule fills it in.
    algorithm: int = ALGORITHM_VERSION


class Quota(NamedTuple):
    """An epoch takes about `draws` samples from those numbered `start` up to `end`."""

    start: int
    end: int
    draws: int
    share: Fraction | None = None  # the mean over the epochs, if `draws` is that rounded


@dataclass(frozen=True)
class Population:
    """What there is to be ordered."""

    quotas: tuple[Quota, ...]
    index: SampleIndex | None = None  # these two are needed by "lanes" alone
    grids: Mapping[str, Grid] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(quota.draws for quota in self.quotas)
