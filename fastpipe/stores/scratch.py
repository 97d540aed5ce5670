"""Buffers that each thread reuses: a fresh one would fault its pages in for every chunk."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_KEPT = 64 * 2**20
_ALIGNMENT, _SMALLEST_ALIGNED = 64, 2**16
_BYTE = np.dtype(np.uint8)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A large `np.empty` lies 16 bytes into a page, where AMD's CPUs read files 3 times slower."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_ALIGNED or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def new_buffer(size: int) -> memoryview:
    """Unlike a bytearray it is not cleared, so only the pages that get written cost memory."""
    return aligned_empty((size,), _BYTE).data


class Scratch(threading.local):
    _buffer = memoryview(b"")

    def take(self, size: int) -> memoryview:
        """`size` bytes, valid until this thread's next call."""
        buffer = self._buffer
        if len(buffer) < size:
            buffer = new_buffer(size)
            if size <= MOST_KEPT:
                self._buffer = buffer
        return buffer[:size]


STORED = Scratch()
DECODED = Scratch()


def copy_bytes(source: memoryview, target: memoryview) -> None:
    """Through numpy, which lets go of the GIL while it copies."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
