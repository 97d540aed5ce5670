"""Reading local files. No descriptor outlives a call, so any number of stores may be open."""

import os
from collections.abc import Callable

from fastpipe.support.allocation import new_buffer

# Without O_NONBLOCK, a named pipe in a chunk's place would hang the open.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_SMALL_BYTES = 2**17  # making a buffer and a file object costs more than reading this much


def below(folder: str, key: str) -> str:
    """The path of a store's key. In a long path, Windows takes no slash for a backslash."""
    return os.path.join(folder, "") + key.replace("/", os.sep) if key else folder


def fill(descriptor: int, offset: int, buffer: memoryview) -> int:
    """Reads until the buffer is full or the file ends, and counts the bytes."""
    filled = 0
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        while filled < len(buffer) and (count := file.readinto(buffer[filled:])):
            filled += count
    return filled


def read_fully(
    descriptor: int, offset: int, length: int, room: Callable[[int], memoryview] = new_buffer
) -> memoryview:
    """`length` bytes, or as many as the file has."""
    if 0 < length <= _SMALL_BYTES:
        os.lseek(descriptor, offset, os.SEEK_SET)
        if len(data := os.read(descriptor, length)) == length:
            return memoryview(data)
    buffer = room(length)
    return buffer[: fill(descriptor, offset, buffer)]
