"""What every kind of store offers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple

from fastpipe.errors import StoreError
from fastpipe.stores import network
from fastpipe.support.parallel import Item, Result, settle

ByteRange = tuple[int, int]  # start and length

_MOST_GAP = 2**14  # between two ranges, up to which one read is cheaper than two
_MOST_MERGED = 16 * 2**20
_MOST_CONCURRENT = 64  # requests of one call of `each`

END = -1
NO_BYTES = memoryview(b"")


class Wanted(NamedTuple):
    """A request for `length` bytes from `start`, or for the last ones if `start` is END.

    A short value gives fewer. `start=None` asks for the whole value, of at most `length` bytes.
    """

    start: int | None
    length: int

    def within(self, size: int) -> ByteRange:
        """The range that this request covers, in a value of that size."""
        if self.start is None:
            if size > self.length:
                raise too_long(self.length)
            return 0, size
        start = max(0, size - self.length) if self.start == END else min(self.start, size)
        return start, min(self.length, size - start)

    def cut_from(self, whole: memoryview) -> memoryview:
        start, length = self.within(len(whole))
        return whole[start : start + length]


ABOUT = Wanted(0, 0)  # only whether the value is there, and its size and stamp


class Reply(NamedTuple):
    data: memoryview
    size: int | None = None  # of the whole value
    # A version tag such as an ETag. "" if the store has none; None if this reply did not carry it.
    stamp: str | None = None

    def is_like(self, other: "Reply") -> bool | None:
        """Whether both come from the same version of a value. None if that cannot be told."""
        pairs = ((self.size, other.size), (self.stamp, other.stamp))
        known = [ours == theirs for ours, theirs in pairs if None not in (ours, theirs)]
        return all(known) if known else None


class Store(ABC):
    """Read-only, safe on many threads and across a fork, and picklable.

    A read returns None only where the key is known to be absent. Every other failure raises.
    Run its coroutines with `wait` or `start`. They must not call a method that blocks.
    """

    name: str  # free of credentials
    is_remote = False
    local_path: str | None = None  # the folder or file that holds it, if any does

    @abstractmethod
    async def get(self, key: str, wanted: Wanted) -> Reply | None: ...

    @abstractmethod
    def children(self, path: str) -> Iterable[str]:
        """The names directly below `path`."""

    async def get_ranges(self, key: str, spans: Sequence[ByteRange]) -> list[Reply | None]:
        """`get` of each span, with neighbours read together."""
        runs, found = merge_spans(spans), {}
        replies = await self.each(lambda run: self.get(key, Wanted(*run[0])), runs)
        for ((first, _), parts), reply in zip(runs, replies, strict=True):
            if reply is not None:
                for start, length in parts:
                    data = reply.data[start - first :][:length]
                    found[start, length] = Reply(data, reply.size, reply.stamp)
        return [found.get(span) for span in spans]

    async def stamp(self, key: str, since: float) -> str | None:
        """A remote value's stamp, as it was at the time `since` or later; None if it is absent."""
        raise NotImplementedError

    def read(self, key: str, limit: int) -> memoryview | None:
        """The whole value, which is refused if it is longer than `limit`."""
        reply = self.wait(self.get(key, Wanted(None, limit)))
        return None if reply is None else reply.data

    def read_range(self, key: str, start: int, length: int) -> memoryview | None:
        """`length` bytes, or fewer if the value ends."""
        reply = self.wait(self.get(key, Wanted(start, length)))
        return None if reply is None else reply.data

    def wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        return network.wait(work) if self.is_remote else network.finish(work)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start `work` without waiting for a network. A local store finishes it at once."""
        if self.is_remote:
            return network.start(work)
        future: Future[Result] = Future()
        settle(future, lambda: network.finish(work))
        return future

    async def each(
        self, read: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """`read` of each item, concurrently if remote. The first failure cancels the rest."""
        if len(items) < 2 or not self.is_remote:
            return [await read(item) for item in items]
        results: dict[int, Result] = {}
        waiting = enumerate(items)

        async def serve() -> None:
            for number, item in waiting:
                results[number] = await read(item)

        tasks = [asyncio.ensure_future(serve()) for _ in items[:_MOST_CONCURRENT]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [results[number] for number in range(len(items))]

    async def run_blocking(self, work: Callable[[], Result]) -> Result:
        """Run a blocking call, on a thread of its own if it would stall the event loop."""
        return await network.in_thread(work) if self.is_remote else work()

    def lock(self, purpose: str, key: str = "") -> AbstractAsyncContextManager[Any]:
        """A `network.lock` of this store's. Locks for different purposes may nest."""
        return network.lock((self, purpose, key)) if self.is_remote else nullcontext()

    def check_intact(self, key: str) -> None:  # noqa: B027
        """Raise if damage or deletion could make chunks look absent. `key` is known to exist."""

    def forget(self, key: str, span: ByteRange | None) -> None:  # noqa: B027
        """Drop any cached copy of these bytes, which turned out to be damaged or out of date."""

    def address(self, key: str) -> Hashable:
        """A key for the value that is the same by any route to it. It may hold credentials."""
        return self, key

    def identity(self, key: str) -> str:
        """A cache key for this remote store, which changes when the value at `key` does."""
        raise NotImplementedError


def merge_spans(spans: Iterable[ByteRange]) -> list[tuple[ByteRange, list[ByteRange]]]:
    """Merges nearby ranges. Returns each merged range with the ranges that it covers."""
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
