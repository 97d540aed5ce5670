"""ZarrChunkLoader alone, on five camera layouts, beside its peers and the decode floor."""

from contextlib import closing
from functools import partial
from itertools import islice

import pytest

from benchmarks.peers import Floor, InAnotherProcess, tensorstore_batches
from benchmarks.workload import (
    BATCH,
    FRAMES,
    FULL_FRAMES,
    LAYOUTS,
    MEMORY,
    drain,
    in_alternate_rounds,
    record,
    robot_dataset,
    robot_store,
    seconds,
    unpadded_dataset,
)
from fastpipe import ZarrChunkLoader
from fastpipe.cli.timing.measure import MemoryWatch
from fastpipe.cli.timing.naive import NaiveDataset, naive_loader, worker_counts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", params=LAYOUTS)
def case(request, store_folder, full_size):
    frames = FULL_FRAMES if full_size else FRAMES
    store = robot_store(store_folder, request.param, frames)
    Floor(store)()  # into the page cache
    return LAYOUTS[request.param][0], store, frames


def timed_stretch(batches, warm_up, at_least, multiple):
    """A baseline's epoch takes minutes, so it is timed over a stretch: a function, and its size."""
    drain(islice(batches, warm_up))
    each = seconds(lambda: drain(islice(batches, multiple)))
    count = multiple * max(1, min(round(at_least / each), 40 // multiple))
    return (lambda: drain(islice(batches, count))), count * BATCH


def best_stretch(settings, open_batches, warm_up, multiple):
    """The setting under which a trial stretch runs fastest."""
    rates = {}
    for setting in settings:
        with closing(open_batches(setting)) as batches:
            run, samples = timed_stretch(batches, warm_up(setting), 0.7, multiple(setting))
            rates[setting] = samples / seconds(run)
    return max(rates, key=rates.get)


def naive_batches(store, workers):
    loader = naive_loader(NaiveDataset(store, unpadded_dataset(store)), BATCH, workers)
    while True:
        yield from loader


def run_baseline(benchmark, case, label, settings, open_batches, multiple):
    best = best_stretch(settings, open_batches, multiple, multiple)
    with closing(open_batches(best)) as batches:
        run, samples = timed_stretch(batches, multiple(best), 1.0, multiple(best))
        benchmark.pedantic(run, rounds=3)
    record(benchmark, case[0], label.format(best), samples, peer=True)


def test_naive(benchmark, case):
    batches = partial(naive_batches, case[1])
    label = "naive DataLoader, {} workers (its best)"
    run_baseline(benchmark, case, label, worker_counts(), batches, lambda workers: workers or 1)


def test_zarrs(benchmark, case):
    """The naive Dataset again, with zarr-python's codec pipeline swapped for the Rust one."""
    pytest.importorskip("zarrs")
    import zarr

    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        label = "the same with zarrs, {} workers (its best)"
        # Workers come first: zarrs's threads do not survive a fork once this process has any.
        counts = [count for count in worker_counts() if count]
        run_baseline(benchmark, case, label, counts, partial(naive_batches, case[1]), int)


def test_tensorstore(benchmark, case):
    """In a process of its own, since tensorstore's threads forbid the forks that others need."""
    pytest.importorskip("tensorstore")
    store = case[1]
    with InAnotherProcess(
        tensorstore_batches, store, unpadded_dataset(store), BATCH, MEMORY
    ) as peer:
        # The warm-up fills its cache.
        rates = {}
        for in_flight in (2, 8):
            run, samples = timed_stretch(peer.restart(in_flight), 2 * in_flight, 0.7, in_flight)
            rates[in_flight] = samples / seconds(run)
        best = max(rates, key=rates.get)
        run, samples = timed_stretch(peer.restart(best), max(2 * best, 8), 1.5, best)
        benchmark.pedantic(run, rounds=3)
    label = f"tensorstore, {best} batches in flight (its best)"
    record(benchmark, case[0], label, samples, peer=True)


def test_ours_first_epoch(benchmark, case):
    title, store, frames = case

    def first_epoch():
        with ZarrChunkLoader(robot_dataset(store), BATCH, shuffle=True, memory=MEMORY) as loader:
            drain(loader)

    benchmark.pedantic(first_epoch, rounds=5)
    record(benchmark, title, "ZarrChunkLoader, opening and first epoch", frames)


def test_ours_later_epochs(benchmark, case):
    title, store, frames = case
    loader = ZarrChunkLoader(robot_dataset(store), BATCH, shuffle=True, memory=MEMORY)
    with loader:
        with MemoryWatch() as memory:
            drain(loader), drain(loader)
        in_alternate_rounds(benchmark, partial(drain, loader), {"floor": Floor(store)}, rounds=9)
    note = f"memory grew by {memory.peak_bytes / 2**20:.0f} MiB"
    record(benchmark, title, "ZarrChunkLoader, later epochs", frames, note=note)


def test_floor(benchmark, case):
    title, store, frames = case
    benchmark.pedantic(Floor(store), rounds=5, warmup_rounds=1)
    record(benchmark, title, "decode floor, no batches", frames, peer=True)
