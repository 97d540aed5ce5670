"""Statistics of a dataset's values, in one pass and bounded memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.batches.nested import Path, leaves_with_paths
from fastpipe.batches.tensors import as_tensor
from fastpipe.datasets.bulk.workers import in_threads
from fastpipe.datasets.fields import Column, Field
from fastpipe.datasets.indexing import read_rows, read_values
from fastpipe.plan.hashing import mix
from fastpipe.plan.samples import Anchors, SampleIndex
from fastpipe.support.arguments import list_choices
from fastpipe.support.cpus import usable_cores
from fastpipe.support.progress import progress_bar

Figures = dict[str, torch.Tensor]

# Quantiles need the values themselves. Past this many bytes, a fixed random subset of rows serves.
QUANTILE_BYTES = 256 * 2**20
_BATCH_BYTES = 2 * 2**20
_MOST_BATCH_ROWS = 2**16
_MEMORY = 128 * 2**20
_REMOTE_THREADS = 32


def of_rows(name: str, column: Column, index: SampleIndex, last_axes: int | None) -> Figures:
    """The statistics of a column, over the anchor rows of the index's samples."""
    if column.dtype.kind not in "biuf":
        raise TypeError(f"{name!r} holds {column.dtype}; statistics need real numbers")
    summary, step = _Summary(len(index), last_axes), _batch_length(column.row_bytes)
    task = max(step, column.grid.longest_band)  # so that threads work on different bands
    threads = _thread_count([column], task * column.row_bytes)
    for rows in _scan(name, index, task, threads, lambda at: read_rows(column, at.rows)):
        for start in range(0, len(rows), step):
            summary.add(rows[start : start + step])
    return summary.figures()


def of_samples(
    names: Sequence[Any],
    fields: Mapping[Path, Field],
    index: SampleIndex,
    make_batch: Callable[[list[Any]], Any],
    last_axes: int | None,
) -> dict[Any, Figures]:
    """The statistics of the named values in the batches that `make_batch` returns."""
    read = list(fields.values())
    size = sum(field.column.row_bytes * len(field.window.steps) for field in read if field.column)
    step, summaries = _batch_length(size), {}
    threads = _thread_count([field.column for field in read if field.column], step * size)
    title = ", ".join(map(str, names))
    for values in _scan(title, index, step, threads, lambda anchors: read_values(read, anchors)):
        with torch.no_grad():
            batch = dict(leaves_with_paths(make_batch(values)))
        for name in names:
            place = _place_of(name, batch, fields)
            value = _real_numbers(name, batch[place], len(values[0]))
            if name not in summaries:
                offsets = fields[place].window.offsets if place in fields else None
                has_steps = offsets is not None and value.shape[1:2] == (len(offsets),)
                axes = value.ndim - 2 if last_axes is None and has_steps else last_axes
                summaries[name] = _Summary(len(index), axes)
            summaries[name].add(value)
    return {name: summary.figures() for name, summary in summaries.items()}


def _place_of(name: Any, batch: Mapping[Path, Any], fields: Mapping[Path, Field]) -> Path:
    paths = {place: "/".join(map(str, place)) for place in batch}
    places = [place for place, path in paths.items() if path == str(name)] or [
        place
        for place in batch
        if name in place[-1:] or (place in fields and fields[place].name == name)
    ]
    if len(places) != 1:
        raise ValueError(
            f"The transform's result has {len(places)} values called {name!r}. "
            + list_choices(name, paths.values())
        )
    return places[0]


