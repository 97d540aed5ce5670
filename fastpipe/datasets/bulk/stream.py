"""Turns an iterable of samples, of unknown length, into batches."""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from fastpipe.batches.stacking import Stacker, assemble
from fastpipe.support.cached import cached_property


def is_stream(source: Any) -> bool:
    """Whether its samples can only be had by iterating."""
    if isinstance(source, DataLoader):
        return source.batch_sampler is None  # else it gives batches
    is_sized = hasattr(source, "__len__") or hasattr(source, "shape")
    is_indexed = is_sized and hasattr(source, "__getitem__")
    return isinstance(source, IterableDataset) or (isinstance(source, Iterable) and not is_indexed)


class StreamReader:
    """Gives the batches that `SampleReader` would give for a list of the samples."""

    def __init__(self, source: Iterable[Any], num_workers: int, *, joins_lists: bool) -> None:
        if num_workers:
            raise ValueError(
                "A stream takes no num_workers, since each worker would give all of its samples. "
                "If an IterableDataset shares them out itself and has no episodes, pass "
                "torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=...) instead."
            )
        self._source, self._joins_lists = source, joins_lists

    def batches(self, batch_size: int, start: int, stop: int) -> Generator[Any, None, None]:
        """Samples `start` to `stop`, or to the end. `start` is where the last call stopped."""
        stacker, samples = self._opened
        for at in range(start, stop, batch_size):
            stacks = stacker.stack(range(at, min(at + batch_size, stop)), samples)
            if not len(stacks[0]):
                return
            yield assemble(stacker.template, stacker.paths, stacks)

    @cached_property
    def _opened(self) -> tuple[Stacker, Iterator[Any]]:
        """Not in `__init__`, so that a call which is refused uses up no sample."""
        samples = iter(self._source)
        if not (first := list(islice(samples, 1))):
            raise ValueError(
                "the stream is empty: it has no sample to take shapes and types from. A generator "
                "that has been read before gives nothing more, so make a new one."
            )
        return Stacker(first[0], self._joins_lists), chain(first, samples)
