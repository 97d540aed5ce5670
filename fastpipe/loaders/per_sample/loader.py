"""DataLoader: a user's own Dataset, read in an order that suits the chunks behind it."""

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate, default_convert

from fastpipe.batches.nested import Transform
from fastpipe.datasets.bulk.workers import WorkerProcesses, in_threads
from fastpipe.device import Allocate, pinned_allocator
from fastpipe.engine.budget import DEFAULT_MEMORY
from fastpipe.errors import warn
from fastpipe.formats.cache import CACHE
from fastpipe.loaders.dropin import OrderSettings
from fastpipe.loaders.per_sample import batches as making
from fastpipe.loaders.per_sample.probe import Sighting, places_to_probe, probe
from fastpipe.loaders.per_sample.tuning import population_of, tune
from fastpipe.loaders.planned import PlannedLoader
from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.schedule import Progress, Span
from fastpipe.support.arguments import whole_number
from fastpipe.support.per_process import PerProcess
from fastpipe.support.sizes import format_size, parse_size, size_argument

_MANY_TIMES = 3
_OPENERS = {"zarr": 'zarr.open(path, mode="r")', "h5py": 'h5py.File(path, "r")'}


class DataLoader(PlannedLoader):
    """Stands in for torch's DataLoader, with its arguments, for any map-style dataset.

    Where the dataset reads through `open_arrays` or a ChunkDataset, the shuffle decodes each chunk
    about once an epoch, provided that neighbouring samples read neighbouring rows.

    Args:
        num_workers: Processes; or threads, where processes cannot serve.
        memory: The cap on decoded chunks held, shared among the workers.
        seed: With the epoch, fixes the order and the workers' random numbers. None draws one from
            torch, and takes rank 0's.
        threads: Read on so many threads, in place of `num_workers`.
        rank, world_size: By default, those of torch.distributed.
        even: False gives each sample to one rank exactly once, for evaluation.
        transform: Maps a batch to a batch, on the thread that takes it.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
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
        memory: int | str = DEFAULT_MEMORY,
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
        settings = OrderSettings(size, bool(shuffle), drop_last, seed, rank, world_size, even)
        self.num_workers = whole_number(num_workers, "num_workers")
        self.threads = None if threads is None else whole_number(threads, "threads")
        self.prefetch_factor = whole_number(prefetch_factor or 2, "prefetch_factor", least=1)
        self.memory, self.pin_memory = parse_size(memory, "memory"), bool(pin_memory)
        self.collate_fn = collate_fn or (default_collate if self._is_batched else default_convert)
        self.timeout, self.persistent_workers = timeout, bool(persistent_workers)
        self.worker_init_fn, self._context = worker_init_fn, multiprocessing_context
        if timeout < 0:
            raise ValueError(f"timeout is in seconds, or 0 for none; got {timeout!r}")
        ordering = {"sampler": sampler, "batch_sampler": batch_sampler, "generator": generator}
        super().__init__(dataset, settings, transform, {**without_effect, **ordering})
        if settings.shuffle and len(dataset):
            self._describe_data({}, population_of(len(dataset)), None, _in_order_of_place(dataset))
        self._idle_workers: PerProcess[list[WorkerProcesses]] = PerProcess()
        self._has_probed = self._has_warned_of_jumps = False
        self._start, self._passes = Progress(0), 0
        weakref.finalize(self, CACHE.trim).atexit = False

    def close(self) -> None:
        """End every pass under way, stop the workers, and free the cache. A new pass may follow."""
        super().close()
        self._idle_workers.clear()
        CACHE.trim()

    def __repr__(self) -> str:
        order = {
            "sequential": "in order" if self.batch_sampler is None else "in a sampler's order",
            "exact": "shuffled exactly" if self._has_probed else "shuffled",
            "lanes": f"shuffled over {self._recipe.lanes * self._recipe.workers} open runs",
        }[self._recipe.kind]
        readers = f"{self._processes} processes" if self._processes else f"{self._threads} threads"
        name = type(self.dataset).__name__
        return f"DataLoader({name}, batches of {self.batch_size}, {order}, {readers})"

    @cached_property
    def _processes(self) -> int:
        if self.threads is not None or not self.num_workers:
            return 0
        needed = self.dataset, self.collate_fn, self.worker_init_fn
        return self.num_workers * making.processes_can_serve(self._context, needed)

    @property
    def _threads(self) -> int:
        return self.num_workers if self.threads is None else self.threads

    def _schedule(self, start: Progress) -> Any:
        if self.batch_sampler is None and len(self.dataset) != len(self._population):
            raise ValueError(
                f"The dataset had {len(self._population)} samples when this loader was made, and "
                f"now has {len(self.dataset)}. Make a new loader, and call its set_epoch."
            )
        if not self._has_probed:  # no sooner: a spawned worker may run the line that made this
            self._probe()
            self._has_probed = True
        self._start = start
        return super()._schedule(start)

    def _probe(self) -> None:
        if not self._settings.shuffle:  # a dataset that keeps a cursor would lose those samples
            return
        places = places_to_probe(len(self.dataset))
        # Each rank looks alone, yet all must come to one order. A second look tests that.
        looks = [self._numbered(places)] * (1 + (self._settings.shuffle and self.world_size > 1))
        sighting: Sighting
        if self._processes:  # the dataset may need worker_init_fn, and must open no file here
            sighting, *again = self._start_workers(probe, 1, persistent_workers=False).run(looks)
        else:
            sighting, *again = (probe(self.dataset, indices) for indices in looks)
        if any(other.samples != sighting.samples for other in again):
            sighting = sighting._replace(samples=[])
            warn(
                "What this dataset reads differs between two seeded tries, and ranks cannot agree "
                "on an order that suits its chunks. So the shuffle is exact, and slower. Draw from "
                "numpy's, torch's or Python's global generator, or from one that the dataset holds."
            )
        if library := sighting.raw_library:
            warn(
                f"The dataset reads {library} arrays itself, which decodes a whole chunk for each "
                f"sample. Change {_OPENERS[library]} to fastpipe.open_arrays(path), and each chunk "
                "is decoded about once an epoch."
            )
        if self._settings.shuffle:
            recipe, wanted = tune(
                sighting.samples,
                len(self.dataset),
                self.memory,
                workers=max(1, self._processes),
                keeps_cache=self.persistent_workers,
                batch_size=self.batch_size,
                world_size=self.world_size,
            )
            self._describe_data({}, None, recipe, self._positions)
            if wanted:
                warn(
                    f"With memory={format_size(self.memory)}, batches draw on only "
                    f"{self._recipe.lanes * self._recipe.workers} chunk(s) at a time, too few to "
                    f'mix well if neighbouring samples are alike. memory="{size_argument(wanted)}" '
                    "would be enough."
                )

    def _numbered(self, places: Integers) -> list[int]:
        numbers = places if self._positions is None else self._positions[places]
        return cast(list[int], numbers.tolist())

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

    def _batches(self, spans: Iterator[Span], allocate: Allocate | None) -> Iterator[Any]:
        self._passes += 1
        key = derive_key(self._settings.seed, self._start.epoch, self.rank)
        numbered = ((self._numbered(span.samples), span.cuts) for span in spans)
        tasks = _BatchTasks(numbered, key, self._start.batches, self._passes)
        batches = self._deliver(tasks, self.pin_memory and pinned_allocator() is not None)
        next(batches)  # forking later, from a prefetcher's thread, would race with the step
        return batches

    def _deliver(self, tasks: "_BatchTasks", pins: bool) -> Generator[Any, None, None]:
        with ExitStack() as stack:
            if self._processes:
                results = self._in_processes(tasks, pins, stack)
            else:
                results = self._in_this_process(tasks, pins, stack)
            yield None
            for batch, decoded, repeated in stack.enter_context(closing(results)):
                if decoded > _MANY_TIMES * (decoded - repeated) and not self._has_warned_of_jumps:
                    self._warn_of_jumps(decoded, repeated)
                yield batch
        if tasks.failure is not None:
            raise tasks.failure

    def _in_processes(
        self, tasks: Iterable[Any], pins: bool, stack: ExitStack
    ) -> Generator[Any, None, None]:
        idle = self._idle_workers.get(list)
        if not idle or not idle[-1].is_usable:
            share = self.memory // self._processes
            idle[:] = [
                self._start_workers(
                    making.WorkerBatchMaker(self.collate_fn, self._is_batched, share),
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

    def _in_this_process(
        self, tasks: Iterable[Any], pins: bool, stack: ExitStack
    ) -> Generator[Any, None, None]:
        stack.enter_context(CACHE.limited_to(self.memory))
        CACHE.count_afresh()
        make = making.BatchMaker(self.collate_fn, self._is_batched, pins)
        if not self._threads:
            return (make(self.dataset, task) for task in tasks)
        ahead, timeout = self.prefetch_factor, self.timeout or None
        return in_threads(make, self.dataset, tasks, self._threads, ahead=ahead, timeout=timeout)

    def _warn_of_jumps(self, decoded: int, repeated: int) -> None:
        self._has_warned_of_jumps = True
        culprit, fix = "dataset", "Number the samples so that neighbours read neighbouring rows"
        if self.batch_sampler is not None:
            culprit, fix = "sampler", "Pass shuffle=True in its place"
        warn(
            f"This {culprit} jumps between more chunks than memory={format_size(self.memory)} "
            f"holds: each has been decoded {decoded / (decoded - repeated):.0f} times so far in "
            f"this epoch. {fix}, or raise memory=."
        )


class _BatchTasks:
    """Workers ask for tasks ahead of time, so a sampler's error is kept until its batch is due."""

    def __init__(
        self, spans: Iterator[tuple[list[int], list[int]]], key: int, first: int, pass_number: int
    ) -> None:
        self._spans, self._key, self._first, self._pass_number = spans, key, first, pass_number
        self.failure: Exception | None = None

    def __iter__(self) -> Iterator[making.BatchTask]:
        number = self._first
        try:
            for samples, cuts in self._spans:
                for begin, end in pairwise(cuts):
                    seed = self._key + number
                    yield making.BatchTask(samples[begin:end], seed, self._pass_number)
                    number += 1
        except Exception as error:
            self.failure = error


def _in_order_of_place(dataset: Any) -> Integers | None:
    """A Subset's samples as they lie in the dataset beneath: `random_split` scatters them."""
    places = None
    while isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices)
        places, dataset = indices if places is None else indices[places], dataset.dataset
    return None if places is None else np.argsort(places, kind="stable")


def _check_dataset(dataset: Any) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset | str | bytes):
        raise TypeError(
            f"DataLoader takes a dataset with __len__ and __getitem__; got {type(dataset).__name__}"
            ". Give a path to ChunkLoader, and an iterable dataset to torch's DataLoader."
        )