def _real_numbers(name: Any, value: Any, samples: int) -> NDArray[Any]:
    tensor = as_tensor(value)
    if not torch.is_tensor(tensor) or tensor.is_complex() or tensor.shape[:1] != (samples,):
        raise TypeError(
            f"Statistics need real numbers, with a row for each of a batch's {samples} samples; "
            f"the transform gave {name!r} as {value!r:.60}"
        )
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _batch_length(sample_bytes: int) -> int:
    return max(1, min(_BATCH_BYTES // sample_bytes, _MOST_BATCH_ROWS))


def _thread_count(columns: Sequence[Column], task_bytes: int) -> int:
    threads = _REMOTE_THREADS if any(column.is_remote for column in columns) else usable_cores()
    return max(1, min(threads, _MEMORY // task_bytes))


def _scan(
    title: str, index: SampleIndex, step: int, threads: int, read: Callable[[Anchors], Any]
) -> Iterator[Any]:
    """What `read` makes of each `step` samples, in order, decoded on every core."""

    def task(own: SampleIndex, start: int) -> Any:
        return read(own.locate(np.arange(start, min(start + step, len(own)), dtype=np.int64)))

    starts = range(0, len(index), step)
    with (
        progress_bar(len(index), f"Statistics of {title}", "rows") as bar,
        closing(in_threads(task, index, starts, threads)) as results,
    ):
        for start, result in zip(starts, results, strict=True):
            yield result
            bar.update(min(step, len(index) - start))


class _Summary:
    """Running statistics for each element of a row, or of its `last_axes` last axes.

    NaN marks a gap, and is passed over. An element that has nothing but gaps gets NaN.
    """

    def __init__(self, total_rows: int, last_axes: int | None) -> None:
        self._total_rows, self._last_axes = total_rows, last_axes
        self._rows = 0
        self._count: Any = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0  # of the distances from the mean
        self._least: Any = np.nan
        self._greatest: Any = np.nan
        self._kept: list[NDArray[Any]] = []

    def add(self, batch: NDArray[Any]) -> None:
        kept_share = QUANTILE_BYTES / (self._total_rows * max(1, batch[:1].nbytes))
        # Each row draws a fixed number from 0 to 1, and those below the share serve for quantiles.
        lots = mix(np.arange(self._rows, self._rows + len(batch), dtype=np.int64), 0) / 2.0**64
        lots[0] *= self._rows > 0  # so that at least one row is kept
        self._rows += len(batch)
        first_axis = 1 if self._last_axes is None else max(1, batch.ndim - self._last_axes)
        shape = batch.shape[first_axis:]
        self._kept.append(batch[lots <= kept_share].reshape(-1, *shape))
        values = batch.reshape(-1, *shape).astype(np.float64)
        self._least = np.fmin(self._least, np.fmin.reduce(values))
        self._greatest = np.fmax(self._greatest, np.fmax.reduce(values))
        gaps = np.isnan(values)
        values[gaps] = 0
        # Chan's update: a plain sum of squares loses timestamps to cancellation.
        count, added = self._count, len(values) - gaps.sum(0)
        mean = values.sum(0) / np.maximum(1, added)
        values -= mean
        values[gaps] = 0
        shift, share = mean - self._mean, added / np.maximum(1, count + added)
        self._squares = self._squares + (values**2).sum(0) + shift**2 * count * share
        self._mean, self._count = self._mean + shift * share, count + added

    def figures(self) -> Figures:
        sample = np.concatenate(self._kept)
        dtype = np.result_type(sample.dtype, np.float32)
        low, high = _quantiles(sample, np.array([0.01, 0.99]))
        varies, count = self._least < self._greatest, np.where(self._count, self._count, np.nan)
        figures = {
            "mean": np.where(varies, self._mean, self._least),
            "std": np.sqrt(np.where(varies, self._squares, 0.0) / count),
            "min": self._least,
            "max": self._greatest,
            "q01": low,
            "q99": high,
        }
        return {name: torch.from_numpy(np.array(value, dtype)) for name, value in figures.items()}


def _quantiles(values: NDArray[Any], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Along axis 0. np.quantile interpolates in the stored type, which can overflow."""
    places = np.multiply.outer(shares, np.maximum(0, len(values) - np.isnan(values).sum(0) - 1))
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    needed = np.unique([below, above])
    # Both put NaN last. Elements with different gaps need so many places that sorting is faster.
    if len(needed) > 2 * len(shares):
        values.sort(axis=0)
    else:
        values.partition(needed, axis=0)
    lower, upper = (np.take_along_axis(values, at, 0).astype(np.float64) for at in (below, above))
    return np.asarray(lower + (upper - lower) * (places - below), np.float64)
