"""Carries out one task, wherever that runs: reads samples, and makes a batch."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, default_collate

from fastpipe.batches.nested import map_leaves
from fastpipe.datasets.bulk.samples import read_at_once, read_each, reads_at_once
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.device.streams import Streams
from fastpipe.errors import add_note
from fastpipe.formats.cache import CACHE
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.loaders.generators import Generators
from fastpipe.loaders.per_sample.probe import Footprint, ReadLog, footprint_of
from fastpipe.loaders.per_sample.sample_buffer import ABSENT, SampleBuffer
from fastpipe.loaders.per_sample.tasks import Task
from fastpipe.plan.hashing import derive_key

_MOST_COPIED_BYTES = 128 * 1024


class Outcome(NamedTuple):
    """A task's batch, if it has one, and what its process has done in this pass."""

    batches: list[Any]
    decodings: float  # of each chunk, on average
    is_ahead: bool  # that counts only since reading ahead began
    is_cache_full: bool
    has_used_disk: bool
    footprint: Footprint | None


def makes_own_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that may do more than read each sample."""
    return reads_at_once(dataset) and not _inherits(dataset, "__getitems__")


def _inherits(dataset: Any, method: str) -> bool:
    """Whether the method is ChunkDataset's own."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return getattr(type(dataset), method, None) is getattr(ChunkDataset, method)


class BatchMaker:
    def __init__(
        self, collate: Callable[[Any], Any], is_batched: bool, pins: Streams | None = None
    ) -> None:
        self._collate, self._is_batched, self._pins = collate, is_batched, pins
        self.buffer: SampleBuffer | None = None
        self._may_keep_samples = True  # beyond their task, after which their slots are used again

    def __call__(self, dataset: Any, task: Task) -> Outcome:
        log, seen, batches = ReadLog() if task.is_watched else None, None, []
        if task.ahead is not None:
            CACHE.count_afresh()
        try:
            self._read_ahead(dataset, task)
            if task.indices:
                samples = self._samples(dataset, task, task.indices, log)
                seen = footprint_of(log, samples) if log else None
                batches.append(self._batch(samples if self._is_batched else samples[0], task))
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error
        decodings = CACHE.decoded_bytes / max(1, CACHE.decoded_bytes - CACHE.repeated_bytes)
        return Outcome(
            batches,
            decodings,
            task.reads is not None,
            CACHE.evictions > 0,
            CACHE.has_used_disk,
            seen,
        )

    def _seed(self, key: int, batch: int, place: int) -> None:
        """Threads share the user's generators, so only a worker process seeds them."""

    def _read_ahead(self, dataset: Any, task: Task) -> None:
        if task.reads is None or self.buffer is None:
            return
        for time, _, index, batch, place, slot in task.reads.tolist():
            self._seed(task.key, batch, place)
            with suppress(Exception):  # it is read again with its batch, and raises there
                self.buffer.put(slot, _tag(task, time), dataset[index])

    def _samples(self, dataset: Any, task: Task, indices: list[int], log: ReadLog | None) -> Any:
        """Samples that read chunks are seeded one by one, so that reading ahead changes no draw."""
        if task.slots and self.buffer is not None:
            samples = list(self._waiting_samples(dataset, task, indices, task.slots, self.buffer))
            self._seed(task.key, task.number, len(indices))  # for collate_fn
            return samples
        self._seed(task.key, task.number, 0)
        if self._is_batched and makes_own_batches(dataset):  # a matter between it and collate_fn
            return read_at_once(dataset, indices)
        reads_before, first = CACHE.reads, read_each(dataset, indices[:1])
        samples = log.watch(lambda: list(first)) if log else list(first)
        if not task.seeds_samples or not (task.holds_arrays or CACHE.reads != reads_before):
            return [*samples, *read_each(dataset, indices[1:])]
        if _inherits(dataset, "__getitem__") and _inherits(dataset, "__getitems__"):
            samples += read_at_once(dataset, indices[1:])  # which draws nothing
        for place in range(len(samples), len(indices)):
            self._seed(task.key, task.number, place)
            samples += read_each(dataset, [indices[place]])
        self._seed(task.key, task.number, len(indices))
        return samples

    def _waiting_samples(
        self, dataset: Any, task: Task, indices: list[int], slots: list[int], buffer: SampleBuffer
    ) -> Iterator[Any]:
        for place, (index, slot) in enumerate(zip(indices, slots, strict=True)):
            tag = _tag(task, task.time + place)
            sample = ABSENT if slot < 0 else buffer.get(slot, tag, self._may_keep_samples)
            if sample is ABSENT:
                self._seed(task.key, task.number, place)
                (sample,) = read_each(dataset, [index])
            yield sample

    def _batch(self, samples: Any, task: Task) -> Any:
        try:
            batch = self._collate(samples)
        except Exception as error:
            add_note(error, f"while collating the samples {task.indices}")
            raise
        if self._pins is None:
            return batch
        with self._pins.as_current():
            return map_leaves(_pinned, batch)


class WorkerBatchMaker(BatchMaker):
    """A worker's generators and cache are its own, so it may seed the one and limit the other."""

    def __init__(
        self, collate: Callable[[Any], Any], is_batched: bool, memory: int, disk: DecodedDir | None
    ) -> None:
        super().__init__(collate, is_batched)
        self._memory, self._disk, self._pass_number = memory, disk, -1
        self._may_keep_samples = collate is not default_collate  # whose batch is pickled at once

    def __call__(self, dataset: Any, task: Task) -> Any:
        if task.pass_number != self._pass_number:
            self._pass_number, self.buffer = task.pass_number, None
            self._generators = Generators((dataset, self._collate))
            CACHE.serve_only(self._memory, self._disk)
        if task.ahead is not None:
            self.buffer, limit = task.ahead
            CACHE.serve_only(limit, self._disk)
        return _Pickled(super().__call__(dataset, task))

    def _seed(self, key: int, batch: int, place: int) -> None:
        self._generators.seed(derive_key(key + batch, place) if place else key + batch)


def _tag(task: Task, time: int) -> int:
    """Tells a sample from those that had its slot before, in this pass or an earlier one."""
    return task.pass_number << 40 | time


class _Pickled:
    """Arrives as the value itself. Pickled at once, since a queue would only print an error."""

    def __init__(self, value: Any) -> None:
        self._data = bytes(_BatchPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _BatchPickler(ForkingPickler):
    """Handing a tensor over in shared memory takes a connection; a small one is better copied."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            with suppress(TypeError, RuntimeError):  # numpy lacks its type, or it is on a GPU
                if 0 < value.nbytes <= _MOST_COPIED_BYTES:
                    return _tensor_of, (value.numpy(),)
        return NotImplemented


def _tensor_of(values: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(values).clone()  # so that it owns its memory, and can be resized


def _pinned(value: Any) -> Any:
    return value.pin_memory() if hasattr(type(value), "pin_memory") else value
