"""Statistics of one column over some episodes, in one pass and bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column
from fastpipe.datasets.indexing import read_rows
from fastpipe.plan.hashing import mix
from fastpipe.plan.samples import SampleIndex
from fastpipe.support.cpus import usable_cores

# Quantiles need the values themselves. Past this many bytes, a fixed random subset of rows serves.
QUANTILE_BYTES = 256 * 2**20
_BATCH_BYTES = 2 * 2**20
_MOST_BATCH_ROWS = 2**16
_MEMORY = 128 * 2**20
_REMOTE_THREADS = 32


def scan(column: Column, index: SampleIndex) -> Iterator[NDArray[Any]]:
    """The rows of the index's episodes in order, a few MiB at a time, decoded on every core."""
    band = column.grid.longest_band
    step = max(1, min(_BATCH_BYTES // column.row_bytes, _MOST_BATCH_ROWS))
    threads = _REMOTE_THREADS if column.is_remote else usable_cores()
    task_rows = max(step, band)  # so that threads work on different bands
    threads = max(1, min(threads, _MEMORY // (task_rows * column.row_bytes)))

    def read(start: int) -> NDArray[Any]:
        samples = np.arange(start, min(start + task_rows, len(index)), dtype=np.int64)
        return read_rows(column, index.locate(samples).rows)

    with ThreadPoolExecutor(threads, "fastpipe-statistics") as pool:
        starts = iter(range(0, len(index), task_rows))
        pending = deque(pool.submit(read, start) for start in islice(starts, threads))
        while pending:
            rows = pending.popleft().result()
            pending.extend(pool.submit(read, start) for start in islice(starts, 1))
            yield from (rows[at : at + step] for at in range(0, len(rows), step))


def summarize(
    batches: Iterable[NDArray[Any]], total_bytes: int, last_axes: int | None
) -> dict[str, torch.Tensor]:
    """One figure for each element of a row, or of its `last_axes` last axes."""
    kept_share = min(1.0, QUANTILE_BYTES / total_bytes)
    rows = count = 0
    mean: Any = 0.0
    squares: Any = 0.0  # of the distances from the mean
    least: Any = np.inf
    greatest: Any = -np.inf
    kept = []
    for batch in batches:
        lots = mix(np.arange(rows, rows + len(batch), dtype=np.int64), 0) / 2.0**64
        lots[0] *= rows > 0  # so that at least one row is kept
        rows += len(batch)
        shape = batch.shape[1 if last_axes is None else max(1, batch.ndim - last_axes) :]
        kept.append(batch[lots <= kept_share].reshape(-1, *shape))
        values = batch.reshape(-1, *shape).astype(np.float64)
        least, greatest = np.minimum(least, values.min(0)), np.maximum(greatest, values.max(0))
        # Chan's update: a plain sum of squares loses timestamps to cancellation.
        own_mean = values.mean(0)
        shift, share = own_mean - mean, len(values) / (count + len(values))
        squares = squares + ((values - own_mean) ** 2).sum(0) + shift**2 * count * share
        mean, count = mean + shift * share, count + len(values)
    sample = np.concatenate(kept)
    dtype = np.result_type(sample.dtype, np.float32)
    low, high = _quantiles(sample, np.array([0.01, 0.99]))
    constant = least == greatest
    figures = {
        "mean": np.where(constant, least, mean),
        "std": np.where(constant, 0.0, np.sqrt(squares / count)),
        "min": least,
        "max": greatest,
        "q01": low,
        "q99": high,
    }
    return {name: torch.from_numpy(np.array(value, dtype)) for name, value in figures.items()}


def _quantiles(values: NDArray[Any], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Along axis 0. np.quantile interpolates in the stored type, which can overflow."""
    places = shares * (len(values) - 1)
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    values.partition(np.unique([below, above]), axis=0)
    lower, upper = values[below].astype(np.float64), values[above].astype(np.float64)
    weights = (places - below).reshape(-1, *[1] * (values.ndim - 1))
    return np.asarray(lower + (upper - lower) * weights, np.float64)
