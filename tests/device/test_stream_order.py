"""The real prefetcher on the simulated device, and proof that each safeguard is needed."""

import dataclasses
import inspect
import threading
import time

import numpy as np
import pytest
import torch

from fastpipe import GPUPrefetcher, watch
from fastpipe.batches.tensors import tensors_in
from fastpipe.device import pinned_allocator, transfer
from fastpipe.device.streams import Streams
from fastpipe.device.transfer import StreamTransfer
from tests.device.simulator import ORDERS, SimulatedDevice
from tests.device.support import eventually, installed

BATCHES = 12


@dataclasses.dataclass
class Pair:
    left: object
    right: object


class Graph:
    """Moves itself, by blocking copies."""

    __slots__ = ("gpu", "parts")

    def __init__(self, gpu, nodes):
        self.gpu, self.parts = gpu, {"nodes": [nodes]}

    def to(self, device):
        nodes = self.parts["nodes"][0]
        if not self.gpu.holds(nodes):
            nodes = self.gpu.copy_async(self.gpu.pin(nodes))
            self.gpu.synchronize(self.gpu.record_event(self.gpu.current_stream()))
        return Graph(self.gpu, nodes)


def values(number):
    return torch.full((6,), number)


def pageable(gpu):
    for n in range(BATCHES):
        yield {"a": values(n), "b": [Pair(np.full(3, n), (values(n)[::2], "name", None))]}


def self_moving(gpu):
    return ({"graph": Graph(gpu, values(n))} for n in range(BATCHES))


def one_pinned_buffer(gpu):
    buffer = gpu.empty_pinned((6,), torch.int64)
    for n in range(BATCHES):
        gpu.refill(buffer, values(n))
        yield buffer


def one_pageable_buffer(gpu):
    buffer = values(0)
    return (buffer.fill_(n) for n in range(BATCHES))


def pinned_aliases(gpu):
    return (gpu.pinned_alias(values(n)) for n in range(BATCHES))


def gathered_on_the_device(gpu):
    data = gpu.copy_async(gpu.pin(values(0)))  # queued on the user's stream before the pass
    return (gpu.compute(lambda x, n=n: x + n, data) for n in range(BATCHES))


def made_earlier_on_the_device(gpu):
    ready = [gpu.copy_async(gpu.pin(values(n))) for n in range(BATCHES)]
    return (ready.pop(0) for _ in range(BATCHES))


SOURCES = [
    pageable,
    self_moving,
    one_pinned_buffer,
    one_pageable_buffer,
    pinned_aliases,
    gathered_on_the_device,
    made_earlier_on_the_device,
]


def twice(source):
    return GPUPrefetcher(GPUPrefetcher(source))


def train(gpu, source, wrap=GPUPrefetcher):
    """The numbers of the batches whose values were wrong when the step's kernels ran."""
    with installed(gpu):
        loader = wrap(source(gpu))
        seen = [[gpu.read_later(tensor) for tensor in tensors_in(batch)] for batch in loader]
    gpu.finish()
    assert len(seen) == BATCHES and all(seen)
    return [n for n, tensors in enumerate(seen) if any((t != n).any() for t in tensors)]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("wrap", [GPUPrefetcher, twice, lambda s: GPUPrefetcher(s, depth=1)])
def test_batches_are_right_in_any_order_and_the_consumer_never_blocks(order, source, wrap):
    gpu = SimulatedDevice(order)
    assert train(gpu, source, wrap) == []
    assert gpu.faults == []
    assert threading.current_thread() not in gpu.synchronizing_threads


@pytest.mark.parametrize("order", ORDERS)
def test_transform_runs_on_the_device_after_the_copy(order):
    gpu = SimulatedDevice(order)

    def wrap(source):
        inner = GPUPrefetcher(source, transform=lambda x: gpu.compute(lambda v: v + 7, x))
        return GPUPrefetcher(inner, transform=lambda x: gpu.compute(lambda v: v - 7, x))

    assert train(gpu, made_earlier_on_the_device, wrap) == []
    assert gpu.faults == []


class AsAccelerates:
    gradient_state, iteration = None, 0

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for batch in self.batches:
            assert threading.current_thread() is threading.main_thread()
            yield batch


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("source", SOURCES)
def test_batches_are_right_where_no_wrapper_may_work_ahead(order, source):
    gpu = SimulatedDevice(order)
    assert train(gpu, source, lambda batches: twice(AsAccelerates(batches))) == []
    assert gpu.faults == []


def test_a_consumer_may_change_stream_between_batches():
    gpu = SimulatedDevice("side first")
    own = [gpu.new_stream(), gpu.new_stream()]
    seen = []
    with installed(gpu):
        batches = iter(GPUPrefetcher([values(n) for n in range(6)]))
        for n in range(6):
            gpu.adopt(own[n % 2])
            seen.append(gpu.read_later(next(batches)))
        batches.close()
    gpu.finish()
    assert [int(x[0]) for x in seen] == list(range(6))
    assert gpu.faults == []


