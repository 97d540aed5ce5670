"""Moves batches to a device ahead of their use, and hands them from one stream to another."""

import heapq
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fastpipe.batches.nested import map_leaves
from fastpipe.batches.tensors import as_tensor, move_blocking, move_leaf, tensors_in
from fastpipe.device.streams import DeviceEvent, Stream, Streams

_HOST = torch.device("cpu")
# torch has a pool of only 32 streams, and caches memory for each, so side streams are reused. For
# each device: the streams made so far, and a heap of the numbers of the idle ones.
_SIDE_STREAMS: "WeakKeyDictionary[Streams, tuple[list[Stream], list[int]]]" = WeakKeyDictionary()


class Transfer:
    """Moves one pass's batches to a device without streams, such as the CPU or MPS.

    The background thread calls `start`, then `receive`, `wait_for`, `move`, `seal` and `settle`
    for each batch. The consumer's thread makes the object, calls `steps_so_far` and `hand_over`
    for each batch, and `close` at the end.
    """

    _busy_at = 0.0

    def __init__(self, target: torch.device) -> None:
        self.target = target
        # Where the background thread works. MPS is not safe to drive from two threads at once.
        self.device = _HOST

    def start(self) -> None:
        """Prepare the calling thread."""

    def close(self) -> None:
        """Release the pass's side stream. The garbage collector may call this anywhere."""

    def steps_so_far(self) -> DeviceEvent:
        """An event that follows all the work that the consumer has queued on the device."""

    def wait_for(self, steps: DeviceEvent) -> None:
        """Block the background thread until the device has done those steps."""

    def last_seen_busy(self, steps: DeviceEvent) -> float:
        """When the device was last known to have steps left to do, by `perf_counter`."""
        return self._busy_at

    def random_state(self) -> object:
        """Changes whenever random numbers are drawn on a device with streams."""

    def move(self, batch: Any) -> Any:
        """A batch, or any part of one, on `self.device`. What is there already is not copied."""
        return map_leaves(self._move_leaf, batch)

    def receive(self, batch: Any) -> None:
        """Note a batch from the wrapped loader, before any work on it."""

    def seal(self, batch: Any) -> Any:
        """End the work on a batch. The result is for `hand_over`."""
        return batch

    def drain(self) -> None:
        """Block the background thread until all that it has queued on the device is done."""

    def settle(self) -> None:
        """Return once the wrapped loader may overwrite or free what the last batch came from."""

    def hand_over(self, sealed: Any) -> Any:
        """The batch, ready for use on the calling thread's current stream."""
        return sealed if self.target == _HOST else move_blocking(sealed, self.target)

    def _move_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):  # copied: it has no version counter to show a refill
            return as_tensor(np.array(leaf))
        return move_leaf(leaf, _HOST) if self.target == _HOST else leaf


class StreamTransfer(Transfer):
    """Moves them to a CUDA device through pinned memory, on a side stream if `ahead`."""

    def __init__(self, streams: Streams, *, ahead: bool) -> None:
        self.device = self.target = streams.device
        self._streams = streams
        self._side = streams.current_stream()
        self._lent: list[int] = []
        if ahead:
            self._borrow_stream()
        self._borrowed: list[torch.Tensor] = []  # the loader's, and in use on the side stream
        # The wrapped loader will run on the side stream, and may read what the user queued earlier.
        streams.wait_event(self._side, self.steps_so_far())

    def start(self) -> None:
        self._streams.adopt(self._side)

    def close(self) -> None:
        while self._lent:
            heapq.heappush(_SIDE_STREAMS[self._streams][1], self._lent.pop())

    def steps_so_far(self) -> DeviceEvent:
        return self._streams.record_event(self._streams.current_stream())

    def wait_for(self, steps: DeviceEvent) -> None:
        if not self._streams.is_complete(steps):
            self._streams.synchronize(steps)
            self._busy_at = perf_counter()

    def last_seen_busy(self, steps: DeviceEvent) -> float:
        return self._busy_at if self._streams.is_complete(steps) else perf_counter()

    def random_state(self) -> object:
        return self._streams.random_state()

    def receive(self, batch: Any) -> None:
        # These, and whatever the loader made them from, may belong to another stream's pool.
        self._borrowed.extend(self._on_device(batch))

    def seal(self, batch: Any) -> tuple[Any, list[torch.Tensor], DeviceEvent]:
        return batch, self._on_device(batch), self._streams.record_event(self._side)

    def drain(self) -> None:
        self._streams.synchronize(self._streams.record_event(self._side))

    def settle(self) -> None:
        if self._borrowed:
            self.drain()
            self._borrowed.clear()

    def hand_over(self, sealed: tuple[Any, list[torch.Tensor], DeviceEvent]) -> Any:
        batch, tensors, ready = sealed
        consumer = self._streams.current_stream()
        self._streams.wait_event(consumer, ready)
        for tensor in tensors:
            self._streams.record_stream(tensor, consumer)
        return batch

    def _borrow_stream(self) -> None:
        """The first idle one, so that each epoch finds the memory that the last one cached."""
        made, idle = _SIDE_STREAMS.setdefault(self._streams, ([], []))
        try:
            number = heapq.heappop(idle)
        except IndexError:
            made.append(self._streams.new_stream())
            number = len(made) - 1
        self._side = made[number]
        self._lent.append(number)

    def _move_leaf(self, leaf: Any) -> Any:
        streams = self._streams
        leaf = as_tensor(leaf)
        if type(leaf) is torch.Tensor and streams.holds(leaf):
            return leaf
        if not _is_plain_host_tensor(leaf):
            return move_leaf(leaf, self.device)  # blocks this thread alone
        if streams.is_pinned(leaf):
            self._borrowed.append(leaf)
            return streams.copy_async(leaf)
        return streams.copy_async(streams.pin(leaf))

    def _on_device(self, batch: Any) -> list[torch.Tensor]:
        return [tensor for tensor in tensors_in(batch) if self._streams.holds(tensor)]


def _is_plain_host_tensor(leaf: Any) -> bool:
    return (
        type(leaf) is torch.Tensor
        and leaf.is_cpu
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized or leaf.requires_grad)
    )
