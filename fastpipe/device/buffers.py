"""Batch memory that is used again once the user has let go of it."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.support.allocation import lasting_empty

# Makes an uninitialised host tensor, for instance a pinned one. Called from any thread.
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

# Below this the allocator reuses memory well. Above it, fresh pages cost more than the copy does.
_SMALLEST_POOLED = 128 * 1024
# For each array in use: its weak reference, its pool and its memory. `weakref.finalize` would do
# the same, several times slower.
_LENT: dict[int, tuple[object, deque[NDArray[Any]], NDArray[Any]]] = {}


def _take_back(watch: object, lent: dict[int, Any] = _LENT) -> None:  # a global may be gone at exit
    _, idle, memory = lent.pop(id(watch))
    idle.append(memory)


class BufferPool:
    """Hands out ordinary, unpinned tensors. Safe on many threads."""

    def __init__(self, most_idle: int = 16) -> None:
        self._most_idle = most_idle
        self._idle: dict[int, deque[NDArray[Any]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.from_numpy(self.empty_array((size,), np.dtype("u1"))).view(dtype).view(shape)

    def empty_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """For `torch.from_numpy`. The memory is reused once this very array is gone."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        # Batches of unlike sizes share buffers. The part that is never touched costs nothing.
        capacity = 1 << (size - 1).bit_length()
        idle = self._idle.get(capacity)
        if idle is None:
            idle = self._idle.setdefault(capacity, deque(maxlen=self._most_idle))
        try:
            memory = idle.pop()
        except IndexError:
            memory = lasting_empty((capacity,), np.dtype(np.uint8))
        # A tensor's storage refers to the array, so that lives until the tensor's last view dies.
        array = np.ndarray(shape, dtype, memory)
        watch = weakref.ref(array, _take_back)
        _LENT[id(watch)] = watch, idle, memory
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self._most_idle,)
