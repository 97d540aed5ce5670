import gc
import itertools
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from fastpipe import GPUPrefetcher, PreloadedLoader, cycle
from fastpipe.loaders.wrappers import ahead
from tests.device.support import background_threads, eventually


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(background_threads())
    yield
    assert eventually(lambda: set(background_threads()) <= before)


def on_cpu(loader, **options):
    return GPUPrefetcher(loader, "cpu", **options)


class Counting:
    def __init__(self, length=100):
        self.length, self.fetched, self.open_passes = length, 0, 0

    def __iter__(self):
        self.open_passes += 1
        try:
            for n in range(self.length):
                self.fetched += 1
                yield torch.tensor(n)
        finally:
            self.open_passes -= 1


@pytest.mark.parametrize("workers", [0, 1])
def test_yields_what_a_dataloader_yields_every_epoch(workers):
    plain = DataLoader(TensorDataset(torch.arange(10)), batch_size=4, num_workers=workers)
    loader = on_cpu(plain)
    for _ in range(2):
        assert [x.tolist() for (x,) in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert (len(loader), loader.batch_size) == (3, 4)
    assert loader.dataset is plain.dataset and loader.sampler is plain.sampler


def test_moves_every_kind_of_leaf():
    batch = {
        "array": np.arange(4, dtype=">i2")[::-1],
        "packed": pack_sequence([torch.ones(2), torch.ones(1)]),
        "rest": ("a", b"b", None, 3, np.array(["x"])),
    }
    (moved,) = GPUPrefetcher([batch], "meta")
    assert moved["array"].is_meta and moved["array"].dtype == torch.int16
    assert isinstance(moved["packed"], PackedSequence) and moved["packed"].data.is_meta
    assert moved["packed"].batch_sizes.tolist() == [2, 1]
    assert moved["rest"][:4] == ("a", b"b", None, 3) and moved["rest"][4].tolist() == ["x"]


@pytest.mark.parametrize("inner", [PreloadedLoader, lambda x, **k: GPUPrefetcher(list(x), **k)])
def test_a_device_without_streams_is_driven_from_the_users_thread_alone(inner):
    threads = set()

    def note(batch):
        threads.add(threading.current_thread())
        return batch

    loader = inner(torch.ones(3, 2), device="meta", transform=note)
    batches = list(GPUPrefetcher(GPUPrefetcher(loader, "meta"), "meta", transform=note))
    assert [batch.is_meta for batch in batches] == [True] * 3
    assert threads == {threading.current_thread()}


def test_a_pass_left_open_takes_nothing_from_the_next_one():
    entered, release = threading.Event(), threading.Event()

    class Persistent:
        """Like a DataLoader with persistent workers, it has one iterator and resets it."""

        def __len__(self):
            return 9

        def __iter__(self):
            self.rest = iter(range(9))
            return self

        def __next__(self):
            return next(self.rest)

    def hold(mark, batch, transfer):
        if batch == 1 and not entered.is_set():
            entered.set()
            release.wait(20)
        return batch

    loader = on_cpu(Persistent())
    peeked = loader._feed.open(loader.inner, hold)
    next(peeked), entered.wait(20)
    batches = iter(loader)
    first = next(batches)
    release.set()
    with pytest.raises(RuntimeError, match="newer pass"):
        next(peeked), next(peeked)
    assert [first, *batches] == list(range(9))


def test_a_tensor_on_the_device_is_not_copied():
    tensor = torch.ones(3)
    assert next(iter(on_cpu([{"x": tensor}])))["x"] is tensor


@pytest.mark.parametrize("depth", [1, 3])
def test_works_exactly_depth_batches_ahead(depth):
    source = Counting()
    batches = iter(on_cpu(source, depth=depth))
    assert source.fetched == 0
    next(batches)
    assert eventually(lambda: source.fetched == 1 + depth)
    batches.close()
    assert source.fetched == 1 + depth


def test_a_random_transform_follows_the_seed_beside_a_random_step():
    def run(wrap):
        torch.manual_seed(0)
        loader = wrap([torch.zeros(2)] * 20, lambda x: x + torch.rand(2))
        return torch.stack([batch + torch.rand(2) for batch in loader])

    serial = run(lambda batches, transform: map(transform, batches))
    assert torch.equal(run(lambda batches, transform: on_cpu(batches, transform=transform)), serial)


def test_the_loader_runs_in_the_users_grad_mode():
    with torch.no_grad():
        assert list(on_cpu(torch.is_grad_enabled() for _ in range(2))) == [False, False]


def test_an_error_arrives_after_the_good_batches_with_its_traceback():
    error = KeyError("lost")

    def failing_loader():
        yield from range(3)
        raise error

    seen = []
    with pytest.raises(KeyError) as caught:
        seen.extend(on_cpu(failing_loader(), depth=8))
    assert seen == [0, 1, 2] and caught.value is error
    assert "failing_loader" in "".join(traceback.format_tb(error.__traceback__))


def test_stop_iteration_in_a_transform_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(on_cpu([1], transform=lambda batch: next(iter(()))))


def test_an_empty_loader_gives_nothing():
    assert list(on_cpu([])) == []


@pytest.mark.parametrize("how", ["drop", "close", "raise"])
def test_leaving_early_stops_the_thread_and_frees_the_batches(how):
    source = Counting()
    loader = on_cpu(source)
    gc.disable()
    try:
        batches = iter(loader)
        batch = weakref.ref(next(batches))
        if how == "drop":
            del batches
        elif how == "close":
            loader.close()
        else:
            loader.transform = lambda batch: 1 / 0
            with pytest.raises(ZeroDivisionError):
                next(batches)
            loader.transform = None
        assert eventually(lambda: source.open_passes == 0 and batch() is None)
    finally:
        gc.enable()
    assert len(list(loader)) == 100


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_ctrl_c_interrupts_a_wait_and_the_next_pass_waits_its_turn(monkeypatch):
    monkeypatch.setattr(ahead, "_JOIN_SECONDS", 0.01)
    release, inside = threading.Event(), []

    class Stuck:
        def __iter__(self):
            assert not inside
            yield 0
            if not release.is_set():
                inside.append(True)
                assert eventually(lambda: seen)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                release.wait(20)
                inside.clear()
            yield 1

    loader, seen = on_cpu(Stuck()), []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            seen.extend(loader)
    finally:
        signal.signal(signal.SIGINT, previous)
    threading.Timer(0.05, release.set).start()
    assert list(loader) == [0, 1]


@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_while_the_thread_starts_leaves_no_thread(monkeypatch, has_started):
    start, source = threading.Thread.start, Counting()

    def interrupted(thread):
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:  # a notebook keeps the traceback too
        next(iter(on_cpu(source)))
    assert eventually(lambda: not background_threads() and source.open_passes == 0) and kept


def test_closing_from_another_thread_ends_a_waiting_loop(monkeypatch):
    monkeypatch.setattr(ahead, "_JOIN_SECONDS", 0.01)
    release, entered = threading.Event(), threading.Event()

    def stuck():
        entered.set()
        release.wait(20)
        yield 0

    loader = on_cpu(stuck())
    threading.Thread(target=lambda: (entered.wait(20), release.wait(0.05), loader.close())).start()
    assert list(loader) == []
    release.set()


def test_the_interpreter_exits_cleanly_in_the_middle_of_a_pass():
    script = (
        "import itertools, threading, time, torch, fastpipe.loaders.wrappers.ahead\n"
        "fastpipe.loaders.wrappers.ahead._JOIN_SECONDS = 0.01\n"
        "def source(seconds):\n"
        "    while True:\n"
        "        yield 0\n"
        "        end = time.monotonic() + seconds\n"
        "        while time.monotonic() < end:\n"
        "            torch.ones(200, 200) @ torch.ones(200, 200)\n"
        "stuck = itertools.chain([0], iter(threading.Event().wait, None))\n"
        "loaders = [fastpipe.GPUPrefetcher(s, 'cpu', depth=10**6) for s in (stuck, source(1))]\n"
        "passes = list(map(iter, loaders))\n"
        "list(map(next, passes))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_refilled_array_is_safe():
    def refilling():
        buffer = np.zeros(2)
        for n in range(6):
            buffer[:] = n
            yield buffer

    assert [x[0].item() for x in list(on_cpu(refilling()))] == list(range(6))


@pytest.mark.parametrize("buffers", [1, 2])
def test_a_refilled_tensor_on_the_device_is_an_error(buffers):
    ring = torch.zeros(buffers, 3)
    with pytest.raises(RuntimeError, match=r"\.clone\(\)"):
        list(on_cpu(ring[n % buffers].fill_(n) for n in range(6)))


def test_a_ring_longer_than_the_depth_and_a_repeated_tensor_are_fine():
    ring, constant = torch.zeros(3, 1), torch.ones(1)
    source = ((ring[n % 3].fill_(n), constant) for n in range(9))
    assert [x.item() for x, _ in on_cpu(source)] == list(range(9))


def test_survives_pickling_after_use():
    loader = on_cpu([1, 2])
    list(loader)
    clone = pickle.loads(pickle.dumps(loader))
    assert list(clone) == [1, 2] and clone.state_dict()["epoch"] == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": 3}, TypeError, "iterable of batches"),
        ({"loader": {"x": torch.ones(2)}}, TypeError, "iterable of batches"),
        ({"loader": TensorDataset(torch.ones(2))}, TypeError, "PreloadedLoader"),
        ({"depth": 0}, ValueError, "depth"),
        ({"device": "gpu"}, ValueError, '"cuda"'),
        ({"device": "cuda:99"}, ValueError, "device=None"),
        ({"transform": 3}, TypeError, "transform"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        list(GPUPrefetcher(**{"loader": [1], **arguments}))


def test_cycle_starts_new_epochs_and_keeps_no_batch():
    batches = cycle(on_cpu(Counting(3)))
    first = weakref.ref(next(batches))
    assert [int(x) for x in itertools.islice(batches, 7)] == [1, 2, 0, 1, 2, 0, 1]
    assert first() is None


@pytest.mark.parametrize("wrap", [lambda loader: loader, on_cpu])
def test_cycle_reshuffles_under_a_distributed_sampler(wrap):
    sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
    batches = cycle(wrap(DataLoader(range(20), batch_size=20, sampler=sampler)))
    assert len({tuple(next(batches).tolist()) for _ in range(3)}) == 3


@pytest.mark.parametrize("delivered", [1, 2, 4])
def test_cycle_resumes_under_a_distributed_sampler(delivered):
    def make():
        sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
        return on_cpu(DataLoader(range(20), batch_size=10, sampler=sampler))

    def take(batches, count):
        return [batch.tolist() for batch in itertools.islice(batches, count)]

    saved, resumed = make(), make()
    take(unbroken := cycle(saved), delivered)
    resumed.load_state_dict(saved.state_dict())
    assert take(cycle(resumed), 5) == take(unbroken, 5)


def test_cycle_refuses_to_spin():
    with pytest.raises(ValueError, match="no batches"):
        next(cycle([]))
    with pytest.raises(TypeError, match="only once"):
        cycle(on_cpu(iter([1])))
