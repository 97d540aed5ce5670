"""What every kind of store offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from fastpipe.errors import StoreError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Store(ABC):
    """Read-only, safe on many threads and across a fork, and picklable.

    A read returns None only where the key is known to be absent. Every other failure raises.
    """

    name: str  # free of credentials
    is_remote = False

    @abstractmethod
    def read(self, key: str, limit: int) -> memoryview | None:
        """The whole value, which is refused if it is longer than `limit`."""

    @abstractmethod
    def read_range(self, key: str, start: int, length: int) -> memoryview | None:
        """`length` bytes, or fewer if the value ends."""

    @abstractmethod
    def read_end(self, key: str, length: int) -> tuple[memoryview, int | None] | None:
        """The last `length` bytes, and the value's size if that comes at no cost."""

    @abstractmethod
    def children(self, path: str) -> list[str]:
        """The names directly below `path`."""

    def check_present(self, key: str) -> None:  # noqa: B027
        """Raise if `key` has gone, in stores that can vanish whole (deleted, or unmounted)."""

    def map(self, read: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`read` of each item, several at a time where reads wait on a network."""
        return [read(item) for item in items]

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "Store":
        return self


class FileStore(Store):
    """A store in local files, which can read into the caller's memory."""

    @abstractmethod
    def read_into(self, key: str, buffers: Sequence[memoryview], start: int = 0) -> int | None:
        """Fill the buffers in turn with one system call, and count the bytes.

        The count may fall short even before the value's end: `read` has the last word.
        """


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def too_long(limit: int) -> StoreError:
    return StoreError(f"it is too long: more than the limit of {limit:,} stored bytes")
