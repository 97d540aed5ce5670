"""The share of time spent waiting for data, beside a step that sleeps in place of a GPU.

A sleeping step leaves every core to the loader. A real one takes a core to launch its kernels.
"""

import time

import pytest

from benchmarks.baselines import best_worker_count, loader_with_workers
from benchmarks.workload import BATCH, FRAMES, FULL_FRAMES, MEMORY, robot_store, unpadded_dataset
from fastpipe import GPUPrefetcher, PreloadedLoader, ZarrChunkLoader
from fastpipe.bench.naive import NaiveDataset
from fastpipe.device import move_blocking, resolve_device

LABELS = {
    "naive": "DataLoader, no workers",
    "tuned": "DataLoader, best worker count",
    "chunks": "ZarrChunkLoader",
    "prefetch": "ZarrChunkLoader + GPUPrefetcher",
    "preload": "PreloadedLoader",
}


@pytest.fixture(scope="module")
def store(store_folder, full_size):
    return robot_store(store_folder, "zstd-40", FULL_FRAMES if full_size else FRAMES)


@pytest.fixture(scope="module")
def workers(store):
    return best_worker_count(NaiveDataset(store, unpadded_dataset(store)), BATCH, shuffle=True)


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("rate", [200, 1000, 4000])
def test_waiting(benchmark, request, store, full_size, rate, kind):
    dataset = unpadded_dataset(store)
    if kind in ("naive", "tuned"):
        count = request.getfixturevalue("workers") if kind == "tuned" else 0
        loader = loader_with_workers(NaiveDataset(store, dataset), BATCH, True, count)
    elif kind == "preload":
        loader = PreloadedLoader(dataset, BATCH, shuffle=True)
    else:
        loader = ZarrChunkLoader(dataset, BATCH, shuffle=True, memory=MEMORY)
        loader = GPUPrefetcher(loader) if kind == "prefetch" else loader

    # Starting a DataLoader's workers is not timed. Ours are timed from their very first batch.
    burst = getattr(loader, "num_workers", 0)
    batches = with_epoch_ends(loader)
    for _ in range(burst):
        next(batches)
    seconds = 60 if full_size else 8
    samples, share = benchmark.pedantic(feed, (batches, rate, seconds, burst or 1), rounds=1)
    batches.close()

    benchmark.group = f"A step that sleeps in place of a GPU, at {rate:,} samples/s"
    benchmark.extra_info.update(
        label=LABELS[kind], samples=samples, columns={"Waiting for data": f"{share:.1%}"}
    )


def with_epoch_ends(loader):
    while True:
        for number, batch in enumerate(loader, start=1):
            yield batch, number == len(loader)


def feed(batches, rate, seconds, burst):
    """Runs for `seconds`, or to the first end of an epoch after half of that."""
    device, samples, waited, began = resolve_device(), 0, 0.0, time.perf_counter()
    asked = began
    for count, (batch, ends_epoch) in enumerate(batches, start=1):
        size = len(move_blocking(batch, device)["state"])
        waited += time.perf_counter() - asked
        time.sleep(size / rate)
        samples, asked = samples + size, time.perf_counter()
        # Workers deliver in bursts, so only a whole burst is a fair place to stop.
        if asked - began > (seconds / 2 if ends_epoch else seconds) and count % burst == 0:
            break
    return samples, waited / (asked - began)
