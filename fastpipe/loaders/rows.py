"""Copying a ChunkDataset, to a device or a store: as rows, whose windows are cut afterwards."""

import os
from collections.abc import Generator
from glob import glob
from typing import Any

import numpy as np

from fastpipe.batches.nested import Transform
from fastpipe.datasets.bulk.arrays import Arrays
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import is_from_a_format
from fastpipe.engine.budget import least_memory
from fastpipe.formats import open_sources
from fastpipe.loaders.chunked import ChunkLoader


def is_source(value: Any, transform: Transform | None) -> bool:
    """Whether it names stored data, rather than holding samples or columns itself."""
    if isinstance(value, list):  # a transform may be what loads each file
        is_paths = all(map(_matches_a_path, value))
        return transform is None and is_paths and _source_count(value[:1]) > 0
    if not is_from_a_format(value):
        return isinstance(value, str | os.PathLike)
    try:
        return Arrays.find(value) is None or _source_count(value) > 1
    except (TypeError, ValueError):  # it has arrays of other lengths, such as episode ends
        return True


def _matches_a_path(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike) or "://" in str(item):  # fspath might download it
        return False
    text = os.fspath(item)
    return "\0" not in text and (os.path.exists(text) or bool(glob(text)))


def _source_count(value: Any) -> int:
    try:
        return len(open_sources(value))
    except (OSError, TypeError, ValueError):
        return 0


def has_plain_samples(dataset: Any) -> bool:
    """A subclass with its own __getitem__ has samples that only it can make."""
    return getattr(type(dataset), "__getitem__", None) is ChunkDataset.__getitem__


def rows_to_copy(dataset: ChunkDataset) -> tuple[ChunkDataset, ChunkDataset]:
    """The same samples without the episodes that a selection passes over, and their rows."""
    if not dataset.has_windows:
        return dataset, dataset
    if dataset.index.chosen is not None:
        dataset = dataset.in_episodes(
            dataset.index.episodes.select(np.flatnonzero(dataset.index.counts))
        )
    return dataset, dataset.every_row()


def read_in_order(
    rows: ChunkDataset, wanted: range, batch_size: int, read_ahead: int
) -> Generator[Any, None, None]:
    """Batches of these rows, on every rank, with `read_ahead` bytes for what comes next."""
    memory = read_ahead + 2 * least_memory(rows.fields, rows.index)
    part = rows if len(wanted) == len(rows) else rows.take(np.arange(wanted.start, wanted.stop))
    with ChunkLoader(part, batch_size, memory=memory, rank=0, world_size=1) as loader:
        yield from loader
