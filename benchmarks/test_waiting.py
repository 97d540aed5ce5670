"""Waiting for data.

The step sleeps for as long as a GPU of the stated speed would take, and the tables give the share
of time that is spent waiting for a batch. A sleeping step leaves every core to the loader, while a
real one takes a core to launch its kernels.

The loaders shuffle the four-camera store, in its zstd layout. `memory` holds a third of it.
Starting up is shown apart, and later epochs' starts are counted. It lasts for a batch from each
worker, or for ChunkLoader's first 20 batches, which between them need nearly every chunk.
"""

import time
from itertools import islice

import pytest

from benchmarks.workload import (
    BATCH,
    FRAMES,
    FULL_FRAMES,
    MEMORY,
    drain,
    record,
    robot_store,
    seconds,
    touch_memory,
    unpadded_dataset,
)
from fastpipe import ChunkLoader, GPUPrefetcher, PreloadedLoader
from fastpipe.batches.tensors import move_blocking
from fastpipe.device import resolve_device
from fastpipe.selfcheck.timing.naive import NaiveDataset, best_worker_count, loader_with_workers

LABELS = {
    "naive": "DataLoader, no workers",
    "tuned": "DataLoader, best worker count",
    "chunks": "ChunkLoader",
    "prefetch": "ChunkLoader + GPUPrefetcher",
    "preload": "PreloadedLoader",
}


@pytest.fixture(scope="module")
def store(store_folder, full_size):
    return robot_store(store_folder, "zstd-40", FULL_FRAMES if full_size else FRAMES)


@pytest.fixture(scope="module")
def workers(store):
    return best_worker_count(NaiveDataset(unpadded_dataset(store)), BATCH, shuffle=True)


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("rate", [1000, 4000])
def test_waiting(benchmark, request, store, full_size, rate, kind):
    dataset = unpadded_dataset(store)
    if kind in ("naive", "tuned"):
        count = request.getfixturevalue("workers") if kind == "tuned" else 0
        loader = loader_with_workers(NaiveDataset(dataset), BATCH, True, count)
    elif kind == "preload":
        loader = PreloadedLoader(dataset, BATCH, shuffle=True)
    else:
        loader = ChunkLoader(dataset, BATCH, shuffle=True, memory=MEMORY)
        loader = GPUPrefetcher(loader) if kind == "prefetch" else loader

    burst = getattr(loader, "num_workers", 0) or 1
    batches = with_epoch_starts(loader)
    touch_memory()
    start_up = seconds(lambda: drain(islice(batches, 20 if "Chunk" in LABELS[kind] else burst)))
    # A loader that cannot keep up shows it sooner.
    duration = 60 if full_size else 1.5 if kind in ("naive", "tuned") else 3.5
    samples, share = benchmark.pedantic(feed, (batches, rate, duration, burst), rounds=1)
    batches.close()

    group = f"A step that sleeps in place of a GPU, at {rate:,} samples/s"
    columns = {"Waiting for data": f"{share:.1%}", "Starting up": f"{start_up:.2f} s"}
    record(benchmark, group, LABELS[kind], samples, columns=columns)


def with_epoch_starts(loader):
    while True:
        for number, batch in enumerate(loader):
            yield batch, number == 0


def feed(batches, rate, duration, burst):
    """Runs for `duration` seconds, or for the first whole epochs that fill half of that."""
    device, samples, waited, began = resolve_device(), 0, 0.0, time.perf_counter()
    asked = began
    for count, (batch, starts_epoch) in enumerate(batches, start=1):
        size = len(move_blocking(batch, device)["state"])
        waited += time.perf_counter() - asked
        time.sleep(size / rate)
        samples, asked = samples + size, time.perf_counter()
        # Workers deliver in bursts, so only a whole burst is a fair place to stop.
        if asked - began > (duration / 2 if starts_epoch else duration) and count % burst == 0:
            break
    return samples, waited / (asked - began)
