"""What every kind of store offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from fastpipe.errors import StoreError
from fastpipe.stores.concurrent import map_concurrently

Item = TypeVar("Item")
Result = TypeVar("Result")
ByteRange = tuple[int, int]  # start and length

_MOST_GAP = 2**14  # unwanted bytes that are cheaper to read than to step over
_MOST_MERGED = 16 * 2**20


class Store(ABC):
    """Read-only, safe on many threads and across a fork, and picklable.

    A read returns None only where the key is known to be absent. Every other failure raises.
    """

    name: str  # free of credentials
    is_remote = False
    local_path: str | None = None  # the folder or file that holds it, if any does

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
    def children(self, path: str) -> Iterable[str]:
        """The names directly below `path`."""

    def read_into(self, key: str, buffers: Sequence[memoryview], start: int | None) -> int | None:
        """Fill the buffers in turn, from `start` or with the whole value, and count the bytes.

        This is a short cut for local files. None, or a count that falls short, proves nothing.
        """
        return None

    def read_ranges(self, key: str, spans: Sequence[ByteRange]) -> list[memoryview | None]:
        """`read_range` of each span, with neighbours read together."""
        runs = merge_spans(spans)
        found = {}
        answers = self.map(lambda run: self.read_range(key, *run[0]), runs)
        for ((first, _), parts), data in zip(runs, answers, strict=True):
            if data is not None:
                found.update({part: data[part[0] - first :][: part[1]] for part in parts})
        return [found.get(span) for span in spans]

    def map(self, read: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`read` of each item, several at a time where reads wait on a network."""
        return map_concurrently(read, items) if self.is_remote else [read(item) for item in items]

    def check_intact(self, key: str) -> None:  # noqa: B027
        """Raise if the store is in such a state that an absence proves nothing. `key` was there."""

    def forget(self, key: str, span: ByteRange | None) -> None:  # noqa: B027
        """Drop any copy kept of what turned out to be damaged."""

    def identity(self, key: str) -> str:
        """Text that sets this remote store, with `key` as last read, apart from every other."""
        raise NotImplementedError


def merge_spans(spans: Iterable[ByteRange]) -> list[tuple[ByteRange, list[ByteRange]]]:
    """Longer spans, each with those that it covers."""
    runs: list[tuple[int, int, list[ByteRange]]] = []
    for start, length in sorted(spans):
        first, end, parts = start, start + length, list[ByteRange]()
        if runs and start - runs[-1][1] <= _MOST_GAP and end - runs[-1][0] <= _MOST_MERGED:
            first, earlier_end, parts = runs.pop()
            end = max(end, earlier_end)
        parts.append((start, length))
        runs.append((first, end, parts))
    return [((first, end - first), parts) for first, end, parts in runs]


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def too_long(limit: int) -> StoreError:
    return StoreError(f"it is too long: more than the limit of {limit:,} stored bytes")