def test_each_tensor_is_pinned_and_copied_once_through_nested_stages():
    gpu = SimulatedDevice()
    train(gpu, pageable, twice)
    assert (gpu.pins, gpu.copies) == (3 * BATCHES, 3 * BATCHES)


def test_no_thread_waits_for_copies_from_our_own_pinned_memory():
    gpu = SimulatedDevice()
    train(gpu, pageable)
    assert gpu.awaited_streams == {gpu.streams[0]}


def test_pinned_tensors_are_not_pinned_again():
    gpu = SimulatedDevice()
    train(gpu, pinned_aliases)
    assert (gpu.pins, gpu.copies) == (0, BATCHES)


def test_a_step_waits_for_its_own_batch_and_not_for_later_ones():
    gpu = SimulatedDevice()
    with installed(gpu), GPUPrefetcher([values(n) for n in range(9)], depth=4) as loader:
        batches = iter(loader)
        first = next(batches)
        assert eventually(lambda: gpu.copies == 5)
        second = next(batches)
        gpu.read_later(first), gpu.read_later(second)
        gpu.streams[0].run()
        assert len(gpu.streams[1].queue) >= 3


def test_a_buffer_may_be_refilled_as_soon_as_a_broken_pass_has_closed():
    gpu = SimulatedDevice()
    buffer = gpu.empty_pinned((6,), torch.int64)

    class Loader:
        def __iter__(self):
            for n in range(BATCHES):
                gpu.refill(buffer, values(n))
                yield buffer

    with installed(gpu):
        loader = GPUPrefetcher(Loader())
        firsts = [gpu.read_later(next(iter(loader))) for _ in range(10)]
    gpu.finish()
    assert gpu.faults == [] and not torch.stack(firsts).any()


def test_memory_is_flat_over_40_epochs_on_one_stream():
    gpu = SimulatedDevice("random")
    with installed(gpu):
        loader = GPUPrefetcher([values(n) for n in range(8)], depth=2)
        for epoch in range(40):
            for n, batch in enumerate(loader):
                gpu.read_later(batch)
                if epoch % 3 == 0 and n == 2:
                    break
    del batch
    assert len(gpu.streams) == 2
    assert gpu.reserved_bytes() <= (2 * 2 + 1) * values(0).nbytes
    assert gpu.live_bytes() == 0


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("depth", "epochs"), [(1, 1), (3, 1), (3, 50)])
def test_depth_bounds_memory_under_a_step_that_never_synchronises(order, depth, epochs):
    assert batches_reserved(SimulatedDevice(order), depth, epochs) <= 2 * depth + 1


def test_without_the_wait_for_earlier_steps_nearly_every_batch_is_held(monkeypatch):
    monkeypatch.setattr(StreamTransfer, "wait_for", lambda self, steps: None)
    assert batches_reserved(SimulatedDevice(), depth=2, epochs=1) > 90


