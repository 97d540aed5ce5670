"""How much a dataset decodes from Zarr for each byte that it uses."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from fastpipe.datasets.chunked import ZarrDataset
from fastpipe.datasets.indexing import indexing_memory
from fastpipe.engine.budget import memory_for_exact_shuffle

_READERS = ("get_basic_selection", "get_orthogonal_selection", "get_coordinate_selection")
_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 64


def decoded_per_used(loader: Any) -> float | None:
    """For a DataLoader. None unless its dataset reads Zarr arrays."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    ours = _find(loader.dataset, (ZarrDataset,), _SEARCH_DEPTH, set())
    return _measured(loader) if ours is None else _estimated(ours, loader)


def _estimated(dataset: ZarrDataset, loader: DataLoader[Any]) -> float | None:
    """A ZarrDataset keeps recent chunks, so it wastes work only on a shuffle of larger data."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, SequentialSampler) or not getattr(sampler, "shuffle", True):
        return None
    total = memory_for_exact_shuffle(dataset.fields, dataset.index)
    kept = indexing_memory(dataset.fields)
    decoded = used = 0
    for field in dataset.fields:
        if field.column is not None:
            band, rows = field.column.grid.longest_band, len(field.window.steps)
            span = field.window.reach[1] - field.window.reach[0]
            decoded += min(band + span, band * rows) * field.column.row_bytes
            used += rows * field.column.row_bytes
    # Samples of one batch share a chunk's decoding.
    decoded = min(decoded, total // (loader.batch_size or 1))
    return max(0.0, 1 - kept / total) * decoded / used if used else None


def _measured(loader: DataLoader[Any]) -> float | None:
    zarr = sys.modules.get("zarr")
    # Any other dataset is never read here: it may open files that its workers must not inherit.
    if not zarr or _find(loader.dataset, (zarr.Array, zarr.Group), _SEARCH_DEPTH, set()) is None:
        return None
    reads: list[tuple[float, float]] = []
    try:
        indices = next(iter(loader.batch_sampler or ()), None)
        with _recording(zarr.Array, reads):
            if not indices:
                loader.dataset[next(iter(loader.sampler))]
            elif read_many := getattr(loader.dataset, "__getitems__", None):
                read_many(indices[:8])
            else:
                for index in indices[:2]:
                    loader.dataset[index]
    except Exception:  # it works only inside a worker
        return None
    used = sum(used for _, used in reads)
    return sum(decoded for decoded, _ in reads) / used if used else None


def _find(value: Any, kinds: tuple[type, ...], depth: int, seen: set[int]) -> Any:
    """The first object of these kinds among the value's items and attributes, or None."""
    if isinstance(value, kinds):
        return value
    if not depth or id(value) in seen or isinstance(value, type | ModuleType):
        return None
    seen.add(id(value))
    if isinstance(value, list | tuple):
        inside: Any = value
    else:
        inside = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    found = (_find(item, kinds, depth - 1, seen) for item in islice(inside, _SEARCH_WIDTH))
    return next((item for item in found if item is not None), None)


@contextmanager
def _recording(array_class: type, reads: list[tuple[float, float]]) -> Iterator[None]:
    """Note the bytes decoded and returned by each read. Every kind of indexing ends in these."""

    def recorded(read: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(read)
        def recording_read(array: Any, selection: Any = ..., *args: Any, **kwargs: Any) -> Any:
            result = read(array, selection, *args, **kwargs)
            decoded = _chunks_touched(array, selection) * math.prod(array.chunks)
            reads.append((decoded * array.dtype.itemsize, np.size(result) * array.dtype.itemsize))
            return result

        return recording_read

    with ExitStack() as stack:
        for name in _READERS:
            original = getattr(array_class, name)
            stack.callback(setattr, array_class, name, original)
            setattr(array_class, name, recorded(original))
        yield


def _chunks_touched(array: Any, selection: Any) -> int:
    parts = list(selection) if isinstance(selection, tuple) else [selection]
    gap = next((axis for axis, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    parts = before + [slice(None)] * (len(array.shape) - len(before) - len(after)) + after
    touched = 1
    for part, length, chunk in zip(parts, array.shape, array.chunks, strict=True):
        rows = np.arange(*part.indices(length)) if isinstance(part, slice) else np.asarray(part)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows % max(1, length)
        touched *= len(np.unique(rows // chunk))
    return touched
