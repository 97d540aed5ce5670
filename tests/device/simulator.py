"""A simulated GPU behind the stream seam.

Eager execution gives right values for every mistake of order. Here a stream is a queue that runs
as late as it may, fresh and freed memory holds poison, and vector clocks report any two accesses
that nothing orders, whichever way the race would have gone.
"""

import math
import random
import threading
import weakref
from collections import deque
from contextlib import nullcontext

import numpy as np
import torch

POISON = 0xAB
# Which streams run before they must: none, the side streams, or any at any time.
ORDERS = ("lazy", "side first", "random")


def _join(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    def __init__(self, name):
        self.name = name
        self.queue = deque()
        self.clock = {}  # all that is sure to precede the next operation
        self.done = 0
        self.live_bytes = self.pool_bytes = 0  # a stream's pool never shrinks

    def run(self, until=math.inf):
        while self.queue and self.done < until:
            self.done += 1
            self.queue.popleft()()


class Event:
    def __init__(self, stream):
        self.stream, self.clock = stream, dict(stream.clock)

    def complete(self):
        self.stream.run(self.clock.get(self.stream, 0))

    def is_complete(self):
        return self.stream.done >= self.clock.get(self.stream, 0)


class Block:
    """`kind` is "device", "pinned" (torch's host allocator) or "alias" (pinned by other means)."""

    def __init__(self, kind, size, owner):
        self.kind, self.owner = kind, owner
        self.bytes = np.full(max(size, 1), POISON, np.uint8)
        self.writes, self.reads = {}, {}  # the last tick of each stream
        self.recorded = set()

    def unordered(self, clock, writing):
        accesses = [*self.writes.items(), *(self.reads.items() if writing else ())]
        return {stream for stream, tick in accesses if clock.get(stream, 0) < tick}


class SimulatedDevice:
    def __init__(self, order="lazy", seed=0):
        self.device = torch.device("cpu")
        self.faults = []
        self.synchronizing_threads = set()
        self.awaited_streams = set()
        self.copies = self.pins = self.draws = 0
        self.capturing = False
        self.streams = [Stream("default")]
        self._order, self._random = order, random.Random(seed)
        self._host_clock = {}
        self._blocks = {}
        self._freed = deque()
        self._held = []  # freed blocks, each with the events that `record_stream` makes it wait for
        self._local = threading.local()
        self._lock = threading.RLock()

    # The seam.

    def new_stream(self):
        self.streams.append(Stream(f"side {len(self.streams)}"))
        return self.streams[-1]

    def current_stream(self):
        return getattr(self._local, "stream", self.streams[0])

    def adopt(self, stream):
        self._local.stream = stream

    def record_event(self, stream):
        with self._lock:
            self._release_freed()
            return Event(stream)

    def wait_event(self, stream, event):
        with self._lock:
            self._release_freed()
            _join(stream.clock, event.clock)
            self._enqueue(stream, event.complete)

    def synchronize(self, event):
        with self._lock:
            self._release_freed()
            self.synchronizing_threads.add(threading.current_thread())
            self.awaited_streams.add(event.stream)
            event.complete()
            _join(self._host_clock, event.clock)

    def is_complete(self, event):
        with self._lock:
            return event.is_complete()

    def random_state(self):
        return self.draws

    def record_stream(self, tensor, stream):
        self._block(tensor).recorded.add(stream)

    def holds(self, tensor):
        return getattr(self._block(tensor), "kind", None) == "device"

    def empty_pinned(self, shape, dtype):
        return self._allocate("pinned", shape, dtype)

    def as_current(self):
        return nullcontext()

    def pin(self, tensor):
        self.pins += 1
        return self.empty_pinned(tensor.shape, tensor.dtype).copy_(tensor)

    def is_pinned(self, tensor):
        return getattr(self._block(tensor), "kind", None) in ("pinned", "alias")

    def copy_async(self, pinned):
        if not self.is_pinned(pinned):
            self.faults.append("a copy from pageable memory overlaps nothing")
            pinned = self.pin(pinned)
        self.copies += 1
        return self.compute(lambda values: values, pinned)

    # What loaders and training steps do.

    def compute(self, function, tensor):
        """Queue an elementwise kernel on the current stream."""
        result = self._allocate("device", tensor.shape, tensor.dtype)
        source, target = self._raw(tensor), self._raw(result)
        self._launch(lambda: target.copy_(function(source)), tensor, result)
        return result

    def read_later(self, tensor):
        """Queue a kernel that reads the tensor. The result is filled in by `finish`."""
        if not self.holds(tensor):
            self.faults.append("a tensor was left on the host")
            return tensor
        source, seen = self._raw(tensor), torch.zeros_like(tensor)
        self._launch(lambda: seen.copy_(source), tensor, None)
        return seen

    def draw(self):
        """The next number of the one generator that all threads share."""
        with self._lock:
            if self.capturing and threading.current_thread() is not threading.main_thread():
                raise RuntimeError("a draw outside the graph that is being captured")
            self.draws += 1
            return self.draws

    def pinned_alias(self, values):
        """Pinned memory that torch's allocator knows nothing of."""
        return self._allocate("alias", values.shape, values.dtype).copy_(values)

    def refill(self, pinned, values):
        with self._lock:
            if self._block(pinned).unordered(self._host_clock, writing=True):
                self.faults.append("a pinned buffer was refilled under a copy")
            pinned.copy_(values)

    def finish(self):
        with self._lock:
            self._release_freed()
            for stream in self.streams if self._order == "lazy" else self.streams[::-1]:
                stream.run()

    def reserved_bytes(self):
        return sum(stream.pool_bytes for stream in self.streams)

    def live_bytes(self):
        self.finish()
        self._release_freed()
        return sum(stream.live_bytes for stream in self.streams)

    def _block(self, tensor):
        return self._blocks.get(tensor.untyped_storage().data_ptr())

    def _raw(self, tensor):
        """The same memory, without keeping the tensor alive: kernels hold bare pointers."""
        storage = torch.from_numpy(self._block(tensor).bytes).untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _allocate(self, kind, shape, dtype):
        with self._lock:
            self._release_freed()
            stream = self.current_stream()
            block = Block(kind, max(1, math.prod(shape)) * dtype.itemsize, stream)
            if kind == "device":
                stream.live_bytes += block.bytes.size
                stream.pool_bytes = max(stream.pool_bytes, stream.live_bytes)
            self._blocks[block.bytes.ctypes.data] = block
            handle = block.bytes.view()
            weakref.finalize(handle, self._freed.append, block)
            return torch.from_numpy(handle).view(dtype)[: math.prod(shape)].view(shape)

    def _release_freed(self):
        while self._freed:
            block = self._freed.popleft()
            del self._blocks[block.bytes.ctypes.data]
            if block.kind == "alias":
                if block.unordered(self._host_clock, writing=True):
                    self.faults.append("a pinned buffer was freed under a copy")
                block.bytes.fill(POISON)
            elif block.kind == "device":
                self._return_to_pool(block)
        for block, events in list(self._held):
            if all(event.is_complete() for event in events):
                self._held.remove((block, events))
                block.owner.live_bytes -= block.bytes.size

    def _return_to_pool(self, block):
        owner = block.owner
        self._held.append((block, [Event(stream) for stream in block.recorded - {owner}]))
        _join(owner.clock, self._host_clock)
        if block.unordered(owner.clock, writing=True) - block.recorded:
            self.faults.append("memory was freed while another stream was using it")
        if not block.recorded - {owner}:  # or the allocator would wait for those streams
            self._enqueue(owner, lambda: block.bytes.fill(POISON))

    def _launch(self, kernel, source, target):
        with self._lock:
            self._release_freed()
            stream, read = self.current_stream(), self._block(source)
            _join(stream.clock, self._host_clock)
            if read.unordered(stream.clock, writing=False):
                self.faults.append("a tensor was read before it was written")
            read.reads[stream] = tick = self._enqueue(stream, kernel)
            if target is not None:
                self._block(target).writes[stream] = tick

    def _enqueue(self, stream, operation):
        tick = stream.clock[stream] = stream.clock.get(stream, 0) + 1
        stream.queue.append(operation)
        if self._order == "side first" and stream is not self.streams[0]:
            stream.run()
        elif self._order == "random" and self._random.random() < 0.2:
            chosen = self._random.choice(self.streams)
            chosen.run(chosen.done + self._random.randint(1, 8))
        return tick
