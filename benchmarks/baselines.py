"""DataLoaders for the end-to-end benchmarks to stand beside."""

import warnings

import torch
from torch.utils.data import DataLoader

from fastpipe.cli.timing.measure import measure
from fastpipe.cli.timing.naive import worker_counts

_TRIAL_SECONDS = 1.5


def loader_with_workers(dataset, batch_size, shuffle, workers):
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


def best_worker_count(dataset, batch_size, shuffle):
    """By trial. Never none: beside a step, a worker also overlaps loading with it."""

    def rate(workers):
        def make():
            return loader_with_workers(dataset, batch_size, shuffle, workers)

        return measure(make, _TRIAL_SECONDS, lambda _: None).samples_per_second

    return max(filter(None, worker_counts()), key=rate)
