"""DataLoader: a user's own Dataset, read in a way that suits the chunks behind it."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate, default_convert

from fastpipe.batches.nested import Transform
from fastpipe.datasets.bulk.workers import WorkerProcesses, in_threads
from fastpipe.device import Allocate, resolve_device
from fastpipe.device.streams import Streams, streams_for
from fastpipe.errors import warn
from fastpipe.formats.cache import CACHE
from fastpipe.loaders.dropin import OrderSettings, Shuffle
from fastpipe.loaders.folders import outside_any_store
from fastpipe.loaders.per_sample.batches import BatchMaker, WorkerBatchMaker, makes_own_batches
from fastpipe.loaders.per_sample.probe import (
    copy_to_probe,
    holds_our_arrays,
    places_to_probe,
    probe,
    raw_library_of,
)
from fastpipe.loaders.per_sample.processes import processes_can_serve
from fastpipe.loaders.per_sample.read_ahead import plan_turns
from fastpipe.loaders.per_sample.sample_buffer import room_to_share
from fastpipe.loaders.per_sample.strategy import Strategy
from fastpipe.loaders.per_sample.tasks import PassTasks, Task
from fastpipe.loaders.per_sample.tuning import population_of, tune
from fastpipe.loaders.planned import AnySchedule, PlannedLoader
from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.recipe import Recipe
from fastpipe.plan.schedule import Progress, Schedule
from fastpipe.support.arguments import whole_number
from fastpipe.support.cached import cached_property
from fastpipe.support.per_process import PerProcess
from fastpipe.support.sizes import format_size, parse_size, size_argument
from fastpipe.support.spare_memory import DEFAULT_MEMORY

_OPENERS = {"zarr": 'zarr.open(path, mode="r")', "h5py": 'h5py.File(path, "r")'}


class DataLoader(PlannedLoader):
    """Stands in for torch's DataLoader, with its arguments, for any map-style dataset.

    Where the dataset reads through `open_arrays` or a ChunkDataset, a chunk serves many samples
    each time that it is decoded, provided that neighbouring samples read neighbouring rows.

    Args:
        shuffle: True is exact, as torch's is. "chunks" decodes each chunk about once an epoch,
            and mixes only among the chunks that `memory` holds.
        num_workers: Processes; or threads, where processes cannot serve.
        memory: The cap on the decoded chunks and waiting samples of all the workers. None is
            2 GiB, and more where that spares decoding.
        decoded_dir: Keeps decoded rows on a local disk, up to `cache_size`.
        seed: With the epoch, fixes the order and the workers' random numbers. None draws one from
            torch, and takes rank 0's.
        draw_ahead: Whether a sampler may be run far ahead of the training. None allows it for
            those that choose an epoch as it starts.
        threads: Read on so many threads, in place of `num_workers`.
        rank, world_size: By default, those of torch.distributed.
        even: False gives each sample to one rank exactly once, for evaluation.
        transform: Maps a batch to a batch, on the thread that takes it.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: Shuffle = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        memory: int | str | None = None,
        decoded_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str = "50GiB",
        seed: int | None = None,
        threads: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        transform: Transform | None = None,
        **without_effect: Any,
    ) -> None:
        _check_dataset(dataset)
        self._is_batched = batch_size is not None or batch_sampler is not None
        size = 1 if batch_size is None else batch_size
        settings = OrderSettings(size, shuffle, drop_last, seed, rank, world_size, even)
        self.num_workers = whole_number(num_workers, "num_workers")
        self.threads = None if threads is None else whole_number(threads, "threads")
        self.prefetch_factor = whole_number(prefetch_factor or 2, "prefetch_factor", least=1)
        self.memory = None if memory is None else parse_size(memory, "memory")
        self.pin_memory = bool(pin_memory)
        self.collate_fn = collate_fn or (default_collate if self._is_batched else default_convert)
        self.timeout, self.persistent_workers = timeout, bool(persistent_workers)
        self.worker_init_fn, self._context = worker_init_fn, multiprocessing_context
        if timeout < 0:
            raise ValueError(f"timeout is in seconds, or 0 for none; got {timeout!r}")
        ordering = {"sampler": sampler, "batch_sampler": batch_sampler, "generator": generator}
        super().__init__(dataset, settings, transform, {**without_effect, **ordering})
        if settings.shuffle and len(dataset):
            places = _places_beneath(dataset)
            positions = None if places is None else np.argsort(places, kind="stable")
            self._describe_data({}, population_of(len(dataset)), None, positions)
        self._decoded_dir = outside_any_store(decoded_dir, cache_size)
        self._idle_workers: PerProcess[list[WorkerProcesses]] = PerProcess()
        self._strategy: PerProcess[Strategy] = PerProcess()
        self._needs_probe = settings.by_chunks and len(dataset) > 0
        self._slot_bytes = self._passes = 0
        weakref.finalize(self, CACHE.trim).atexit = False

    def close(self) -> None:
        """End every pass under way, stop the workers, and free the cache. A new pass may follow."""
        super().close()
        self._idle_workers.clear()
        self._strategy.clear()
        CACHE.trim()

    def __repr__(self) -> str:
        order = "in order" if self.batch_sampler is None else "in a sampler's order"
        if self._recipe.kind == "chunks":
            order = f"shuffled over {self._recipe.lanes * self._recipe.workers} open runs"
        elif self._settings.shuffle:
            order = "shuffled by chunks" if self._needs_probe else "shuffled exactly"
        readers = f"{self._processes} processes" if self._processes else f"{self._threads} threads"
        name, decoding = (
            type(self.dataset).__name__,
            self._strategy.get(self._new_strategy).describe(),
        )
        return f"DataLoader({name}, batches of {self.batch_size}, {order}, {readers}{decoding})"

    @cached_property
    def _processes(self) -> int:
        if self.threads is not None or not self.num_workers:
            return 0
        needed = self.dataset, self.collate_fn, self.worker_init_fn
        return self.num_workers * processes_can_serve(self._context, needed)

    @property
    def _threads(self) -> int:
        return self.num_workers if self.threads is None else self.threads

    def _schedule(self, start: Progress) -> Any:
        if self.batch_sampler is None and len(self.dataset) != len(self._population):
            raise ValueError(
                f"The dataset had {len(self._population)} samples when this loader was made, and "
                f"now has {len(self.dataset)}. Make a new loader, and call its set_epoch."
            )
        return super()._schedule(start)

    def _settled_recipe(self) -> Recipe:
        if self._needs_probe:  # no sooner: a spawned worker may run the line that made this
            self._choose_chunks_recipe()
            self._needs_probe = False
        return self._recipe

    def _choose_chunks_recipe(self) -> None:
        size, memory = len(self.dataset), self.memory or DEFAULT_MEMORY
        # Each rank looks alone, yet all must come to one order. A second look tests that.
        looks = [self._numbered(places_to_probe(size)).tolist()] * (1 + (self.world_size > 1))
        if self._processes:  # the dataset may need worker_init_fn, and must open no file here
            seen = list(self._start_workers(probe, 1, persistent_workers=False).run(looks))
        else:
            private = copy_to_probe(self.dataset)
            seen = [] if private is None else [probe(private, indices) for indices in looks]
        if not seen or seen[0][0] != seen[-1][0]:
            warn(
                'shuffle="chunks" must see the same reads on every rank, in a copy of the dataset. '
                "This one cannot be copied, or draws from a generator that cannot be seeded, so it "
                "is shuffled exactly instead, which is slower."
            )
            return
        uses, self._slot_bytes = seen[0]
        is_by_sample = self._slot_bytes and not makes_own_batches(self.dataset)
        self._recipe, wanted = tune(
            uses,
            size,
            memory,
            workers=max(1, self._processes),
            keeps_cache=self.persistent_workers,
            turn=1 if is_by_sample else self.batch_size,
            world_size=self.world_size,
        )
        if wanted:
            warn(
                f"With memory={format_size(memory)}, batches draw on only "
                f"{self._recipe.lanes * self._recipe.workers} chunk(s) at a time, too few to mix "
                f'well if neighbouring samples are alike. memory="{size_argument(wanted)}" would '
                "be enough, and shuffle=True is exact in any memory."
            )

    def _numbered(self, samples: Integers) -> Integers:
        return samples if self._positions is None else self._positions[samples]

    def _new_strategy(self) -> Strategy:
        workers, size = self._processes or self._threads or 1, len(self.dataset)
        settings = self.prefetch_factor, self.batch_size, size
        return Strategy(self.memory, workers, bool(self._processes), *settings)

    def _start_workers(self, read: Any, count: int, **options: Any) -> WorkerProcesses:
        return WorkerProcesses(
            read,
            self.dataset,
            count,
            timeout=self.timeout,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self._context,
            # torch draws its workers' first seeds from this, and else would disturb the user's.
            generator=torch.Generator().manual_seed(derive_key(self._settings.seed, self.rank)),
            **options,
        )

    def _batches(self, schedule: AnySchedule, allocate: Allocate | None) -> Iterator[Any]:
        self._passes += 1
        if self._passes == 1 and (library := raw_library_of(self.dataset)):
            warn(
                f"The dataset reads {library} arrays itself, which decodes a whole chunk for each "
                f"sample. Change {_OPENERS[library]} to fastpipe.open_arrays(path), and a chunk "
                "will serve many."
            )
        pins = streams_for(resolve_device()) if self.pin_memory else None
        batches = self._deliver(schedule, pins)
        with pins.as_current() if pins else nullcontext():  # torch's pinning thread takes it over
            next(batches)  # forking later, from a prefetcher's thread, would race with the step
        return batches

    def _deliver(self, schedule: AnySchedule, pins: Streams | None) -> Generator[Any, None, None]:
        start, strategy = schedule.start, self._strategy.get(self._new_strategy)
        recipe = schedule.recipe if isinstance(schedule, Schedule) else start.recipe or self._recipe
        key = derive_key(self._settings.seed, start.epoch, self.rank) + start.batches
        spans = (span._replace(samples=self._numbered(span.samples)) for span in schedule.spans())
        holds_arrays = bool(self._processes) and holds_our_arrays(self.dataset)
        template = Task(
            self._passes, key, seeds_samples=recipe.seeds_samples, holds_arrays=holds_arrays
        )
        is_foreseen, places = self._settings.draws_ahead, _places_beneath(self.dataset)
        tasks = PassTasks(spans, places, strategy.workers, template, is_foreseen)
        is_by_sample = recipe.seeds_samples and not makes_own_batches(self.dataset)
        is_shuffled = recipe.kind == "exact" or (self.batch_sampler is not None and is_foreseen)
        may_sweep, turns = is_by_sample and is_shuffled, None
        is_in_turns = (recipe.workers, recipe.turn) == (max(2, self._processes), 1)
        if is_by_sample and is_in_turns and self._slot_bytes:
            room = strategy.memory, room_to_share(2**62)
            settings = recipe.workers, self.prefetch_factor, self.batch_size
            turns = plan_turns(self._slot_bytes, *room, *settings)
        with ExitStack() as stack:
            stack.callback(tasks.close)
            maker = None if self._processes else BatchMaker(self.collate_fn, self._is_batched, pins)
            observe = stack.enter_context(
                strategy.steering(tasks, maker, self._decoded_dir, may_sweep, turns)
            )
            if maker is None:
                outcomes = self._in_processes(tasks, strategy.memory, bool(pins), stack)
            elif self._threads:
                ahead, timeout = self.prefetch_factor, self.timeout or None
                outcomes = in_threads(
                    maker, self.dataset, tasks, self._threads, ahead=ahead, timeout=timeout
                )
            else:
                outcomes = (maker(self.dataset, task) for task in tasks)
            yield None
            for outcome in stack.enter_context(closing(outcomes)):
                observe(outcome)
                yield from outcome.batches
        if tasks.lookahead.failure is not None:  # workers ask ahead, so it was kept until now
            raise tasks.lookahead.failure

    def _in_processes(
        self, tasks: PassTasks, memory: int, pins: bool, stack: ExitStack
    ) -> Generator[Any, None, None]:
        idle = self._idle_workers.get(list)
        if not idle or not idle[-1].is_usable:
            share = memory // self._processes
            idle[:] = [
                self._start_workers(
                    WorkerBatchMaker(self.collate_fn, self._is_batched, share, self._decoded_dir),
                    self._processes,
                    pin_memory=pins,
                    prefetch_factor=self.prefetch_factor,
                    persistent_workers=self.persistent_workers,
                )
            ]
        workers = idle.pop()  # so that a pass which overlaps this one gets its own
        if self.persistent_workers:
            stack.callback(idle.append, workers)
        return workers.run(tasks)


def _places_beneath(dataset: Any) -> Integers | None:
    """Where a Subset's samples lie in the dataset beneath: `random_split` scatters them."""
    places = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices)
        if indices.dtype.kind not in "iu" or indices.ndim != 1:  # keys of another kind
            break
        places, dataset = indices if places is None else indices[places], dataset.dataset
    return places


def _check_dataset(dataset: Any) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset | str | bytes):
        raise TypeError(
            f"DataLoader takes a dataset with __len__ and __getitem__; got {type(dataset).__name__}"
            ". Give a path to ChunkLoader, and an iterable dataset to torch's DataLoader."
        )
