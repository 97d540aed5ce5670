"""The half of a loader that knows no data: order, ranks, epochs and resume."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler

from fastpipe.batches.nested import Transform
from fastpipe.datasets.fingerprint import adjustments_of
from fastpipe.device import Allocate
from fastpipe.errors import warn
from fastpipe.loaders import frameworks, ranks
from fastpipe.loaders.cursor import Cursor
from fastpipe.loaders.dropin import DATALOADER_ARGUMENTS, OrderSettings
from fastpipe.loaders.migrate import ChunksRecipe, migrate, order_of
from fastpipe.loaders.sampler_draws import repeating_draws
from fastpipe.loaders.samplers import (
    SamplerEpoch,
    ShardingView,
    draws_its_order,
)
from fastpipe.loaders.share_check import ShareCheck
from fastpipe.loaders.stage import Mark, Pass, Stage, apply_transform
from fastpipe.loaders.transforms import checked_transform
from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.recipe import Population, Recipe, SourceDraws
from fastpipe.plan.sampled import COMPARED_AT, SampledSchedule, Sharing, length_of
from fastpipe.plan.schedule import Progress, Schedule, Span, samples_per_rank
from fastpipe.plan.short_epochs import ShortEpochs, has_short_epochs
from fastpipe.plan.state import read_state, write_state
from fastpipe.support.arguments import list_choices

_EPOCHS_FORESEEN = 8
AnySchedule = Schedule | SampledSchedule


class PlannedLoader(Stage):
    """A subclass turns sample numbers into batches, and gets the loader promises from here.

    Unless it calls `_describe_data`, all samples are shuffled exactly.
    """

    _chunks_recipe: ChunksRecipe | None = None  # for states of earlier releases

    def __init__(
        self,
        dataset: Any,
        settings: OrderSettings,
        transform: Transform | None,
        dataloader_arguments: Mapping[str, Any],
    ) -> None:
        for name in dataloader_arguments:
            if name not in DATALOADER_ARGUMENTS:
                raise TypeError(
                    f"{type(self).__name__} has no argument {name!r}. Besides its own, it takes "
                    f"these of DataLoader's. {list_choices(name, DATALOADER_ARGUMENTS)}"
                )
        checked_transform(transform)
        size = self._size = len(dataset)
        settings.adopt(dict(dataloader_arguments), size)
        self.dataset, self.transform, self._settings = dataset, transform, settings
        self._population = Population((SourceDraws(0, size, size),))
        self._recipe = Recipe("exact" if settings.shuffle else "sequential")
        self._positions: Integers | None = None  # in `dataset`, if not the plan's own numbers
        self.cursor = Cursor(SamplerEpoch(settings.sampler, settings.batches))
        self._given_world_size = settings.world_size
        self._can_skip = not draws_its_order(settings.sampler) or (
            settings.shares_sampler and getattr(settings.sampler, "generator", None) is None
        )
        self._share_check = ShareCheck(settings)
        self._short_epochs: dict[object, ShortEpochs] = {}
        if settings.shuffle or settings.shares_sampler:
            settings.announce_seed()  # now if possible: one rank alone may look at a batch later
        # What a saved state must agree on.
        self._facts: dict[str, Any] = {
            "samples": size,
            "adjustments": sorted(adjustments_of(dataset)),
            "batch_size": settings.batch_size,
            "shuffle": settings.shuffle,
            "drop_last": settings.drop_last,
            "seed": settings.seed,
            # A sampler's position is a count of batches, which another length makes meaningless.
            "sampler": settings.batches is not None and f"{length_of(settings.batches)} batches",
            "ranks sharing the sampler": settings.shares_sampler and settings.world_size,
        }
        frameworks.show_to_ray(self)

    @abstractmethod
    def _batches(self, schedule: AnySchedule, allocate: Allocate | None) -> Iterator[Any]:
        """One batch for each in the schedule. The result has a `close()`, as a generator does."""

    def _describe_data(
        self,
        facts: Mapping[str, Any],
        population: Population | None = None,
        recipe: Recipe | None = None,
        positions: Integers | None = None,
    ) -> None:
        """Say what else a saved state must agree on, what an epoch holds, and how to shuffle it."""
        self._facts.update(facts)
        self._population = self._population if population is None else population
        self._recipe, self._positions = recipe or self._recipe, positions

    @property
    def batch_size(self) -> int:
        return self._settings.batch_size

    @property
    def drop_last(self) -> bool:
        return self._settings.drop_last

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`. Iterating it lists the next pass's sample numbers on this rank."""
        return ShardingView(
            self._settings.sampler,
            set_epoch=self.set_epoch,
            _numbers=self._upcoming_samples,
            _count=self._sampler_length,
        )

    @property
    def batch_sampler(self) -> Any:
        """What a user's sampler makes batches with, or None. Lightning looks for it."""
        return self._settings.batches

    @property
    def rank(self) -> int:
        return self._rank_and_world_size()[0]

    @property
    def world_size(self) -> int:
        return self._rank_and_world_size()[1]

    def __len__(self) -> int:
        batches: Any = self._settings.batches
        if batches is None:
            return -(-self._rank_samples() // self.batch_size)
        sharing = self._sharing()
        return len(batches) if sharing is None else sharing.length(len(batches))

    def state_dict(self) -> dict[str, Any]:
        self._agree_on_seed()
        place = self.cursor.reached
        if place.batches and not place.taken and self._settings.batches is None and self._size:
            place = self._schedule(place).progress_after(0)  # skipped: say on how many ranks
        return write_state(place, self._next_recipe(), self._facts)

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        state = migrate(state, self._recipe, self._chunks_recipe)
        seed = self._settings.seed_to_resume(state)
        progress = read_state(state, {**self._facts, "seed": seed}, self._population, strict)
        self._settings.seed = self._facts["seed"] = seed
        if self._settings.distributed_sampler is not None and progress.sampler_epoch is None:
            progress = progress._replace(sampler_epoch=progress.epoch)  # its epoch gave its order
        self._resume_at(progress if strict else progress._replace(digest=None))

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        start = self.cursor.begin_pass()
        if not self._size:  # such as the validation part of split(0.0)
            return _no_batches()
        schedule = self._schedule(start)
        if (
            self._settings.batches is None
            and self._settings.even
            and self.drop_last
            and not len(self)
        ):
            warn(
                f"drop_last=True leaves no batch: {len(self._population)} samples on "
                f"{self.world_size} rank(s) do not fill one of {self.batch_size}"
            )
        batches = self._batches(schedule, allocate)
        rank, world_size = self._rank_and_world_size()
        compare = None
        if 1 < world_size == ranks.group_size():
            epoch_size = {"weights": self._facts.get("weights"), "length": len(self._population)}
            compare = partial(self._share_check.compare, self._agree_on_seed(), epoch_size)
        return _MarkedPass(batches, schedule, rank, checked_transform(self.transform), compare)

    def _settled_recipe(self) -> Recipe:
        """For a subclass that chooses its recipe only when it is first needed."""
        return self._recipe

    def _next_recipe(self) -> Recipe:
        recipe = self._settled_recipe()
        if self._settings.even and 1 < frameworks.accelerate_processes() == self.world_size:
            return recipe._replace(gathered=self.batch_size)
        return recipe

    def _later_spans(self, start: Progress) -> Iterator[Span]:
        """Those of the epochs that are likely to follow. A user's sampler is not asked."""
        for step in range(1, _EPOCHS_FORESEEN + 1) if self._settings.shuffle else ():
            told = None if start.sampler_epoch is None else start.sampler_epoch + step
            yield from self._schedule(Progress(start.epoch + step, sampler_epoch=told)).spans()

    def _upcoming_samples(self) -> Iterator[int]:
        for span in self._schedule(self.cursor.next_start()).spans() if self._size else ():
            samples = span.samples
            yield from (samples if self._positions is None else self._positions[samples]).tolist()

    def _sampler_length(self) -> int:
        batches: Any = self._settings.batches
        if batches is None:
            return self._rank_samples()
        samples = len(batches.sampler if hasattr(batches, "sampler") else self.dataset)
        return -(-samples // self.world_size) if self._settings.shares_sampler else samples

    def _sharing(self) -> Sharing | None:
        settings = self._settings
        if not settings.shares_sampler:
            return None
        size = settings.batch_size if type(settings.batches) is BatchSampler else None
        drop_last = bool(getattr(settings.batches, "drop_last", False))
        return Sharing(*self._rank_and_world_size(), size, drop_last, settings.even)

    def _agree_on_seed(self) -> int | None:
        """None where the order needs no seed."""
        settings = self._settings
        is_drawn = self._facts.get("weights") or len(self._population) != self._size
        if not (settings.shuffle or settings.shares_sampler or is_drawn):
            return None
        self._facts["seed"] = settings.agree_on_seed()
        return settings.seed

    def _schedule(self, start: Progress) -> AnySchedule:
        settings, seed = self._settings, self._agree_on_seed()
        rank, world_size = self._rank_and_world_size()
        if settings.batches is not None:
            samplers, sharing = [settings.sampler, settings.batches], self._sharing()
            drawer, key = (rank, None) if seed is None else (0, derive_key(seed, start.epoch))
            with repeating_draws(samplers, drawer, start.sampler_draws, key) as draws:
                sampled = SampledSchedule(settings.batches, len(self.dataset), start, rank, sharing)
                sampled.start = start._replace(sampler_draws=draws())
            return sampled
        recipe, is_whole = self._next_recipe(), start.recipe is None and not start.batches
        if is_whole and (short := self._short_epochs.get((recipe, seed, rank, world_size))):
            return short.schedule(start)
        schedule = Schedule(
            self._population,
            recipe,
            start,
            seed=settings.seed,
            rank=rank,
            world_size=world_size,
            batch_size=settings.batch_size,
            drop_last=settings.drop_last,
            pad_ranks=settings.pads_ranks,
            even=settings.even,
            order_of=order_of,
        )
        if is_whole and has_short_epochs(self._population, schedule):
            short = ShortEpochs(schedule, len(self._population), settings.seed)
            self._short_epochs = {(recipe, seed, rank, world_size): short}
        return schedule

    def _rank_samples(self) -> int:
        settings = self._settings
        return samples_per_rank(
            len(self._population),
            self.world_size,
            settings.batch_size,
            settings.drop_last,
            settings.pads_ranks,
            even=settings.even,
            rank=self.rank,
        )

    def _rank_and_world_size(self) -> tuple[int, int]:
        """Read afresh each time: `len(loader)` is often asked before the process group exists."""
        rank, world_size = self._settings.rank, self._settings.world_size
        if world_size is None:
            world_size = ranks.group_size()
        if rank is None:
            if world_size > 1 and not ranks.has_process_group():
                raise ValueError(
                    f"world_size={world_size} needs a rank: pass rank=, or call "
                    "torch.distributed.init_process_group first"
                )
            rank = ranks.group_rank() if world_size > 1 else 0
        if rank >= world_size:
            raise ValueError(f"rank {rank} is not below the world size, {world_size}: pass both")
        return rank, world_size


def _no_batches() -> Generator[tuple[Mark, Any], None, None]:
    yield from ()


class _MarkedPass:
    """Not a generator, since another thread may close it while it is waiting for a batch."""

    def __init__(
        self,
        batches: Any,
        schedule: AnySchedule,
        rank: int,
        transform: Transform | None,
        compare_ranks: Callable[[AnySchedule, int], None] | None,
    ) -> None:
        self._batches, self._schedule, self._transform = batches, schedule, transform
        self._compare_ranks = compare_ranks
        self._start, self._rank, self._count = schedule.start, rank, 0

    def __next__(self) -> tuple[Mark, Any]:
        batch = next(self._batches)
        if self._transform is not None:
            batch = apply_transform(self._transform, batch)
        number, schedule = self._start.batches + self._count, self._schedule
        count = self._count = self._count + 1
        progress = schedule.progress_after(count)
        remainder, compare = schedule.remainder if schedule.is_last(count) else None, None
        if self._compare_ranks and (count == COMPARED_AT or remainder is not None):
            compare = partial(self._compare_ranks, schedule, count)
        return Mark(self._start.epoch, self._rank, number, progress, remainder, compare), batch

    def close(self) -> None:
        if not getattr(self._batches, "gi_running", False):
            self._batches.close()
