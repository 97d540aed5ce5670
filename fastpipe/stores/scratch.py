"""Buffers that each thread reuses: a fresh one would fault its pages in for every chunk."""

import threading

import numpy as np

MOST_KEPT = 64 * 2**20


def new_buffer(size: int) -> memoryview:
    """Unlike a bytearray it is not cleared, so only the pages that get written cost memory."""
    return np.empty(size, np.uint8).data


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
