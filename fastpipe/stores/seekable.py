"""A read-only Python file object over a function that reads byte ranges."""

import io
from collections.abc import Callable
from typing import Any


class Seekable(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes | memoryview]) -> None:
        """`read` takes a start and a length, which lie within `size`."""
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start")  # zipfile expects this of a short file
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self._next(self._size if size is None or size < 0 else size))

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")
        data = self._next(len(room))
        room[: len(data)] = data
        return len(data)

    def _next(self, most: int) -> bytes | memoryview:
        length = min(most, self._size - self._position)
        data = self._read(self._position, length) if length > 0 else b""
        self._position += len(data)
        return data
