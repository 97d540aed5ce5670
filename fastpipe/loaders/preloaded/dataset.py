"""PreloadedDataset: a dataset read once, into device memory."""

from collections.abc import Sequence, Sized
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, get_worker_info

from fastpipe.batches.nested import Transform, leaves, replace_leaves
from fastpipe.datasets.bulk import SampleReader
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.datasets.fingerprint import adjustments_of
from fastpipe.device import DeviceLike, resolve_device
from fastpipe.loaders.preloaded.filling import fill, moved, rows_per_batch, size_of
from fastpipe.loaders.preloaded.from_rows import preload_rows
from fastpipe.loaders.preloaded.table import DeviceTable
from fastpipe.loaders.rows import has_plain_samples, is_source
from fastpipe.loaders.transforms import checked_transform
from fastpipe.plan.samples import check_sample_numbers
from fastpipe.plan.windows import Window
from fastpipe.support.arguments import whole_number
from fastpipe.support.sizes import format_size


class PreloadedDataset(Dataset[Any]):
    """Holds a whole dataset on the device, each value in one tensor of its own dtype.

    Args:
        dataset: any map-style dataset; a tensor, tuple or dict of tensors or arrays; or the path
            of stored data. Tensors that are all on the device already are shared, not copied.
        device: None is the current accelerator, else the CPU.
        transform: maps a batch to a batch, on the device, once. On a ChunkDataset it sees rows, and
            the windows come afterwards.
        num_workers: processes that read the samples, or threads where processes cannot serve.
        allow_random: keep one draw of a random dataset or transform, which is otherwise refused.
    """

    def __init__(
        self,
        dataset: Any,
        device: DeviceLike = None,
        *,
        transform: Transform | None = None,
        num_workers: int = 0,
        allow_random: bool = False,
    ) -> None:
        transform = checked_transform(transform, once=not allow_random)
        whole_number(num_workers, "num_workers")
        if is_source(dataset, transform):
            dataset = ChunkDataset(dataset)
        table = preloaded_already(dataset) if transform is None else None
        if table is None:
            table = _load(dataset, num_workers, resolve_device(device), transform, allow_random)
        elif device is not None and (target := resolve_device(device)) != table.device:
            table = replace(table, device=target, values=moved(table.values, target))
        self.table: DeviceTable = table
        self.default_adjustments = adjustments_of(dataset)
        vars(self).update(_labels_of(dataset))

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self.table.device

    @property
    def nbytes(self) -> int:
        """The size of the tensors. Text, which stays on the host, is not counted."""
        return sum(column.nbytes for column in self.table.columns if torch.is_tensor(column))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not PreloadedDataset.__getitem__:  # DataLoader would skip it
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        if self.device.type != "cpu" and get_worker_info() is not None:
            raise RuntimeError(
                f"this PreloadedDataset is on {self.device} already, and worker processes cannot "
                "use it (num_workers). Replace DataLoader with fastpipe.PreloadedLoader, which is "
                "also far faster, or give the DataLoader num_workers=0 and pin_memory=False."
            )
        numbers = check_sample_numbers(indices, len(self))
        (values,) = self.table.gather(numbers, [0, len(numbers)])
        return [replace_leaves(self.table.template, row) for row in zip(*values, strict=True)]

    def __repr__(self) -> str:
        return f"PreloadedDataset({len(self)} samples, {format_size(self.nbytes)} on {self.device})"


def _labels_of(dataset: Any) -> dict[str, Any]:
    """torchvision's `classes`, `class_to_idx` and `targets`. A Subset gets its own `targets`."""
    names = ("classes", "class_to_idx", "targets")
    found = {name: getattr(dataset, name) for name in names if hasattr(dataset, name)}
    if not isinstance(dataset, Subset):
        return found
    whole, chosen = _labels_of(dataset.dataset), [int(index) for index in dataset.indices]
    targets = whole.pop("targets", None)
    if isinstance(targets, Sized) and len(targets) == len(cast(Sized, dataset.dataset)):
        if isinstance(targets, np.ndarray | torch.Tensor):
            whole["targets"] = targets[chosen]
        elif isinstance(targets, Sequence):
            whole["targets"] = [targets[index] for index in chosen]
    return whole | found


def preloaded_already(dataset: Any) -> DeviceTable | None:
    """`random_split` of a preloaded dataset shares its memory."""
    if isinstance(dataset, PreloadedDataset):
        return dataset.table if type(dataset).__getitem__ is PreloadedDataset.__getitem__ else None
    if type(dataset) is Subset and (whole := preloaded_already(dataset.dataset)) is not None:
        chosen = check_sample_numbers(np.asarray(dataset.indices), len(whole))
        return replace(whole, chosen=chosen if whole.chosen is None else whole.chosen[chosen])
    return None


def _load(
    dataset: Any,
    num_workers: int,
    device: torch.device,
    transform: Transform | None,
    allow_random: bool,
) -> DeviceTable:
    if has_plain_samples(dataset):
        return preload_rows(dataset, device, transform)
    reader = SampleReader(dataset, num_workers)
    template = reader.tensors_on(device) if transform is None else None
    if template is not None:
        columns = [tensor.detach() for tensor in leaves(template)]
        template = replace_leaves(template, [None] * len(columns))
    else:
        (first,) = reader.batches(1, stop=1)
        if not allow_random:
            reader.refuse_if_random()
        with closing(reader.batches(rows_per_batch(size_of(leaves(first))))) as batches:
            template, by_path = fill(batches, len(reader), device, transform)
        columns = list(by_path.values())
    return DeviceTable(device, template, [Field("", "value", Window())] * len(columns), columns)
