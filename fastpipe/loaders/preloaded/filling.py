"""Copies batches into columns that are allocated once, at their full size."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.batches.likeness import BatchChecker
from fastpipe.batches.nested import Path, Transform, leaves, replace_leaves
from fastpipe.batches.tensors import move_blocking, move_leaf
from fastpipe.device.memory import free_memory
from fastpipe.support.progress import progress_bar
from fastpipe.support.sizes import format_size

DeviceColumn = torch.Tensor | NDArray[np.object_]  # every row of one value; text stays on the host
_HOST = torch.device("cpu")
_BATCH_BYTES = 4 * 2**20
_LARGEST_BATCH = 256


def rows_per_batch(row_bytes: int) -> int:
    """Few enough that the batches in flight add little to the one copy."""
    return max(1, min(_LARGEST_BATCH, _BATCH_BYTES // max(1, row_bytes)))


def fill(
    batches: Iterable[Any], rows: int, device: torch.device, transform: Transform | None
) -> tuple[Any, dict[Path, DeviceColumn]]:
    """The structure of a batch, with None for each leaf, and the column for each of its paths."""
    template: Any = None
    columns: dict[Path, DeviceColumn] = {}
    at, checker = 0, BatchChecker()
    with progress_bar(rows, "Preloading") as progress, torch.no_grad():
        for batch in batches:
            count = len(leaves(batch)[0])
            if transform is not None:
                batch = transform(move_blocking(batch, device))
            checked = checker.values(batch, range(at, at + count))
            values = {path: move_leaf(value, device) for path, value in checked.items()}
            if not columns:
                template = replace_leaves(batch, [None] * len(values))
                columns = _allocate(values, count, rows, device)
            _store(values, columns, slice(at, at + count))
            at += count
            progress.update(count)
    return template, columns


def moved(columns: list[DeviceColumn | None], device: torch.device) -> list[DeviceColumn | None]:
    """The same columns on another device. One that is there twice is moved once."""
    away = {id(c): c for c in columns if torch.is_tensor(c) and c.device != device}
    _check_fits(sum(column.nbytes for column in away.values()), device)
    arrived = {key: move_leaf(column, device) for key, column in away.items()}
    return [arrived.get(id(column), column) for column in columns]


def _allocate(
    values: dict[Path, Any], count: int, rows: int, device: torch.device
) -> dict[Path, DeviceColumn]:
    sizes = {device: 0, _HOST: 0}
    for value in values.values():
        sizes[device if torch.is_tensor(value) else _HOST] += size_of(value) * rows // count
    for place, size in sizes.items():
        _check_fits(size, place)
    try:
        return {
            path: torch.empty((rows, *value.shape[1:]), dtype=value.dtype, device=device)
            if torch.is_tensor(value)
            else np.empty(rows, object)
            for path, value in values.items()
        }
    except torch.cuda.OutOfMemoryError:  # the free memory is fragmented, or has just been taken
        pass
    raise _too_large(sizes[device], device)


def _store(values: dict[Path, Any], columns: dict[Path, DeviceColumn], rows: slice) -> None:
    for path, column in columns.items():
        value = values[path]
        if isinstance(column, torch.Tensor):
            column[rows].copy_(value)
        else:
            column[rows] = np.fromiter(value, object, len(value))


def size_of(value: Any) -> int:
    """The bytes in a tensor, in text, or in lists of these."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    return len(value) if isinstance(value, str | bytes) else sum(map(size_of, value))


def _check_fits(size: int, device: torch.device) -> None:
    if size and size > free_memory(device):
        raise _too_large(size, device)


def _too_large(size: int, device: torch.device) -> MemoryError:
    smaller = "" if device == _HOST else ', or preload with device="cpu" and add a GPUPrefetcher'
    return MemoryError(
        f"preloading needs {format_size(size)} on {device}, which has "
        f"{format_size(free_memory(device))} free. Stream the data with ChunkLoader (to_zarr "
        f"converts any dataset), or keep images as uint8 and convert each batch{smaller}."
    )
