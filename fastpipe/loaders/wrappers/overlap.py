"""Refuses a wrapped DataLoader that gives every rank the same samples.

Its sample numbers cannot be seen, and ranks may hold different data under the same numbers. So
ranks compare their first batches. Under a sampler that takes every sample, they compare their
datasets too, since each rank may shuffle or augment in its own way.
"""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fastpipe.batches.nested import leaves
from fastpipe.loaders.ranks import group_size, require_different
from fastpipe.loaders.samplers import is_accelerates, samplers_of, takes_every_sample
from fastpipe.plan.sampled import COMPARED_AT, length_of
from fastpipe.support.held import SCALARS, objects_held_by, parts_of

_DEPTH = 5  # a Subset, its dataset, a list, a sample and its file's name
_ITEMS_COMPARED = 16  # about so many of a list, or rows of an array
_VALUES_COMPARED = 4096
_FIX = (
    "Frameworks shard a DataLoader only while it is bare. Give it "
    "sampler=DistributedSampler(dataset), or wrap what the framework returns for it, or use "
    "fastpipe.DataLoader. If each rank has its own data, or should see it all, pass "
    "sampler=DistributedSampler(dataset, num_replicas=1, rank=0)."
)
_STREAM_FIX = (
    "Make its IterableDataset give each rank a share of its own. If ranks are meant to get the "
    "same, give it the attribute num_replicas, the number of different shares."
)


class OverlapCheck:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        sharders = getattr(loader, "dataset", None), *samplers_of(loader)
        knows_ranks = any(hasattr(it, "num_replicas") for it in sharders)
        is_torchs = isinstance(getattr(loader, "_dataloader", loader), DataLoader)
        self._is_due = is_torchs and not knows_ranks and not is_accelerates(loader)

    def watch(self) -> Callable[[Any], Callable[[], None] | None]:
        """Show the result each batch of a pass. For one of them it gives the comparison to run."""
        if not self._is_due or group_size() == 1:
            return lambda batch: None
        digests: list[int | None] = []
        wanted = min(COMPARED_AT, length_of(self._loader) or COMPARED_AT)

        def show(batch: Any) -> Callable[[], None] | None:
            if len(digests) == wanted:
                return None
            digests.append(_digest(leaves(batch), _some_items))
            return partial(self._compare, digests) if len(digests) == wanted else None

        return show

    def _compare(self, digests: list[int | None]) -> None:
        dataset, batches = self._loader.dataset, self._loader.batch_sampler
        shares: list[object] = [] if None in digests else [digests]
        if type(batches).__name__ == "BatchSampler" and takes_every_sample(batches.sampler):
            shares.append((len(dataset), _digest([dataset], _some_parts)))
        fix = _STREAM_FIX if isinstance(dataset, IterableDataset) else _FIX
        require_different("a wrapped DataLoader", shares, fix)
        self._is_due = False


def _some_parts(value: Any) -> list[Any]:
    return parts_of(value, _ITEMS_COMPARED)


def _some_items(value: Any) -> list[Any]:
    """Other objects stay closed, since unlike images or tables may have the same attributes."""
    return _some_parts(value) if isinstance(value, list | tuple | dict) else []


def _digest(held: Iterable[Any], inside: Callable[[Any], list[Any]]) -> int | None:
    """Of some elements of each array, list, name or number. None if there are none of those."""
    found: list[Any] = []
    for value in (part for each in held for part in objects_held_by(each, _DEPTH, inside)):
        if isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_sparse", False):
            rows = value[:: len(value) // _ITEMS_COMPARED | 1] if value.ndim else value
            flat = rows.reshape(-1)
            found.append(flat[:: len(flat) // _VALUES_COMPARED | 1].tolist())
        elif isinstance(value, (*SCALARS, range)):
            found.append(value)
    return zlib.crc32(repr(found).encode()) if found else None
