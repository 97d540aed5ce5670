"""Turns a dataset into batches, in order."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from fastpipe.batches.nested import path_name
from fastpipe.batches.stacking import Stack, Stacker, assemble
from fastpipe.datasets.bulk import workers
from fastpipe.datasets.bulk.arrays import Arrays
from fastpipe.datasets.bulk.samples import read_samples
from fastpipe.support.cached import cached_property

# A flip with probability one half shows in two reads of 16 samples all but once in 65,536 times.
PROBES = 16
IF_RANDOM = (
    "One draw would serve every epoch. Move the random step to the loader's "
    "transform=fastpipe.per_sample(...), or use MultiCameraPipeline. To keep one draw, pass "
    "allow_random=True to PreloadedDataset or to_zarr."
)


class SampleReader:
    """Reads a map-style dataset, or a tensor, tuple or dict of tensors or arrays.

    A batch has the structure of a sample. Numbers, arrays and PIL images (height, width[, channel])
    become tensors that the caller owns; strings and bytes become lists. With `joins_lists`,
    a list of numbers becomes one tensor.
    """

    def __init__(self, source: Any, num_workers: int = 0, *, joins_lists: bool = False) -> None:
        self._workers = num_workers
        self._arrays = Arrays.find(source)
        self._source, self._joins_lists = source, joins_lists
        self._forking = workers.can_fork()
        if self._arrays is None:
            _check_is_map_style(source)
        self._length = len(source if self._arrays is None else self._arrays)
        if not self._length:
            raise ValueError("the dataset is empty: it has no sample to take shapes and types from")

    def __len__(self) -> int:
        return self._length

    def batches(
        self, batch_size: int, start: int = 0, stop: int | None = None
    ) -> Generator[Any, None, None]:
        """Samples `start` to `stop`, in order. Close the generator to stop the workers early."""
        stop = self._length if stop is None else min(stop, self._length)
        starts = range(start, stop, batch_size)
        if self._arrays is not None:
            yield from (self._arrays.batch(at, min(at + batch_size, stop)) for at in starts)
        elif starts:
            stacker = self._stacker

            def read(dataset: Any, at: int) -> list[Stack]:
                return _read(stacker, dataset, range(at, min(at + batch_size, stop)))

            with closing(self._run(read, starts)) as results:
                yield from (assemble(stacker.template, stacker.paths, stacks) for stacks in results)

    def tensors_on(self, device: torch.device) -> Any:
        """The source's own tensors, if it is nothing but contiguous tensors on that device."""
        return None if self._arrays is None else self._arrays.tensors_on(device)

    def refuse_if_random(self) -> None:
        """Raise if two reads of the same sample differ."""
        if self._arrays is not None:
            return
        indices = [probe * self._length // PROBES for probe in range(PROBES)]
        (found,) = self._run(partial(_first_change, self._stacker), [indices])
        if found is not None:
            raise ValueError(f"{found} differs between two reads, as if augmented. {IF_RANDOM}")

    @cached_property
    def _stacker(self) -> Stacker:
        stacker = None
        if self._workers and self._forking:
            (stacker,) = self._run(_stacker_if_readable, [self._joins_lists])
            # If it failed, it may use a GPU, which a forked process cannot. So try threads, where
            # any other error is raised again.
            self._forking = stacker is not None
        if stacker is None:
            (stacker,) = self._run(_stacker_for, [self._joins_lists])
        return cast(Stacker, stacker)

    def _run(self, read: workers.Read, tasks: Sequence[Any]) -> Generator[Any, None, None]:
        # With workers, even a single read goes to one. If the dataset opened a file in this process
        # on first use, all workers would inherit that file and share its offset.
        if not self._workers:
            return (read(self._source, task) for task in tasks)
        run = workers.in_processes if self._forking else workers.in_threads
        return run(read, self._source, tasks, min(self._workers, len(tasks)))


def _check_is_map_style(source: Any) -> None:
    if isinstance(source, DataLoader):
        raise TypeError("expected a dataset, and got a DataLoader: pass its .dataset")
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if not indexed or isinstance(source, IterableDataset | str | bytes):
        raise TypeError(
            "expected a dataset with __len__ and __getitem__, or a tensor, tuple or dict of "
            f"arrays; got {type(source).__name__}. Open stored data with ChunkDataset. to_zarr "
            "also takes an iterable of samples, such as a generator function's result."
        )


def _stacker_for(dataset: Any, joins_lists: bool) -> Stacker:
    return Stacker(next(read_samples(dataset, [0])), joins_lists)


def _stacker_if_readable(dataset: Any, joins_lists: bool) -> Stacker | None:
    try:
        return _stacker_for(dataset, joins_lists)
    except Exception:
        return None


def _read(stacker: Stacker, dataset: Any, indices: Sequence[int]) -> list[Stack]:
    return stacker.stack(indices, read_samples(dataset, indices))


def _first_change(stacker: Stacker, dataset: Any, indices: Sequence[int]) -> str | None:
    for index in indices:
        first, second = _read(stacker, dataset, [index]), _read(stacker, dataset, [index])
        for path, one, other in zip(stacker.paths, first, second, strict=True):
            if _contents(one) != _contents(other):
                return path_name(path, f"dataset[{index}]")
    return None


def _contents(column: Stack) -> Any:
    """Bytes, so that NaN equals NaN."""
    if isinstance(column, list):
        return column
    return column.flatten().view(torch.uint8).numpy().tobytes()
