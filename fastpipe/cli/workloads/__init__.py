"""What `fastpipe selfcheck --report` times, and the benchmarks with it.

A workload is a context manager that sets everything up, and yields one round of the work. That
returns its number of samples, once the device has finished.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastpipe.cli.timing.measure import measure
from fastpipe.cli.timing.naive import worker_counts
from fastpipe.diagnosis.clock import synchronize as synchronize

TimedRound = Callable[[], int]
_CYCLES_PER_MILLISECOND = 1_500_000  # roughly; no check depends on it


def hold_back(device: torch.device, milliseconds: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for about this long."""
    with torch.cuda.device(device):
        torch.cuda._sleep(milliseconds * _CYCLES_PER_MILLISECOND)


def loader_with_workers(dataset: Any, batch_size: int, shuffle: bool, workers: int) -> Any:
    """Persistent workers, and pinned memory where there is a GPU to pin it for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        return DataLoader(
            dataset,
            batch_size,
            shuffle,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=torch.cuda.is_available(),
        )


def best_worker_count(dataset: Any, batch_size: int, shuffle: bool, seconds: float = 1) -> int:
    """By trials of `seconds`. Never none: beside a step, a worker also overlaps loading with it."""

    def rate(workers: int) -> float:
        def make() -> Any:
            return loader_with_workers(dataset, batch_size, shuffle, workers)

        return measure(make, seconds, lambda _: None).samples_per_second

    return max(filter(None, worker_counts()), key=rate)
