"""Zarr.

A four-camera sample is four noisy 128x128 frames, a state and 50 actions, in shuffled batches of
32. The store has 7,600 frames, 1.5 GB decoded, in the page cache. `memory` is 512 MiB, or a
twentieth of the data where a chunk is one frame. The 60,000 small images come in batches of 256.

The DataLoader's Dataset indexes `array[i]`. tensorstore makes batched index reads with the same
cache budget. Both shuffle exactly, as `shuffle=True` does. insitubatch shuffles within blocks that
are sized to `memory`, so its like is `shuffle="chunks"`. Default `memory` holds all of this data.
Decoding alone reads and decodes each chunk once in the native core, and makes no batches. Ours is
timed over whole epochs, and the slower ones over stretches of some seconds.
"""

import statistics
import time
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import islice

import pytest
import torch

from benchmarks.peers import CAMERAS, INSITUBATCH_PYTHON, RELEASED, Floor, contender
from benchmarks.workload import (
    BATCH,
    FRAME_BYTES,
    FRAMES,
    FULL_FRAMES,
    LAYOUTS,
    MEMORY,
    SMALL_IMAGES,
    check_targets,
    drain,
    race,
    record,
    robot_store,
    seconds,
    small_image_store,
    unpadded_dataset,
)
from fastpipe import ChunkDataset, ChunkLoader, cycle
from fastpipe.native import calls
from fastpipe.selfcheck.timing.naive import NaiveDataset, loader_with_workers, worker_counts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXACT, FIRST = "shuffle=True, later epochs", "shuffle=True, opening and first epoch"
CHUNKS, WEIGHTED = 'shuffle="chunks", later epochs', "WeightedRandomSampler, later epochs"
DEFAULT, FLOOR = "shuffle=True, default memory, later epochs", "decoding alone"
OLD, OLD_DEFAULT = "the last release", "the last release, default memory"
NAIVE, TENSORSTORE = "the DataLoader", "tensorstore"
NAIVE_RATES = {}
# (ours, theirs): the least ratio. Equal loaders differ by a few percent from run to run.
SAME = 0.95
COMMON = {(CHUNKS, OLD): SAME, (DEFAULT, OLD_DEFAULT): SAME, (WEIGHTED, EXACT): 0.8}
COMMON |= {(EXACT, NAIVE): 20, (EXACT, TENSORSTORE): 1}
AGAINST_OLD = {"lz4-40": 0.8, "blosc-zstd-100": 0.5, "zstd-40": 0.5, "zstd-1": SAME}
AGAINST_OLD |= {"sharded": 0.5, "small": SAME}
TARGETS = {layout: COMMON | {(EXACT, OLD): least} for layout, least in AGAINST_OLD.items()}


@pytest.fixture(scope="module", params=TARGETS)
def case(request, store_folder, full_size):
    """The layout's name and title, and the settings of a contender."""
    if request.param == "small":
        title = "32x32 images: Zarr v3, zstd, 1 image a chunk"
        settings = {"keys": ["image"], "windows": {}, "batch": 256}
        store, memory = small_image_store(store_folder), SMALL_IMAGES * 32 * 32 * 3 // 20
    else:
        title = f"Four cameras: Zarr {LAYOUTS[request.param][0]}"
        frames = FULL_FRAMES if full_size else FRAMES
        settings = {"keys": CAMERAS, "windows": {"action": 50}, "batch": BATCH}
        store = robot_store(store_folder, request.param, frames)
        memory = frames * FRAME_BYTES // 20 if request.param == "zstd-1" else MEMORY
    Floor(store, settings["keys"])()  # into the page cache
    return request.param, title, {"store": str(store), "memory": memory, **settings}


def make_loader(store, keys, windows, batch, memory):
    offsets = {name: range(rows) for name, rows in windows.items()}
    return ChunkLoader(store, batch, True, memory=memory, windows=offsets, pad=True)


def run_naive(benchmark, case, label, counts):
    """An epoch would take minutes, so it is timed over a stretch, at its best worker count."""
    _, title, settings = case
    store, size = settings["store"], settings["batch"]
    like = unpadded_dataset(store) if settings["windows"] else ChunkDataset(store)
    rates = {}

    def try_each():
        for workers in counts:
            loader = loader_with_workers(NaiveDataset(like), size, True, workers, pins=False)
            with closing(cycle(loader)) as batches:
                each = max(1, workers)
                drain(islice(batches, each))
                began, count = time.perf_counter(), 0
                while time.perf_counter() - began < 1:
                    drain(islice(batches, each))
                    count += each
                rates[workers] = count * size / (time.perf_counter() - began)

    benchmark.pedantic(try_each, rounds=1)
    best = max(rates, key=rates.get)
    NAIVE_RATES.setdefault(title, rates[best])
    record(
        benchmark,
        title,
        label,
        rows=[{"label": label.format(best), "rate": rates[best], "peer": True}],
    )


