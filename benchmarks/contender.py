"""One loader in a process of its own: `python contender.py NAME SETTINGS_AS_JSON`.

For each line that it is sent, it loads for a while and prints its rate. A process each lets
contenders have other Pythons, and keeps their threads from forbidding each other's forks.
"""

import gc
import json
import sys
import time
import warnings
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np

STRETCH_SECONDS = 1.0  # for those whose epoch would take too long


def rate(sizes, seconds=float("inf")):
    began, samples = time.perf_counter(), 0
    for size in sizes:
        samples += size
        if time.perf_counter() - began > seconds:
            break
    return samples / (time.perf_counter() - began)


def best_of(settings, measure):
    trials = {setting: measure(setting) for setting in settings}
    best = max(trials, key=trials.get)
    yield trials[best]
    while True:
        yield measure(best)


def fastpipe(store, keys, windows, batch, memory, shuffle=True, first_epoch=False, weighted=False):
    import torch

    from fastpipe import ChunkDataset, ChunkLoader

    def make():
        offsets = {name: range(rows) for name, rows in windows.items()}
        dataset, order = ChunkDataset(store, windows=offsets, pad=True), {"shuffle": shuffle}
        if weighted:
            weights = torch.rand(len(dataset)) + 0.5
            order = {"sampler": torch.utils.data.WeightedRandomSampler(weights, len(dataset))}
        return ChunkLoader(dataset, batch, **order, **({"memory": memory} if memory else {}))

    def opening_too():
        with make() as loader:
            yield from (len(batch[keys[0]]) for batch in loader)

    if first_epoch:
        from benchmarks.workload import touch_memory

        while True:
            touch_memory()
            yield rate(opening_too())
    loader = make()
    while True:
        yield rate(len(batch[keys[0]]) for batch in loader)


def camera_pipeline(kind):
    from benchmarks.test_cameras import in_batches, pipeline, recording, samples_for

    batches = pipeline(in_batches(recording(kind, samples_for(kind, False))), "torch")
    while True:
        yield rate(len(batch["cam0"]) for batch in batches)


def fastpipe_on_video(root, batch, memory, **arguments):
    from fastpipe import ChunkLoader, LeRobotDataset

    dataset = LeRobotDataset("g1", root, return_uint8=True, **arguments)
    loader = ChunkLoader(dataset, batch, True, memory=memory)
    while True:
        yield rate(len(batch["index"]) for batch in loader)


def fastpipe_opening(source, samples):
    """Under a limit of 256 descriptors, as on macOS. The first round only imports."""
    import resource

    import h5py  # noqa: F401

    from fastpipe import ChunkDataset

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    yield 0
    while True:
        began, dataset = time.perf_counter(), ChunkDataset(source)
        assert len(dataset) == samples
        yield samples / (time.perf_counter() - began)
        del dataset  # so that the next round finds nothing parsed already
        gc.collect()
        yield 0


def tensorstore(store, keys, windows, batch, memory):
    """Index reads, with the small arrays held in RAM, at its best count of batches in flight."""
    import tensorstore

    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": memory}})
    driver = "zarr" if Path(store, ".zgroup").exists() else "zarr3"

    def opened(name):
        kvstore = {"driver": "file", "path": str(Path(store, "data", name))}
        spec = {"driver": driver, "kvstore": kvstore, "recheck_cached_data": False}
        return tensorstore.open(spec, context=context, read=True).result()

    cameras = [opened(name) for name in keys]
    small = [(opened(name).read().result(), np.arange(rows)) for name, rows in windows.items()]
    anchors, random = cameras[0].shape[0] - max([1, *windows.values()]), np.random.default_rng(0)

    def batches(in_flight):
        pending, until = deque(), time.perf_counter() + STRETCH_SECONDS
        while (goes_on := time.perf_counter() < until) or pending:
            if goes_on:
                rows = random.integers(0, anchors, batch)
                pending.append((rows, [array[rows].read() for array in cameras]))
            if len(pending) >= in_flight or not goes_on:
                rows, reads = pending.popleft()
                values = [read.result() for read in reads]
                values += [array[rows[:, None] + offsets] for array, offsets in small]
                yield len(values[0])

    return best_of((2, 8, 24), lambda in_flight: rate(batches(in_flight)))


def insitubatch(store, keys, windows, batch, memory):
    """The cameras alone, since a window is a variable for each offset there. At its best block."""
    from insitubatch import InSituDataset, obstore_store, open_geometries, split_by_chunk

    opened = obstore_store(Path(store, "data").as_uri())
    arrays = open_geometries(opened, variables=keys)
    manifest = split_by_chunk(arrays[keys[0]], fractions=(1.0, 0.0, 0.0))
    epochs = iter(range(10**6))

    def measure(block_chunks):
        dataset = InSituDataset(
            opened, manifest, geometries=arrays, batch_size=batch, block_chunks=block_chunks
        )
        dataset.set_epoch(next(epochs))
        try:
            sizes = (len(b.sample_indices) for b in dataset.train)
            return rate(sizes, 3 * STRETCH_SECONDS)
        finally:
            dataset.close()

    # It holds two blocks at a time. A shard is one chunk to it.
    array = arrays[keys[0]]
    chunk_bytes = len(keys) * array.chunks[0] * int(np.prod(array.shape[1:]))
    most = max(1, memory // (2 * chunk_bytes))
    return best_of(sorted({most, max(1, most // 4)}), measure)


def image_files(name, folder, counts=None, **settings):
    """Whole epochs of a loader in image_loaders.py, at the best of `counts` workers or threads."""
    from benchmarks import image_loaders

    make = partial(getattr(image_loaders, name), folder, **settings)
    epochs = {count: make(count) for count in counts} if counts else {None: make()}
    for epoch in epochs.values():  # workers start, and decoded_dir fills
        rate(epoch(), STRETCH_SECONDS / 4 if counts else float("inf"))
    return best_of(epochs, lambda count: rate(epochs[count]()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rates = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    for _ in sys.stdin:
        print(next(rates), flush=True)
