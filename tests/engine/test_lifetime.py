"""Errors, interruptions and exits."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from fastpipe import ChunkLoader, GPUPrefetcher, StoreError
from fastpipe.device.buffers import BufferPool
from fastpipe.engine import planner, workers
from fastpipe.engine.workers import Workers
from fastpipe.formats import reading
from tests.datasets.stores import numbered, write_store
from tests.processes import open_files

pytestmark = pytest.mark.filterwarnings("ignore:.*To be faster")
WIDTH = 8192  # so that batches are recycled, and gathered on the threads


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "s", {"x": numbered(400, WIDTH)}, 10)


def streaming(store, shuffle=True, **arguments):
    return ChunkLoader(store, 8, shuffle, seed=0, keys="x", memory=100 * 4 * WIDTH, **arguments)


def assert_epoch_is_right(loader):
    order = list(loader.sampler)
    assert torch.equal(torch.cat(list(loader)), torch.from_numpy(numbered(400, WIDTH))[order])


@pytest.mark.parametrize("threads", [0, 1, 4])
@pytest.mark.parametrize("memory", ["1GiB", "3MiB"])
def test_a_bad_chunk_fails_its_own_batch_and_is_never_cached(store, threads, memory):
    chunk = store / "x" / "25.0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:-9])
    loader, delivered = ChunkLoader(store, 8, keys="x", threads=threads, memory=memory), []
    for _ in range(2):
        delivered.clear()
        with pytest.raises(StoreError, match=r"chunk 25\.0"):
            delivered.extend(loader)
        assert len(delivered) == 250 // 8
    chunk.write_bytes(whole)
    assert_epoch_is_right(loader)


def test_the_order_is_the_same_on_any_thread_count(store):
    epochs = [torch.cat(list(streaming(store, threads=threads))) for threads in (0, 1, 5)]
    assert torch.equal(epochs[0], epochs[1]) and torch.equal(epochs[0], epochs[2])


def test_a_slice_of_a_dropped_batch_keeps_its_values(store):
    loader = streaming(store)
    order = list(loader.sampler)
    kept = [batch[3].numpy()[100:102] for batch in loader]
    assert [int(part[0]) for part in kept] == order[3::8]


def test_batch_memory_is_reused_only_once_dropped():
    pool = BufferPool()
    first = pool.empty((2**18,), torch.uint8)
    address, alias = first.data_ptr(), first[5:]
    del first
    second = pool.empty((2**18,), torch.uint8)
    assert second.data_ptr() != address
    del alias
    assert pool.empty((2**18,), torch.uint8).data_ptr() == address


def test_batches_are_gathered_into_the_memory_that_is_offered(store):
    offered = []

    def allocate(shape, dtype):
        offered.append(torch.empty(shape, dtype=dtype))
        return offered[-1]

    loader = ChunkLoader(store, 8, windows={"x": [0, 1]}, pad=True, with_index=True)
    _, batch = next(loader.open_pass(allocate))
    assert all(any(value is tensor for tensor in offered) for value in batch.values())
    assert batch["x"][:, :, 0].tolist() == [[row, row + 1] for row in range(8)]


def test_pin_memory_pins_where_it_can(store):
    batch = next(iter(streaming(store, pin_memory=True)))
    assert batch.is_pinned() == torch.cuda.is_available()


def test_abandoned_iterators_leave_threads_and_files_flat(store):
    loader = streaming(store, False, threads=3)
    gc.collect()
    threads, files = threading.active_count(), open_files()
    for _ in range(200):
        next(iter(loader))
    assert threading.active_count() <= threads and open_files() <= files
    assert_epoch_is_right(loader)


def test_an_interruption_while_planning_leaves_no_false_entry(store, monkeypatch):
    loader, calls, make_jobs = streaming(store), iter(range(10**6)), planner.make_jobs

    def interrupted(*arguments):
        if next(calls) == 3:  # the bands are in the table by now, but will never be loaded
            raise KeyboardInterrupt
        return make_jobs(*arguments)

    monkeypatch.setattr(planner, "make_jobs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert_epoch_is_right(loader)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["Ctrl-C", "close"])
def test_a_waiting_consumer_can_be_stopped(store, monkeypatch, request, ending):
    loader, once = streaming(store, threads=2), threading.Lock()

    def slow(*arguments):
        if once.acquire(blocking=False):
            time.sleep(0.1)
            if ending == "close":
                threading.Thread(target=loader.close).start()
            else:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
        reading.carry_out(*arguments)

    monkeypatch.setattr(workers, "carry_out", slow)
    # A shell's background job starts with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with pytest.raises(StopIteration if ending == "close" else KeyboardInterrupt):
        next(iter(loader))
    assert_epoch_is_right(loader)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_a_loader_that_was_running(store):
    loader = streaming(store)
    batches = iter(loader)
    next(batches)

    def in_child():
        assert sorted(row for batch in loader for row in batch.numpy()[:, 0]) == list(range(400))

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert len(list(batches)) == 49


def test_a_process_that_exits_mid_epoch_says_nothing(store):
    program = (
        "import sys, fastpipe\n"
        "batches = iter(fastpipe.ChunkLoader(sys.argv[1], 8, True, threads=4))\n"
        "ahead = iter(fastpipe.GPUPrefetcher(fastpipe.ChunkLoader(sys.argv[1], 8, True)))\n"
        "next(batches), next(ahead)\n"
    )
    ended = subprocess.run([sys.executable, "-c", program, store], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


@pytest.mark.timeout(30)
def test_close_from_a_signal_handler_that_interrupts_the_lock(store, monkeypatch):
    loader, wake, calls = streaming(store, threads=2), Workers._start_tasks, iter(range(10**6))

    def interrupted(running):
        if threading.current_thread() is main and next(calls) == 12:
            loader.close()
        wake(running)

    main = threading.current_thread()
    monkeypatch.setattr(Workers, "_start_tasks", interrupted)
    assert len(list(loader)) < len(loader)
    assert_epoch_is_right(loader)


def test_closing_a_wrapped_loader_stops_its_threads(store):
    gc.collect()
    before, loader = set(threading.enumerate()), streaming(store, threads=2)
    batches = iter(GPUPrefetcher(loader, "cpu"))
    next(batches)
    loader.close()
    assert "fastpipe-reader" not in {thread.name for thread in set(threading.enumerate()) - before}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("interrupted", ["closing a pass", "taking over from it"])
def test_ctrl_c_while_threads_stop_spoils_no_pass(store, monkeypatch, request, interrupted):
    loader, entered = streaming(store, False, threads=2), threading.Event()
    main, finished = threading.current_thread(), threading.Event()

    def slow(takes, loads, stop, fetched):
        # By band, since threads may start in any order, and the first batch must not wait here.
        if entered.is_set() or 2 not in loads[0].runs[:, 1]:
            reading.carry_out(takes, loads, stop, fetched)
            return
        entered.set()
        while not stop[0]:
            time.sleep(0.01)
        time.sleep(0.05)
        signal.pthread_kill(main.ident, signal.SIGINT)
        time.sleep(0.3)
        for load in loads:  # a band that was under way is written to its end
            load.out[load.runs[:, 4:5] + range(10)] = -1
        finished.set()

    monkeypatch.setattr(workers, "carry_out", slow)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    first = iter(loader)
    batches = [next(first)]
    assert entered.wait(30)
    with pytest.raises(KeyboardInterrupt):
        first.close() if interrupted == "closing a pass" else next(iter(loader))
    if interrupted == "closing a pass":
        first = iter(loader)
        batches = [next(first)]
    assert finished.wait(30)
    assert torch.equal(torch.cat([*batches, *first]), torch.from_numpy(numbered(400, WIDTH)))


@pytest.mark.usefixtures("traceable")
def test_long_windows_of_thin_rows_are_not_planned_far_ahead(tmp_path):
    store = write_store(tmp_path / "s", {"x": numbered(400_000, 1)}, 16384)
    loader = ChunkLoader(store, 256, True, memory="1MiB", threads=2, windows={"x": range(512)})
    tracemalloc.start()
    try:
        assert sum(1 for _ in islice(loader, 12)) == 12
        assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_a_closed_loaders_memory_goes_back_to_the_system(store):
    def is_mapped(address):
        spans = (line.split()[0].split("-") for line in maps.read_text().splitlines())
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)

    maps = Path("/proc/self/maps")
    np.empty(30 * 2**20, np.uint8)  # freeing this makes malloc keep blocks up to that size
    loader = ChunkLoader(store, 64, True, threads=0)
    batch = next(iter(loader))["x"]
    addresses = [batch.data_ptr(), loader._engine.get(None).caches[0].arenas[0].ctypes.data]
    assert all(map(is_mapped, addresses))
    del batch
    loader.close()
    gc.collect()
    assert not any(map(is_mapped, addresses))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_cannot_change_the_parents_batch(store):
    batch = next(iter(ChunkLoader(store, 64)))["x"].numpy()
    child = multiprocessing.get_context("fork").Process(target=batch.fill, args=(7,))
    child.start()
    child.join()
    assert child.exitcode == 0
    np.testing.assert_array_equal(batch, numbered(400, WIDTH)[:64])


def test_a_kept_value_holds_only_its_own_memory(tmp_path):
    store = write_store(tmp_path / "s", {"x": numbered(400, WIDTH), "y": numbered(400, 1)}, 10)
    loader, labels, addresses = ChunkLoader(store, 8, threads=2), [], set()
    for batch in loader:
        assert all(value.untyped_storage().nbytes() == value.nbytes for value in batch.values())
        labels.append(batch["y"])
        addresses.add(batch["x"].data_ptr())
    assert torch.cat(labels)[:, 0].tolist() == list(range(400))
    assert len(addresses) <= 14


@pytest.mark.parametrize("memory", ["1GiB", "3MiB"])
@pytest.mark.parametrize("batch", [29, 30])
def test_batches_gathered_with_a_faulty_one_are_still_delivered(tmp_path, memory, batch):
    store = write_store(tmp_path / "s", {"x": numbered(400, WIDTH)}, 1)
    loader, delivered = ChunkLoader(store, 8, True, seed=0, keys="x", memory=memory), []
    order = list(loader.sampler)
    (store / "x" / f"{order[8 * batch + 3]}.0").write_bytes(b"damaged")
    with pytest.raises(StoreError):
        delivered.extend(loader)
    assert torch.cat(delivered)[:, 0].tolist() == order[: 8 * batch]
