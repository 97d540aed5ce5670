"""PreloadedDataset: a dataset read once, into device memory."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from fastpipe.datasets.bulk import SampleReader
from fastpipe.datasets.chunked import ZarrDataset
from fastpipe.device import DeviceLike, Transform, leaves, replace_leaves, resolve_device
from fastpipe.loaders.preloaded.filling import fill, moved, rows_per_batch, size_of
from fastpipe.loaders.preloaded.from_zarr import table_from_zarr
from fastpipe.loaders.preloaded.misuse import refuse_workers_and_pinning
from fastpipe.loaders.preloaded.table import Output, Table
from fastpipe.plan.samples import check_sample_numbers
from fastpipe.support.sizes import format_size

_IF_RANDOM = (
    "Preloading freezes one draw for all epochs. Take the random step out of the dataset and give "
    "it to PreloadedLoader(transform=...), which runs on every batch, or to MultiCameraPipeline."
)
_COPIED_ATTRIBUTES = ("classes", "class_to_idx")


class PreloadedDataset(Dataset[Any]):
    """Holds a whole dataset on the device, each value in one tensor of its own dtype.

    Args:
        dataset: any map-style dataset, or a tensor, tuple or dict of tensors or arrays. Tensors
            that are all on the device already are shared, not copied.
        device: None is the current accelerator, else the CPU.
        transform: maps a batch to a batch, on the device, once. On a ZarrDataset it sees rows, and
            the windows come afterwards.
        num_workers: processes that read the samples, or threads where processes cannot serve.
    """

    def __init__(
        self,
        dataset: Any,
        device: DeviceLike = None,
        *,
        transform: Transform | None = None,
        num_workers: int = 0,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must map a batch to a batch; got {transform!r}")
        reader = SampleReader(dataset, num_workers)
        table = _preloaded_already(dataset) if transform is None else None
        if table is None:
            table = _load(dataset, reader, resolve_device(device), transform)
        elif device is not None and (target := resolve_device(device)) != table.device:
            table = replace(table, device=target, columns=moved(table.columns, target))
        self._table: Table = table
        for name in _COPIED_ATTRIBUTES:
            if hasattr(dataset, name):
                setattr(self, name, getattr(dataset, name))

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self._table.device

    @property
    def nbytes(self) -> int:
        """The size of the tensors. Text, which stays on the host, is not counted."""
        return sum(column.nbytes for column in self._table.columns if torch.is_tensor(column))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Any:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not PreloadedDataset.__getitem__:  # DataLoader would skip it
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        refuse_workers_and_pinning(self.device)
        numbers = check_sample_numbers(indices, len(self))
        (values,) = self._table.gather(numbers, [0, len(numbers)])
        return [replace_leaves(self._table.template, row) for row in zip(*values, strict=True)]

    def __repr__(self) -> str:
        return f"PreloadedDataset({len(self)} samples, {format_size(self.nbytes)} on {self.device})"


def _preloaded_already(dataset: Any) -> Table | None:
    """`random_split` of a preloaded dataset shares its memory."""
    if isinstance(dataset, PreloadedDataset):
        return dataset._table if type(dataset).__getitem__ is PreloadedDataset.__getitem__ else None
    if type(dataset) is Subset and (whole := _preloaded_already(dataset.dataset)) is not None:
        chosen = check_sample_numbers(np.asarray(dataset.indices), len(whole))
        return replace(whole, chosen=chosen if whole.chosen is None else whole.chosen[chosen])
    return None


def _load(
    dataset: Any, reader: SampleReader, device: torch.device, transform: Transform | None
) -> Table:
    if isinstance(dataset, ZarrDataset) and type(dataset).__getitem__ is ZarrDataset.__getitem__:
        return table_from_zarr(dataset, device, transform)
    template = reader.tensors_on(device) if transform is None else None
    if template is not None:
        columns = [tensor.detach() for tensor in leaves(template)]
        template = replace_leaves(template, [None] * len(columns))
    else:
        (first,) = reader.batches(1, stop=1)
        reader.warn_if_random(_IF_RANDOM)
        with closing(reader.batches(rows_per_batch(size_of(leaves(first))))) as batches:
            template, by_path = fill(batches, len(reader), device, transform)
        columns = list(by_path.values())
    return Table(device, columns, template, [Output(at) for at in range(len(columns))])
