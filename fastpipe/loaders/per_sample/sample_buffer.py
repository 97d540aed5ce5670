"""Samples that were read before their batch's turn, in memory that all the readers share."""

import io
import pickle
import shutil
import struct
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from fastpipe.support.allocation import lasting_empty

ABSENT = object()
_HEADER = struct.Struct("<qq")  # the sample's tag, and the length of its description
_ALIGNMENT = 64


class SampleBuffer:
    """Equal slots, each holding one pickled sample with its arrays laid out behind it."""

    def __init__(self, slots: int, slot_bytes: int, is_shared: bool) -> None:
        self.slots, self.slot_bytes = slots, slot_bytes
        if is_shared:  # as torch's workers make their batches; `share_memory_` would copy
            storage = torch.UntypedStorage._new_shared(slots * slot_bytes)
            self._memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        else:
            self._memory = torch.from_numpy(lasting_empty((slots * slot_bytes,), np.dtype("u1")))

    def put(self, slot: int, tag: int, sample: Any) -> None:
        """A sample that is too large, or cannot be pickled, is left out."""
        room, parts = self._slot(slot), _pack(sample)
        if parts is not None and _size_of(parts) <= len(room):
            at = _ALIGNMENT
            for part in parts:
                room[at : at + len(part)] = np.frombuffer(part, np.uint8)
                at += _aligned(len(part))
            _HEADER.pack_into(room.data, 0, tag, len(parts[0]))

    def get(self, slot: int, tag: int, copies: bool = True) -> Any:
        """ABSENT unless it was put there with this tag. Without `copies`, it views the slot."""
        room = self._slot(slot)
        found, length = _HEADER.unpack_from(room.data)
        if found != tag:
            return ABSENT
        stream, sizes = pickle.loads(room[_ALIGNMENT : _ALIGNMENT + length].data)
        at, arrays = _ALIGNMENT + _aligned(length), []
        for size in sizes:
            arrays.append(room[at : at + size].copy() if copies else room[at : at + size])
            at += _aligned(size)
        return pickle.loads(stream, buffers=arrays)

    def _slot(self, slot: int) -> Any:
        return self._memory.numpy()[slot * self.slot_bytes : (slot + 1) * self.slot_bytes]


def slot_bytes_for(samples: list[Any]) -> int:
    """With room for samples that vary as these do. 0 if they cannot be kept."""
    packed = [parts for parts in map(_pack, samples) if parts is not None]
    if len(packed) < max(1, len(samples)):
        return 0
    sizes = list(map(_size_of, packed))
    return 2 * max(sizes) - min(sizes) + _ALIGNMENT


def room_to_share(wanted: int) -> int:
    """A container may have little shared memory, and the workers' batches need some too."""
    with suppress(OSError):
        return min(wanted, shutil.disk_usage("/dev/shm").free // 2)
    return wanted


def _pack(sample: Any) -> list[memoryview] | None:
    """A description, and then the bytes of each array."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    try:
        _SamplePickler(stream, 5, buffer_callback=buffers.append).dump(sample)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None
    arrays = [buffer.raw() for buffer in buffers]
    return [memoryview(pickle.dumps((stream.getvalue(), list(map(len, arrays))))), *arrays]


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not vars(value):
            with suppress(TypeError, RuntimeError):  # numpy lacks its type, or it is on a GPU
                return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


def _size_of(parts: list[memoryview]) -> int:
    return _ALIGNMENT + sum(_aligned(len(part)) for part in parts)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
