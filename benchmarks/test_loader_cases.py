"""Other cases on Zarr.

These use the four-camera store of the first section, in its LZ4 layout.
"""

import gc
import json
import os
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import pytest
import torch
import zarr

from benchmarks.peers import CAMERAS, Floor
from benchmarks.workload import (
    BATCH,
    FRAME_BYTES,
    FRAMES,
    FULL_FRAMES,
    MEMORY,
    drain,
    record,
    robot_dataset,
    robot_store,
    unpadded_dataset,
)
from fastpipe import ChunkLoader, cycle
from fastpipe.selfcheck.timing.measure import MemoryWatch
from fastpipe.selfcheck.timing.naive import NaiveDataset, loader_with_workers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def store(store_folder):
    path = robot_store(store_folder, "lz4-40", FRAMES)
    Floor(path)()
    return path


@pytest.mark.parametrize("ours", [False, True])
def test_batch_2_unshuffled(benchmark, store, ours):
    dataset = unpadded_dataset(store)
    if ours:
        loader, count = ChunkLoader(dataset, 2, memory=MEMORY), len(dataset) // 2
    else:
        loader, count = loader_with_workers(NaiveDataset(dataset), 2, False, 8, pins=False), 96
    batches = iter(cycle(loader))
    benchmark.pedantic(lambda: drain(islice(batches, count)), rounds=3, warmup_rounds=1)
    label = "ChunkLoader" if ours else "naive DataLoader, 8 persistent workers"
    record(benchmark, "Batch 2, unshuffled (lz4, 40 frames)", label, 2 * count)


@pytest.mark.parametrize("ours", [False, True])
def test_data_that_fits(benchmark, store, ours):
    dataset = unpadded_dataset(store)
    if ours:
        loader = ChunkLoader(dataset, BATCH, shuffle=True)
    else:
        group = zarr.open_group(str(store / "data"), mode="r")
        arrays = {name: group[name][:] for name in [*CAMERAS, "state", "action"]}
        anchors = dataset.index.locate(np.arange(len(dataset))).rows

    def from_numpy_arrays():
        order = np.random.default_rng(0).permutation(anchors)
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            window = rows[:, None] + np.arange(50)
            yield {
                n: torch.from_numpy(a[window if n == "action" else rows]) for n, a in arrays.items()
            }

    benchmark.pedantic(
        lambda: drain(loader if ours else from_numpy_arrays()), rounds=5, warmup_rounds=1
    )
    label = "ChunkLoader, later epochs" if ours else "indexing numpy arrays in RAM"
    record(benchmark, "Data that fits the budget", label, len(dataset))


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the page cache here")
@pytest.mark.parametrize("ours", [False, True])
def test_cold_page_cache(benchmark, store, ours):
    floor = Floor(store)

    def drop_pages():
        for path in floor.files:
            file = os.open(path, os.O_RDONLY)
            os.fsync(file)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(file)

    with ChunkLoader(robot_dataset(store), BATCH, shuffle=True, memory=MEMORY) as loader:
        benchmark.pedantic((lambda: drain(loader)) if ours else floor, setup=drop_pages, rounds=3)
    label = "ChunkLoader" if ours else "decode floor, no batches"
    record(benchmark, "Cold page cache (lz4, 40 frames)", label, FRAMES)


@pytest.mark.parametrize("copies", [1, 10])
def test_ten_times_the_data(benchmark, store, copies):
    """The store joined to itself, so that all of it is still in the page cache."""
    gc.collect()  # or an earlier loader's cache would be freed while this one is watched
    loader = ChunkLoader(robot_dataset([store] * copies), BATCH, shuffle=True, memory=MEMORY)
    with MemoryWatch() as memory, loader:
        benchmark.pedantic(drain, (loader,), rounds=3 if copies == 1 else 1, warmup_rounds=1)
    note = f"memory grew by {memory.peak_bytes / 2**20:.0f} MiB"
    label = f"{copies * 1.5:g} GB"
    record(benchmark, "More data, 512 MiB (lz4, 40 frames)", label, copies * FRAMES, note=note)
    assert memory.peak_bytes < 1.1 * MEMORY + 14 * BATCH * FRAME_BYTES


FIRST_BATCH = """
import json, sys, time, warnings
from fastpipe import ChunkLoader
from fastpipe.selfcheck.timing.measure import MemoryWatch
warnings.simplefilter("ignore")
with MemoryWatch() as memory:
    began = time.perf_counter()
    batches = iter(ChunkLoader(sys.argv[1], 32, shuffle=True))
    next(batches)
    seconds = time.perf_counter() - began
print(json.dumps([seconds, memory.peak_bytes]))
"""


@pytest.mark.parametrize("chunk", [1, 10_000])
def test_first_batch_of_a_billion_rows(benchmark, tmp_path, chunk):
    """In a new process, so that its memory is its own. The chunks are absent: all fill value."""
    zarr.open_array(
        str(tmp_path / "x"), mode="w", shape=(10**9, 14), chunks=(chunk, 14), dtype="f4"
    )
    command = [sys.executable, "-c", FIRST_BATCH, str(tmp_path / "x")]
    output = benchmark.pedantic(subprocess.check_output, (command,), rounds=1)
    seconds, peak = json.loads(output)
    columns = {"First batch": f"{seconds:.2f} s", "Memory": f"{peak / 2**20:.0f} MiB"}
    record(
        benchmark,
        "A billion rows whose chunks are absent, which times the planning",
        f"{chunk:,} a chunk",
        columns=columns,
        timed=False,
    )
    assert seconds < 2


@pytest.mark.parametrize("memory", ["2GiB", "10GiB"])
def test_full_size(benchmark, store_folder, full_size, memory):
    if not full_size:
        pytest.skip("needs --full-size")
    path = robot_store(store_folder, "zstd-40", FULL_FRAMES)
    Floor(path)()
    with MemoryWatch() as watch:
        began = time.perf_counter()
        with ChunkLoader(robot_dataset(path), BATCH, shuffle=True, memory=memory) as loader:
            batches = iter(loader)
            next(batches)
            first_batch = time.perf_counter() - began
            drain(batches)
            first_epoch = time.perf_counter() - began
            benchmark.pedantic(drain, (loader,), rounds=2)
    columns = {
        "First epoch": f"{FULL_FRAMES / first_epoch:,.0f} samples/s",
        "First batch": f"{first_batch:.2f} s",
        "Memory": f"{watch.peak_bytes / 2**30:.2f} GiB",
    }
    record(
        benchmark, "50,000 frames, 9.8 GB (zstd, 40 frames)", memory, FULL_FRAMES, columns=columns
    )
