"""Every call to CUDA streams, events and pinned memory, so that tests can simulate a device."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from fastpipe.batches.tensors import copy_on_this_thread
from fastpipe.device import Allocate
from fastpipe.device.choice import resolve_device

Stream = Any
DeviceEvent = Any


class Streams:
    """One CUDA device. Every method may be called from any thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_stream(self) -> Stream:
        """A stream that does not wait for the default one."""
        return torch.cuda.Stream(self.device)

    def current_stream(self) -> Stream:
        """The calling thread's stream on this device."""
        return torch.cuda.current_stream(self.device)

    def adopt(self, stream: Stream) -> None:
        """Make the device and the stream current for the rest of the calling thread's life."""
        # Not `torch.cuda.stream`: on leaving, it makes GPU 0 current, which wakes that GPU.
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(stream)

    def record_event(self, stream: Stream) -> DeviceEvent:
        """An event that completes with all that is queued on the stream so far."""
        event = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, not spins
        event.record(stream)
        return event

    def wait_event(self, stream: Stream, event: DeviceEvent) -> None:
        """Hold back the stream's later work until the event. The host goes on at once."""
        stream.wait_event(event)

    def synchronize(self, event: DeviceEvent) -> None:
        """Block the calling thread, without the GIL, until the event."""
        event.synchronize()

    def is_complete(self, event: DeviceEvent) -> bool:
        """Whether the device has reached the event. It does not wait."""
        return bool(event.query())

    def random_state(self) -> object:
        """Changes with each draw from the device's default generator, which all threads share."""
        return torch.cuda.get_rng_state(self.device).tolist()

    def record_stream(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Once freed, the tensor's memory is not reused until this stream has caught up."""
        tensor.record_stream(stream)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is on this device."""
        return tensor.device == self.device

    def as_current(self) -> AbstractContextManager[Any]:
        """For pinning, which would otherwise wake GPU 0 on a thread that has chosen no device."""
        return torch.cuda.device(self.device)

    def empty_pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A tensor from torch's host allocator, which reuses none that a copy still reads."""
        with self.as_current():
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pinned copy from that allocator, in the same memory format."""
        return copy_on_this_thread(tensor, torch.empty_like(tensor, pin_memory=True))

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether a copy from this host tensor goes on after the call that starts it."""
        return tensor.is_pinned()

    def copy_async(self, pinned: torch.Tensor) -> torch.Tensor:
        """Queue a copy to the device on the current stream, into that stream's memory."""
        return pinned.to(self.device, non_blocking=True)


@cache
def streams_for(device: torch.device) -> Streams | None:
    """The streams of a resolved device, or None where copies must block."""
    return Streams(device) if device.type == "cuda" else None


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its work."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def pinned_allocator() -> Allocate | None:
    """Makes pinned tensors on any thread, for the caller's device. None where pinning is no use."""
    streams = streams_for(resolve_device())
    return None if streams is None else streams.empty_pinned