def batches_reserved(gpu, depth, epochs):
    with installed(gpu):
        for _ in range(epochs):
            for batch in GPUPrefetcher(map(values, range(100 // epochs)), depth=depth):
                gpu.read_later(batch)
    return gpu.reserved_bytes() / values(0).nbytes


def test_new_wrappers_take_the_streams_that_earlier_ones_have_left():
    gpu, used = SimulatedDevice(), set()

    def source():
        used.add(gpu.current_stream())
        yield from map(values, range(5))

    with installed(gpu):
        for epoch in range(40):
            for _ in twice(source()):
                if epoch % 2:
                    break
    assert len(gpu.streams) == 3 and len(used) == 1


@pytest.mark.parametrize(("step", "load", "is_starved"), [(0.02, 0.005, False), (0, 0.02, True)])
def test_watch_does_not_take_a_wait_for_the_device_for_loading(step, load, is_starved):
    gpu = SimulatedDevice()
    synchronize = gpu.synchronize
    gpu.synchronize = lambda event: (time.sleep(step), synchronize(event))

    def source():
        for n in range(BATCHES):
            time.sleep(load)
            if is_starved:
                gpu.finish()
            yield values(n)

    with installed(gpu):
        loader = watch(GPUPrefetcher(source()), log=None)
        for batch in loader:
            gpu.read_later(batch)
    assert (loader.waiting_share > 0.5) == is_starved


@pytest.mark.parametrize("wrap", [GPUPrefetcher, twice])
def test_a_loader_that_draws_on_the_device_never_runs_beside_a_step(wrap):
    def draws(gpu):
        seen = []
        with installed(gpu):
            for batch in wrap({"noise": gpu.draw(), "x": values(n)} for n in range(BATCHES)):
                gpu.capturing = True
                time.sleep(0.005)
                seen += [batch["noise"], gpu.draw()]
                gpu.read_later(batch["x"])
                gpu.capturing = False
        return seen

    assert draws(gpu := SimulatedDevice()) == list(range(1, 2 * BATCHES + 1))
    assert gpu.faults == [] and gpu.reserved_bytes() <= 5 * values(0).nbytes
    unseen = SimulatedDevice()
    unseen.random_state = lambda: None
    with pytest.raises(RuntimeError, match="being captured"):
        draws(unseen)


def test_a_step_that_draws_does_not_keep_the_loader_from_working_ahead():
    with installed(SimulatedDevice()) as gpu:
        batches = iter(GPUPrefetcher(map(values, range(9)), transform=lambda _: gpu.draw()))
        assert [next(batches), next(batches)] == [1, 2]
        assert eventually(lambda: gpu.copies == 4)
        batches.close()


def test_pinned_allocator_follows_the_seam():
    with installed(SimulatedDevice()) as gpu:
        assert gpu.is_pinned(pinned_allocator()((2, 3), torch.uint8))
    with installed(None):
        assert pinned_allocator() is None


def test_the_simulator_has_the_whole_seam():
    for name, method in inspect.getmembers(Streams, inspect.isfunction):
        if not name.startswith("_"):
            simulated = inspect.signature(getattr(SimulatedDevice, name))
            assert list(simulated.parameters) == list(inspect.signature(method).parameters)


def no_wait(gpu, patch):
    patch.setattr(gpu, "wait_event", lambda stream, event: None)


def no_record_stream(gpu, patch):
    patch.setattr(gpu, "record_stream", lambda tensor, stream: None)


def record_stream_on_the_side_stream(gpu, patch):
    record = gpu.record_stream
    patch.setattr(gpu, "record_stream", lambda tensor, stream: record(tensor, gpu.streams[-1]))


def no_pinned_buffer_guard(gpu, patch):
    patch.setattr(StreamTransfer, "settle", lambda self: None)


def event_before_the_copy(gpu, patch):
    def receive(self, batch):
        self.early = gpu.record_event(self._side)

    patch.setattr(StreamTransfer, "receive", receive)
    patch.setattr(StreamTransfer, "seal", lambda self, b: (b, tensors_in(b), self.early))


def nested_tensors_missed(gpu, patch):
    patch.setattr(transfer, "tensors_in", lambda batch: tensors_in(batch)[:1])


def no_wait_for_earlier_work(gpu, patch):
    wait = gpu.wait_event
    patch.setattr(gpu, "wait_event", lambda s, e: wait(s, e) if s is gpu.streams[0] else None)


@pytest.mark.parametrize(
    ("sabotage", "source", "order", "fault"),
    [
        (no_wait, pageable, "lazy", "read before it was written"),
        (event_before_the_copy, pageable, "lazy", "read before it was written"),
        (no_wait_for_earlier_work, gathered_on_the_device, "side first", "read before"),
        (no_record_stream, pageable, "side first", "another stream was using it"),
        (no_record_stream, self_moving, "side first", "another stream was using it"),
        (record_stream_on_the_side_stream, pageable, "side first", "another stream was using it"),
        (nested_tensors_missed, pageable, "side first", "another stream was using it"),
        (no_pinned_buffer_guard, one_pinned_buffer, "lazy", "refilled under a copy"),
    ],
)
def test_removing_a_safeguard_spoils_batches(monkeypatch, sabotage, source, order, fault):
    gpu = SimulatedDevice(order)
    sabotage(gpu, monkeypatch)
    assert train(gpu, source) != []
    assert any(fault in found for found in gpu.faults)


def test_dropping_a_pinned_alias_before_its_copy_is_caught(monkeypatch):
    gpu = SimulatedDevice()
    monkeypatch.setattr(StreamTransfer, "settle", lambda self: self._borrowed.clear())
    assert train(gpu, pinned_aliases) != []
    assert "a pinned buffer was freed under a copy" in gpu.faults


def test_work_on_another_streams_tensor_holds_it_until_done(monkeypatch):
    class Adding(GPUPrefetcher):
        def open_pass(self, allocate=None):
            done = []

            def work(mark, batch, transfer):
                transfer.drain()  # must not let go of a batch that the work has yet to read
                done.append(mark)
                return gpu.compute(lambda values: values + 0, batch)

            def let_the_worker_finish(mark, batch):
                assert eventually(lambda: len(done) == BATCHES)
                return batch

            return self._feed.open(self.inner, work, depth=BATCHES, finish=let_the_worker_finish)

    gpu = SimulatedDevice()
    assert train(gpu, made_earlier_on_the_device, Adding) == []
    assert gpu.faults == []
    gpu = SimulatedDevice()
    monkeypatch.setattr(StreamTransfer, "receive", lambda self, batch: None)
    train(gpu, made_earlier_on_the_device, Adding)
    assert "memory was freed while another stream was using it" in gpu.faults
