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
from torch.utils.data import DataLoader, IterableDataset

_READERS = ("get_basic_selection", "get_orthogonal_selection", "get_coordinate_selection")
_SEARCH_DEPTH = 5
_SEARCH_WIDTH = 64


def decoded_per_used(loader: Any) -> float | None:
    """For one batch of a DataLoader. None unless its dataset reads Zarr arrays."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    zarr = sys.modules.get("zarr")
    # Any other dataset is never read here: it may open files that its workers must not inherit.
    if zarr is None or not _holds(loader.dataset, (zarr.Array, zarr.Group), _SEARCH_DEPTH, set()):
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


def _holds(value: Any, kinds: tuple[type, ...], depth: int, seen: set[int]) -> bool:
    if isinstance(value, kinds):
        return True
    if not depth or id(value) in seen or isinstance(value, type | ModuleType):
        return False
    seen.add(id(value))
    if isinstance(value, list | tuple):
        inside: Any = value
    else:
        inside = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return any(_holds(item, kinds, depth - 1, seen) for item in islice(inside, _SEARCH_WIDTH))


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
