"""The input of `to_zarr`: batches of rows, after the user's transform."""

import sys
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch

from fastpipe.batches.nested import Transform, leaves
from fastpipe.batches.stacking import with_lists_joined
from fastpipe.batches.tensors import move_blocking
from fastpipe.datasets.bulk import SampleReader, StreamReader, is_stream
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.loaders.rows import has_plain_samples, read_in_order, rows_to_copy
from fastpipe.loaders.stage import Stage, StageIterator
from fastpipe.loaders.transforms import checked_transform
from fastpipe.plan import Integers

_READ_AHEAD = 256 * 2**20


class RowReader:
    """Batches of consecutive rows. A ChunkDataset is read without its windows.

    A stream has no `total`, and each of its rows can be read only once, in order.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Transform | None,
        batch_size: int,
        num_workers: int,
        device: torch.device,
        allow_random: bool,
    ) -> None:
        self._transform = checked_transform(transform, once=not allow_random)
        self.batch_size, self._device = batch_size, device
        self.chunked: ChunkDataset | None = None
        self._reader: ChunkDataset | SampleReader | StreamReader
        if has_plain_samples(dataset):
            self.chunked, self._reader = rows_to_copy(dataset)
            if not len(dataset):
                raise ValueError("the dataset is empty: there is nothing to write")
        elif isinstance(dataset, Stage | StageIterator):
            raise TypeError("expected a dataset, and got a loader of batches: pass its .dataset")
        else:
            reader = StreamReader if is_stream(dataset) else SampleReader
            self._reader = reader(dataset, num_workers, joins_lists=transform is None)
        self.total = None if isinstance(self._reader, StreamReader) else len(self._reader)

    def refuse_if_random(self) -> None:
        if isinstance(self._reader, SampleReader):
            self._reader.refuse_if_random()

    def batches(
        self, start: int, stop: int = sys.maxsize
    ) -> Generator[tuple[range, Any], None, None]:
        """Rows `start` to `stop`, each batch with its rows. Close it to stop reading."""
        stop = min(stop, self.total or stop)
        if start >= stop:
            return
        with closing(self._read(start, stop)) as batches:
            for batch in batches:
                rows = range(start, start + len(leaves(batch)[0]))
                if self._transform is not None:
                    with torch.no_grad():
                        batch = self._transform(move_blocking(batch, self._device))
                    if self.chunked is None:
                        batch = with_lists_joined(batch, batched=True)
                yield rows, batch
                start = rows.stop

    def batch(self, start: int, stop: int = sys.maxsize) -> tuple[range, Any]:
        """The first of `batches(start, stop)`."""
        (only,) = self.batches(start, min(stop, start + self.batch_size))
        return only

    def _read(self, start: int, stop: int) -> Generator[Any, None, None]:
        if not isinstance(self._reader, ChunkDataset):
            return self._reader.batches(self.batch_size, start, stop)
        return read_in_order(self._reader, range(start, stop), self.batch_size, _READ_AHEAD)

    def episode_ends(self) -> Integers | None:
        """In the store's row numbers. A gap in a selection ends an episode too."""
        if not isinstance(self._reader, ChunkDataset):
            return None
        index = self._reader.index
        if index.chosen is None:
            return self._reader.episode_ends
        gaps = np.flatnonzero(np.diff(index.chosen) != 1) + 1
        return np.union1d(gaps, index.offsets[index.offsets > 0])
