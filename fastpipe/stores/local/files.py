"""Reading local files with few system calls, since each one gives up and retakes the GIL.

No descriptor outlives a call, so any number of stores may be open and a fork shares nothing.
"""

import os
from collections.abc import Sequence

from fastpipe.support.allocation import new_buffer

# Without O_NONBLOCK, a named pipe in a chunk's place would hang the open.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def scatter_by_seeking(descriptor: int, buffers: Sequence[memoryview], offset: int, /) -> int:
    """`os.preadv` for systems that lack it."""
    total = 0
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        for buffer in buffers:
            count = file.readinto(buffer) or 0
            total += count
            if count < len(buffer):
                break
    return total


scatter = getattr(os, "preadv", scatter_by_seeking)


def read_fully(descriptor: int, offset: int, length: int) -> memoryview:
    """`length` bytes, or as many as the file has."""
    buffer, filled = new_buffer(length), 0
    while filled < length:
        count = scatter(descriptor, [buffer[filled : filled + 2**30]], offset + filled)
        if not count:
            break
        filled += count
    return buffer[:filled]
