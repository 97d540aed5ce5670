"""Nested batches, the choice of device, and the one seam to streams and pinned memory."""

from fastpipe.device.buffers import Allocate
from fastpipe.device.choice import DeviceLike, resolve_device
from fastpipe.device.nested import (
    Path,
    Transform,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    path_name,
    replace_leaves,
)
from fastpipe.device.streams import pinned_allocator, synchronize
from fastpipe.device.tensors import as_tensor, move_blocking, tensors_in

__all__ = [
    "Allocate",
    "DeviceLike",
    "Path",
    "Transform",
    "as_tensor",
    "leaves",
    "leaves_with_paths",
    "map_leaves",
    "map_with_paths",
    "move_blocking",
    "path_name",
    "pinned_allocator",
    "replace_leaves",
    "resolve_device",
    "synchronize",
    "tensors_in",
]
