"""One attempt at one request, through fsspec's file systems."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from fastpipe.stores.base import too_long
from fastpipe.stores.scratch import new_buffer

CONNECTIONS = 128
# Kept for ever: their finalizers would wait on an event loop that a forked child does not run.
_INHERITED: list[Any] = []


class Wanted(NamedTuple):
    """With no `start`, the whole value, of at most `length` bytes. -1 asks for its end."""

    start: int | None
    length: int

    def headers(self) -> dict[str, str]:
        if self.start is None:
            return {}
        span = (
            f"-{self.length}" if self.start < 0 else f"{self.start}-{self.start + self.length - 1}"
        )
        return {"Range": f"bytes={span}"}


class Reply(NamedTuple):
    data: memoryview
    size: int | None = None  # of the whole value
    stamp: str = ""  # changes when the value is written again


class Refusal(Exception):
    """The server answered with an error."""

    def __init__(self, status: int, reason: str, retry_after: str | None = None) -> None:
        super().__init__(f"the server answered {status} {reason}".strip())
        self.status = status
        self.retry_after = int(retry_after) if (retry_after or "").isdecimal() else 0  # type: ignore[arg-type]


class Transport:
    """Any fsspec file system, made anew in each process. Subclasses see the replies themselves."""

    def __init__(
        self, kind: type, arguments: tuple[Any, ...], options: Mapping[str, Any], timeout: float
    ) -> None:
        self._kind, self._arguments, self.timeout = kind, arguments, timeout
        self.options = {k: v for k, v in options.items() if k not in ("asynchronous", "loop")}
        self._made: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kind, self._arguments, self.options, self.timeout)

    def __del__(self) -> None:
        _INHERITED.extend(made for pid, made in self._made.items() if pid != os.getpid())

    @property
    def file_system(self) -> Any:
        pid = os.getpid()
        return self._made[pid] if pid in self._made else self._made.setdefault(pid, self._make())

    def get(self, path: str, wanted: Wanted) -> Reply | None:
        """None if, and only if, the value was not found."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._read(path, wanted)
        # Those that wrap HTTP call any failure "not found", and keep its cause only here.
        try:
            self.file_system.size(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if hidden := _hidden_failure(error):
                raise hidden from None
            return None
        raise ConnectionError("it exists, but the file system could not read it")

    def list(self, path: str) -> list[str]:
        self.file_system.invalidate_cache(path)
        try:
            found = [name.rstrip("/") for name in self.file_system.ls(path, detail=False)]
        except FileNotFoundError:
            return []
        return [name.rpartition("/")[2] for name in found if name != path.rstrip("/")]

    def _read(self, path: str, wanted: Wanted) -> Reply:
        system, (start, length) = self.file_system, wanted
        if start is None and "gcs" in system.protocol:  # a size would cost two more requests
            return Reply(memoryview(system.cat_file(path, start=0, end=length + 1)))
        if start is not None and start >= 0:
            return Reply(memoryview(system.cat_file(path, start=start, end=start + length)))
        size = system.size(path)  # these file systems cannot stop a reply halfway
        if start is not None:
            start = -length if size is None else max(0, size - length)
        elif size is not None and size > length:
            raise too_long(length)
        return Reply(memoryview(system.cat_file(path, start=start)), size)

    def _make(self, **defaults: Any) -> Any:
        options = {**self.options, **defaults, "skip_instance_cache": True}
        return self._kind(*self._arguments, **options)

    def _run(self, request: Any, *arguments: Any) -> Any:
        """Wait for a coroutine. With fsspec's `sync`, small chunks load a seventh slower."""
        loop, tasks = self.file_system.loop, list[Any]()
        finished: SimpleQueue[Any] = SimpleQueue()

        def start() -> None:
            tasks.append(loop.create_task(request(*arguments)))
            tasks[0].add_done_callback(finished.put)

        loop.call_soon_threadsafe(start)
        # The time-out is for silence. This deadline ends a reply that trickles on for ever.
        deadline = time.monotonic() + 30 * self.timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                task = finished.get(timeout=min(left, 1))  # on Windows, Ctrl-C ends no wait
            except Empty:
                continue
            return task.result()
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        raise TimeoutError("the reply did not end")


def _hidden_failure(error: BaseException) -> BaseException | None:
    """What lies behind a "not found" that was no 404."""
    cause = error.__cause__
    if cause is None:
        return None
    if isinstance(cause, asyncio.TimeoutError) or type(cause).__module__.startswith("aiohttp"):
        if (status := getattr(cause, "status", 0)) == 404:
            return None
        return Refusal(status, getattr(cause, "message", "")) if status else cause
    return _hidden_failure(cause)


async def read_reply(status: int, headers: Mapping[str, str], read: Any, wanted: Wanted) -> Reply:
    """Take in a successful HTTP reply, which must be all that was asked for and no more."""
    stamp = f"{headers.get('etag', '')} {headers.get('last-modified', '')}"
    stamp = stamp if stamp.strip() else ""
    declared = headers.get("content-length", "")
    length = int(declared) if declared.isdecimal() and "content-encoding" not in headers else None
    if wanted.start is None:
        if status != 200:
            raise Refusal(status, "where the whole value was asked for")
        data = await _read_body(read, length, wanted.length)
        return Reply(data, len(data), stamp)
    if status == 200:  # the server ignores ranges, so all of it comes
        data = await _read_body(read, length, 2**30)
        start = max(0, len(data) - wanted.length) if wanted.start < 0 else wanted.start
        return Reply(memoryview(bytes(data[start : start + wanted.length])), len(data), stamp)
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("content-range", "").strip())
    if match is None:
        raise Refusal(status, "without saying which bytes it sent")
    first, last = int(match[1]), int(match[2])
    size = None if match[3] == "*" else int(match[3])
    end = last + 1 if size is None else size
    start = max(0, end - wanted.length) if wanted.start < 0 else wanted.start
    data = await _read_body(read, length, wanted.length)
    if (first, last + 1, len(data)) != (start, min(end, start + wanted.length), last + 1 - first):
        raise ConnectionError(
            f"the server sent {len(data):,} bytes as {match[0]}, which is not what was asked for"
        )
    return Reply(data, size, stamp)


async def _read_body(read: Any, length: int | None, limit: int) -> memoryview:
    if length is not None and length > limit:
        raise too_long(limit)
    pieces, count = [], 0
    buffer = None if length is None else new_buffer(length)
    while piece := await read(2**22):
        if count + len(piece) > (limit if length is None else length):
            raise too_long(limit)
        if buffer is None:
            pieces.append(piece)
        else:
            buffer[count : count + len(piece)] = piece
        count += len(piece)
    if length is not None and count < length:
        raise ConnectionError(f"the reply ended after {count:,} of {length:,} bytes")
    return memoryview(b"".join(pieces)) if buffer is None else buffer
