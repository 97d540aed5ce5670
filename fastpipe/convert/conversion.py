"""to_zarr: does slow work once, and keeps the result in a store that loads fast."""

import os
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from fastpipe.batches.nested import Transform
from fastpipe.convert import target as checks
from fastpipe.convert.columns import Columns, RowBlock, chunk_rows
from fastpipe.convert.draft import Draft
from fastpipe.convert.episodes import episode_finder
from fastpipe.convert.resuming import rows_to_keep
from fastpipe.convert.source import RowReader
from fastpipe.convert.stamp import folders_read, stamp_of
from fastpipe.convert.windows import array_names, opener_with_windows, warn_if_windowed
from fastpipe.convert.writer import Writer
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import is_from_a_format
from fastpipe.device import DeviceLike, resolve_device
from fastpipe.formats.zarr.conventions import EPISODE_ENDS
from fastpipe.formats.zarr.writing import (
    CHECKED_CODEC,
    NEWEST_FORMAT,
    allowing_bytes,
    create_array,
    open_array,
    open_group,
)
from fastpipe.formats.zarr.written import SELECTION, store_attributes
from fastpipe.loaders.rows import is_source
from fastpipe.plan import Integers
from fastpipe.support.arguments import whole_number
from fastpipe.support.progress import progress_bar

_INDEX_CHUNK_ROWS = 2**20


def to_zarr(
    dataset: Any,
    path: str | os.PathLike[str],
    *,
    transform: Transform | None = None,
    batch_size: int = 64,
    num_workers: int = 0,
    overwrite: bool = False,
    device: DeviceLike = "cpu",
    episodes: Any = None,
    allow_random: bool = False,
) -> ChunkDataset:
    """Write a dataset to a Zarr store, and return a ChunkDataset with the same samples.

    The store appears at `path` only when it is whole. After a failure, the same call carries on
    from the rows in `<path>.partial`, provided that the dataset's arrays and files are unchanged,
    and some of those rows recompute to the same values. A stream always starts again.

    Args:
        dataset: Any map-style dataset; a tensor, tuple or dict of arrays; or a stream of samples,
            such as a generator or an IterableDataset. A ChunkDataset, or the path of stored data,
            is written as rows with episodes; the result has its windows.
        transform: Maps a batch to a batch of as many rows. It runs once, without gradients.
        num_workers: Read the dataset in so many processes, or threads where those cannot serve.
            A stream takes none.
        overwrite: Replace a Zarr store at `path`. Nothing else is ever replaced.
        device: Where the transform's batches are put. None is the current accelerator.
        episodes: The name of a value that changes with the episode, or flags its first or last row;
            or the exclusive ends in rows.
        allow_random: Keep one draw of a random dataset or transform, or the results of a module in
            training mode. These are otherwise refused, but a stream is read once and not checked.
    """
    batch_size = whole_number(batch_size, "batch_size", least=1)
    num_workers = whole_number(num_workers, "num_workers")
    if is_source(dataset, transform) or (is_from_a_format(dataset) and hasattr(dataset, "store")):
        dataset = ChunkDataset(dataset, episodes="auto" if episodes is None else episodes)
        episodes = None
    source = RowReader(
        dataset, transform, batch_size, num_workers, resolve_device(device), allow_random
    )
    selection = _selection(source.chunked, episodes)
    target = checks.local_folder(path)
    checks.check_apart(target, folders_read(dataset))
    checks.check_replaceable(target, overwrite)

    with Draft(target) as draft:
        checks.check_replaceable(target, overwrite)  # an interrupted swap has just been undone
        stamp = None if source.total is None else stamp_of(dataset, target)
        rows, batch = source.batch(0)
        columns = Columns(batch, array_names(source.chunked, batch) if source.chunked else {})
        first = columns.block(batch, rows)
        if not allow_random:
            source.refuse_if_random()
        opened = opener_with_windows(source.chunked, columns) if source.chunked else ChunkDataset
        if not source.chunked:
            warn_if_windowed(dataset, columns, first)
        find_ends = episode_finder(episodes, source, columns, draft.store)
        layout = {
            "source": stamp,
            "rows": source.total,
            "has_episodes": find_ends is not None,
            "zarr_format": NEWEST_FORMAT,
            "arrays": {column.array: str(column) for column in columns.all},
        }
        group, total = _write(draft, source, columns, first, layout)
        _finish(group, columns.keys, find_ends(total) if find_ends else None, selection)
        checks.check_replaceable(target, overwrite)  # hours may have passed
        draft.publish()
    return opened(target)


def _selection(dataset: ChunkDataset | None, episodes: Any) -> Integers | None:
    """The anchors of a selection with windows, whose other rows must be written too. Else None."""
    if dataset is None or dataset.index.chosen is None or not dataset.has_windows:
        return None
    if episodes is not None:
        raise ValueError(
            "Other episodes would change the selection: give episodes= to ChunkDataset"
        )
    anchors = dataset.index.packed().anchors()
    return np.stack([anchors.rows, anchors.inside()], axis=1)


def _write(
    draft: Draft, source: RowReader, columns: Columns, first: RowBlock, layout: Any
) -> tuple[Any, int]:
    """Writes the arrays of the samples. Returns the store's group, and the count of rows."""
    total, done = source.total, rows_to_keep(draft, layout, source, columns, first)
    if not done:
        draft.clear()
    if total is not None:
        checks.check_space(draft.folder, first, total - done)

    group = open_group(draft.store, NEWEST_FORMAT)
    group.attrs.update(store_attributes(columns.keys, complete=False))
    arrays = [
        open_array(group, column.array)
        if done
        else create_array(
            group,
            column.array,
            (total or 0, *column.shape),
            column.dtype,
            chunk_rows=chunk_rows(values, total),
            codec=CHECKED_CODEC,
        )
        for column, values in zip(columns.all, first, strict=True)
    ]
    # A stream records no progress, since no later call could check its rows without reading them.
    writer = Writer(arrays, done, lambda rows: draft.record(rows, layout) if total else None)
    with allowing_bytes(), closing(_blocks(source, columns, first, done)) as blocks:
        writer.write(blocks)
    return group, writer.rows


def _finish(group: Any, keys: Any, ends: Integers | None, selection: Integers | None) -> None:
    for name, values in {EPISODE_ENDS: ends, SELECTION: selection}.items():
        if values is not None:
            rows_each = min(len(values), _INDEX_CHUNK_ROWS)
            create_array(
                group, name, values.shape, values.dtype, chunk_rows=rows_each, codec=CHECKED_CODEC
            )[:] = values
    group.attrs.update(store_attributes(keys, complete=True, selects=selection is not None))


def _blocks(
    source: RowReader, columns: Columns, first: RowBlock, done: int
) -> Generator[RowBlock, None, None]:
    """The rows from number `done` on. `first` holds the first batch, which is already computed."""
    if not done:
        yield first
        done = len(first[0])
    with (
        progress_bar(source.total, "Writing Zarr", "rows") as bar,
        closing(source.batches(done)) as batches,
    ):
        bar.n = bar.last_print_n = bar.initial = done  # not counted towards the rate
        for rows, batch in batches:
            yield columns.block(batch, rows)
            bar.update(len(rows))
