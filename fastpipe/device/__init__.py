"""The choice of device, and all use of CUDA streams and pinned memory."""

from fastpipe.device.buffers import Allocate
from fastpipe.device.choice import DeviceLike, resolve_device
from fastpipe.device.streams import pinned_allocator, synchronize

__all__ = ["Allocate", "DeviceLike", "pinned_allocator", "resolve_device", "synchronize"]
