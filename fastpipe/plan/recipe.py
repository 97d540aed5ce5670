"""What an epoch is made of, and the few numbers that fix its order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from fastpipe.plan.grid import Grid
from fastpipe.plan.samples import SampleIndex

ALGORITHM = 2


class Recipe(NamedTuple):
    """How to order an epoch. Every state carries one, so a release may choose them differently."""

    kind: str  # "sequential", "exact" or "chunks"
    lanes: int = 1  # blocks open at once on each rank, or in each worker
    lead: str = ""  # the grid whose bands are the blocks. An exact shuffle deals them to ranks.
    run_blocks: int = 1  # neighbouring blocks that a lane takes one after another
    workers: int = 1  # on each rank, each with lanes of its own
    turn: int = 1  # samples that a worker takes at a time
    shares: int = 1  # the ranks and workers that began the epoch. Schedule fills it in.
    algorithm: int = ALGORITHM
    seeds_samples: bool = True  # whether a DataLoader's worker may seed each sample by itself
    gathered: int = 0  # the batch size, where the ranks' results are joined. See Schedule.


class SourceDraws(NamedTuple):
    """An epoch draws about `draws` samples from those numbered `start` up to `end`."""

    start: int
    end: int
    draws: int
    mean: Fraction | None = None  # over the epochs, if `draws` is that rounded


@dataclass(frozen=True)
class Population:
    """What there is to be ordered."""

    sources: tuple[SourceDraws, ...]
    index: SampleIndex | None = None  # these two are needed only where a recipe has a lead
    grids: Mapping[str, Grid] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(source.draws for source in self.sources)
