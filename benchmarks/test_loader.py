"""Zarr.

A four-camera sample is four noisy 128x128 frames, a state and 50 actions, in shuffled batches of
32. The store has 7,600 frames, 1.5 GB decoded, in the page cache. `memory` is 512 MiB, or a
twentieth of the data where a chunk is one frame. The 60,000 small images come in batches of 256.

The DataLoader's Dataset indexes `array[i]`. tensorstore makes batched index reads with the same
cache budget. Both shuffle exactly, as `shuffle=True` does. insitubatch shuffles within blocks that
are sized to `memory`, so its like is `shuffle="chunks"`.
Decoding alone reads and decodes each chunk once in the native core, and makes no batches. Ours is
timed over whole epochs, and the slower ones over stretches of some seconds.

A step of tiny operations lets go of the GIL thousands of times, so it is the one that a loader's
threads disturb most. Its waiting is the time in `next()`, and the time that it is blocked besides.
Time in Python is all CPU time outside calls to the native core, and stands for time with the GIL.
"""

import statistics
import time
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import islice

import pytest
import torch

from benchmarks.peers import (
    CAMERAS,
    INSITUBATCH_PYTHON,
    RELEASED,
    Floor,
    contender,
    in_this_process,
)
from benchmarks.report import noise_of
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
NAIVE, TENSORSTORE, INSITUBATCH = "the DataLoader", "tensorstore", "insitubatch, cameras alone"
NAIVE_RATES = {}
# (ours, theirs): the least ratio. Equal loaders differ by a few percent from run to run.
SAME = 0.95
TARGETS = {(CHUNKS, OLD): SAME, (DEFAULT, OLD_DEFAULT): SAME, (WEIGHTED, EXACT): 0.8}
TARGETS |= {(EXACT, NAIVE): 20, (EXACT, TENSORSTORE): 1, (FIRST, EXACT): 0.8, (CHUNKS, FLOOR): 0.6}
TARGETS |= {(EXACT, OLD): 0.8}
# By layout, the rows besides those of the DataLoader, tensorstore, the exact shuffle and the floor.
# With one frame a chunk, "chunks" is the exact shuffle.
MORE_ROWS = {
    "lz4-40": {FIRST, CHUNKS, OLD},
    "blosc-zstd-100": {INSITUBATCH, CHUNKS},
    "zstd-40": {INSITUBATCH, FIRST, WEIGHTED, CHUNKS},
    "zstd-1": {FIRST},
    "sharded": {CHUNKS},
    "small": {DEFAULT, OLD_DEFAULT},
}


def only(*layouts):
    return pytest.mark.parametrize("case", layouts, indirect=True)


@pytest.fixture(scope="module")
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


@only(*MORE_ROWS)
def test_naive(benchmark, case):
    run_naive(benchmark, case, "DataLoader over zarr, {} workers (its best)", worker_counts())


@only("zstd-40", "sharded")
def test_zarrs(benchmark, case):
    """The naive Dataset again, with zarr-python's codec pipeline swapped for the Rust one."""
    pytest.importorskip("zarrs")
    import zarr

    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        # Only with workers: zarrs's threads do not survive a fork once this process has any.
        label = "the same with zarrs, {} workers (its best)"
        run_naive(benchmark, case, label, [count for count in worker_counts() if count])


@only(*MORE_ROWS)
def test_peers_and_ours(benchmark, case):
    layout, title, settings = case
    wanted = MORE_ROWS[layout] | {TENSORSTORE, EXACT}
    peers = {}
    if find_spec("tensorstore"):
        peers[TENSORSTORE] = contender("tensorstore", settings)
    if INSITUBATCH_PYTHON.exists():
        peers[INSITUBATCH] = contender("insitubatch", settings, python=INSITUBATCH_PYTHON)
    changes = {FIRST: {"first_epoch": True}, EXACT: {}, WEIGHTED: {"weighted": True}}
    changes |= {CHUNKS: {"shuffle": "chunks"}, DEFAULT: {"memory": None}}
    ours = {label: in_this_process("fastpipe", settings | own) for label, own in changes.items()}
    old = {
        label: contender("fastpipe", settings | own, package=RELEASED)
        for label, own in {OLD: {}, OLD_DEFAULT: {"memory": None}}.items()
        if RELEASED.exists()
    }
    with ExitStack() as stack:
        contenders = {
            label: stack.enter_context(start)
            for label, start in (peers | ours | old).items()
            if label in wanted
        }
        contenders[FLOOR] = Floor(settings["store"], settings["keys"]).rate
        # A peer's one round is the best of its trials. Short epochs vary most, and cost least.
        rounds = dict.fromkeys(contenders, 8 if layout == "lz4-40" else 3) | dict.fromkeys(peers, 0)
        rounds |= dict.fromkeys([DEFAULT, OLD_DEFAULT], 8)
        rates = race(benchmark, title, contenders, rounds, ours, old)
    targets = {pair: least for pair, least in TARGETS.items() if pair[0] in rates}
    check_targets(rates | {NAIVE: NAIVE_RATES.get(title, 1)}, targets)


@only("zstd-40", "zstd-1")
def test_slowing_of_a_step_of_tiny_operations(benchmark, case):
    """Short stretches with and without batches alternate, so that drift falls on both."""
    threads, value, alone, fed = torch.get_num_threads(), torch.ones(16), [], []
    steps, fed_steps = 10, 8  # the threads finish their work during the last two

    def stretch(count):
        """The time taken, and the part of it that the steps did not get to use."""
        began, working = time.perf_counter(), 0
        for number in range(steps):
            if number < count:
                next(batches)
            result, working = value, working - time.thread_time()
            for _ in range(3000):
                result = (result * 1.0).relu()
            working += time.thread_time()
        taken = time.perf_counter() - began
        return taken, taken - working

    def both():
        alone.append(stretch(0))
        fed.append(stretch(fed_steps))

    torch.set_num_threads(1)
    with make_loader(**case[2]) as loader, closing(cycle(loader)) as batches:
        drain(islice(batches, len(loader)))
        stretch(steps)
        benchmark.pedantic(both, rounds=24)
    torch.set_num_threads(threads)
    step = statistics.median(taken for taken, _ in alone) / steps
    ratios = [own[0] / other[0] for own, other in zip(fed, alone, strict=True)]
    slowing = (statistics.mean(ratios) - 1) * steps / fed_steps
    noise = noise_of(ratios) * steps / fed_steps
    waiting = (sum(own[1] for own in fed) - sum(own[1] for own in alone)) / len(fed) / fed_steps
    columns = {
        "Step alone": f"{1e3 * step:.1f} ms",
        "Waiting for each batch": f"{1e3 * waiting:.2f} ms, or {waiting / step:.1%}",
        "Slower by": f"{slowing:.0%} ± {noise:.0%}"
        if abs(slowing) > noise
        else f"less than the noise, which is {noise:.0%}",
    }
    record(benchmark, "A step of 6,000 tiny operations", case[1], columns=columns, timed=False)
    assert max(waiting / step, slowing - noise) < 0.05


@only("lz4-40", "zstd-40", "zstd-1")
def test_time_holding_the_gil(benchmark, case, monkeypatch):
    run, inside = calls.core.run, []

    def timed(*arguments):
        began = time.thread_time()
        flags = run(*arguments)
        inside.append(time.thread_time() - began)
        return flags

    monkeypatch.setattr(calls.core, "run", timed)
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
    assert total / outside >= (16 if case[0] == "lz4-40" else 32)
