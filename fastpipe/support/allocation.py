"""Allocates large arrays, and a scratch buffer for each thread, which spares page faults."""

import math
import mmap
import os
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_FROM_MALLOC, _MOST_KEPT = 2**18, 64 * 2**20
_ALIGNMENT, _SMALLEST_ALIGNED = 64, 2**16
_SMALLEST_MAPPED, _SMALLEST_IN_HUGE_PAGES = 2**16, 2**21
_BYTE = np.dtype(np.uint8)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A large `np.empty` lies 16 bytes into a page, where AMD's CPUs read files 3 times slower."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_ALIGNED or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def lasting_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """For memory that is kept long, and goes back to the system when it is dropped.

    malloc would keep up to 32 MiB of it for each array, in the heap of the thread that asked. Every
    pass has new threads, so a process that makes many loaders would grow by all those heaps.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_MAPPED or dtype.hasobject or os.name != "posix":
        return aligned_empty(shape, dtype)
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, also after a fork
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes: {error}") from None
    if size >= _SMALLEST_IN_HUGE_PAGES:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def new_buffer(size: int) -> memoryview:
    """Unlike a bytearray it is not cleared, so only the pages that get written cost memory."""
    return aligned_empty((size,), _BYTE).data


class Scratch(threading.local):
    _buffer = memoryview(b"")

    def take(self, size: int) -> memoryview:
        """`size` bytes, valid until this thread's next call."""
        if size > _MOST_KEPT:
            return new_buffer(size)
        if len(self._buffer) < size:
            self._buffer = lasting_empty((size + size // 8,), _BYTE).data  # stored sizes vary
        return self._buffer[:size]

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The same as an array. malloc reuses small ones well enough, so those are not kept."""
        size = math.prod(shape) * dtype.itemsize
        return np.ndarray(shape, dtype, self.take(size) if size > _MOST_FROM_MALLOC else None)


# For a chunk's stored bytes, for its values, and for a band from which some rows are wanted.
STORED, DECODED, BAND = Scratch(), Scratch(), Scratch()
