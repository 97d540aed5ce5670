"""PreloadedLoader: batches gathered on the device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Subset

from fastpipe.batches.nested import Transform
from fastpipe.datasets.bulk import SampleReader
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.device import Allocate, DeviceLike, resolve_device
from fastpipe.loaders.chunked import DATASET_ARGUMENTS
from fastpipe.loaders.dropin import OrderSettings, Shuffle
from fastpipe.loaders.planned import AnySchedule, PlannedLoader
from fastpipe.loaders.preloaded.dataset import PreloadedDataset, preloaded_already
from fastpipe.loaders.rows import is_source


class PreloadedLoader(PlannedLoader):
    """Stands in for a DataLoader over data that fits on the device.

    Args:
        dataset: a `PreloadedDataset`, or anything that one takes, which is then preloaded now.
            With a path, ChunkDataset's arguments are accepted too.
        batch_size, shuffle, drop_last: as in DataLoader. Its other arguments are accepted too, and
            `num_workers` serves the preloading.
        seed: with the epoch, decides the order. None draws one from torch, and takes rank 0's.
        device: None is where the data is preloaded already, else the current accelerator, else
            the CPU.
        transform: maps a batch to a batch, on the device, on every pass.
        rank, world_size: default to those of `torch.distributed`.
        even: False counts each sample once over all ranks, whose lengths may then differ. It is
            for validation.
    """

    dataset: PreloadedDataset

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: Shuffle = False,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        device: DeviceLike = None,
        transform: Transform | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        **dataloader_arguments: Any,
    ) -> None:
        settings = OrderSettings(batch_size, shuffle, drop_last, seed, rank, world_size, even)
        given = [name for name in DATASET_ARGUMENTS if name in dataloader_arguments]
        if is_source(dataset, transform) or (given and isinstance(dataset, list)):
            dataset = ChunkDataset(dataset, **{n: dataloader_arguments.pop(n) for n in given})
        # Only the length is needed yet, so a wrong argument is refused before the long load.
        sized = (
            dataset
            if isinstance(dataset, ChunkDataset | PreloadedDataset)
            else SampleReader(dataset)
        )
        super().__init__(sized, settings, transform, dataloader_arguments)
        is_view = type(dataset) is Subset and preloaded_already(dataset) is not None
        self._subset = dataset if is_view else None
        plain = type(dataset) is PreloadedDataset
        if not plain or (device is not None and resolve_device(device) != dataset.device):
            workers = dataloader_arguments.get("num_workers", 0)
            if isinstance(dataset, list):  # of samples, even if they are paths
                dataset = Subset(cast(Any, dataset), range(len(dataset)))
            dataset = PreloadedDataset(dataset, device, num_workers=workers)
        self.dataset = dataset
        adjustments = {"adjustments": sorted(dataset.default_adjustments)}
        self._describe_data(dataset.table.fingerprint() | adjustments)

    @property
    def device(self) -> torch.device:
        """Where the batches are."""
        return self.dataset.device

    def _batches(self, schedule: AnySchedule, allocate: Allocate | None) -> Iterator[Any]:
        self._follow_subset()
        table = self.dataset.table
        for span in schedule.spans():
            yield from map(table.build_batch, table.gather(span.samples, span.cuts, allocate))

    def _follow_subset(self) -> None:
        """A Subset of preloaded data may get other indices between passes, as under torch."""
        now, table = preloaded_already(self._subset), self.dataset.table
        if now is None or np.array_equal(cast(Any, now.chosen), cast(Any, table.chosen)):
            return
        if len(now) != len(table):
            raise ValueError(
                f"The Subset had {len(table)} samples when this loader was made, and now has "
                f"{len(now)}. Make a new loader, which copies nothing."
            )
        self.dataset.table = replace(table, chosen=now.chosen)

    def __repr__(self) -> str:
        return f"PreloadedLoader({self.dataset!r}, batch_size={self.batch_size})"