def test_naive(benchmark, case):
    run_naive(benchmark, case, "DataLoader over zarr, {} workers (its best)", worker_counts())


def test_zarrs(benchmark, case):
    """The naive Dataset again, with zarr-python's codec pipeline swapped for the Rust one."""
    pytest.importorskip("zarrs")
    import zarr

    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        # Only with workers: zarrs's threads do not survive a fork once this process has any.
        label = "the same with zarrs, {} workers (its best)"
        run_naive(benchmark, case, label, [count for count in worker_counts() if count])


def test_peers_and_ours(benchmark, case):
    layout, title, settings = case
    with ExitStack() as stack:

        def start(name, more=(), **where):
            return stack.enter_context(contender(name, {**settings, **dict(more)}, **where))

        peers = {}
        if find_spec("tensorstore"):
            peers[TENSORSTORE] = start("tensorstore")
        if INSITUBATCH_PYTHON.exists():
            peers["insitubatch, cameras alone"] = start("insitubatch", python=INSITUBATCH_PYTHON)
        ours = {
            FIRST: start("fastpipe", {"first_epoch": True}),
            EXACT: start("fastpipe"),
            WEIGHTED: start("fastpipe", {"weighted": True}),
            CHUNKS: start("fastpipe", {"shuffle": "chunks"}),
            DEFAULT: start("fastpipe", {"memory": None}),
        }
        others = {FLOOR: Floor(settings["store"], settings["keys"]).rate}
        if RELEASED.exists():
            others[OLD] = start("fastpipe", package=RELEASED)
            others[OLD_DEFAULT] = start("fastpipe", {"memory": None}, package=RELEASED)
        rounds = dict.fromkeys(peers, 1) | dict.fromkeys(ours | others, 5)
        rates = race(benchmark, title, peers | ours | others, rounds, ours, [OLD, OLD_DEFAULT])
    check_targets(rates | {NAIVE: NAIVE_RATES.get(title, 1)}, TARGETS[layout])


def test_slowing_of_a_step_of_tiny_operations(benchmark, case):
    """Stretches with and without the loader alternate, so that drift falls on both."""
    threads, value, alone, fed = torch.get_num_threads(), torch.ones(16), [], []

    def step():
        result = value
        for _ in range(3000):
            result = (result * 1.0).relu()

    def stretches():
        time.sleep(0.05)  # the loader's read-ahead comes to rest
        alone.append(seconds(lambda: [step() for _ in range(20)]) / 20)
        fed.append(seconds(lambda: [step() for _ in islice(batches, 20)]) / 20)

    torch.set_num_threads(1)
    with make_loader(**case[2]) as loader:
        batches = iter(loader)
        drain(islice(batches, 20))
        benchmark.pedantic(stretches, rounds=7)
    torch.set_num_threads(threads)
    slowing = statistics.median(fed) / statistics.median(alone) - 1
    columns = {
        "Step alone": f"{1e3 * statistics.median(alone):.1f} ms",
        "With its batch": f"{1e3 * statistics.median(fed):.1f} ms",
        "Slower by": f"{slowing:.0%}",
    }
    record(benchmark, "A step of 6,000 tiny operations", case[1], columns=columns, timed=False)
    assert slowing < 0.10


def test_time_holding_the_gil(benchmark, case, monkeypatch):
    """All CPU time outside the native core is counted, so the true limit is no lower."""
    core, inside = calls.core, []

    class Timed:
        describe, new_scratch, link_codec = core.describe, core.new_scratch, core.link_codec
        peek, decode = core.peek, core.decode

        def run(*arguments):
            began = time.thread_time()
            flags = core.run(*arguments)
            inside.append(time.thread_time() - began)
            return flags

    monkeypatch.setattr(calls, "core", Timed)
    with make_loader(**case[2]) as loader:
        drain(loader)
        inside.clear()
        began = time.process_time()
        benchmark.pedantic(drain, (loader,), rounds=1)
        total = time.process_time() - began
    outside = total - sum(inside)
    columns = {
        "CPU for a batch": f"{1e3 * total / len(loader):.2f} ms",
        "Of that, in Python": f"{1e3 * outside / len(loader):.2f} ms",
        "Cores that it could keep busy": f"{total / outside:.0f}",
    }
    record(benchmark, "Time holding the GIL", case[1], columns=columns, timed=False)
    assert total / outside >= 32
