"""One attempt at one request, through any of fsspec's file systems."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from fastpipe.stores import network
from fastpipe.stores.base import ABOUT, END, Reply, Wanted
from fastpipe.stores.remote.forks import refuse_after_fork
from fastpipe.stores.remote.replies import HttpError

# A forked child keeps its parent's file systems for ever: their finalizers would wait on an event
# loop that the child does not run.
_INHERITED: list[Any] = []


class Transport:
    """Makes its file system anew in each process. Subclasses speak HTTP directly instead."""

    replies_have_stamps = False

    def __init__(
        self, kind: type, arguments: tuple[Any, ...], options: Mapping[str, Any], timeout: float
    ) -> None:
        self._kind, self._arguments, self.timeout = kind, arguments, timeout
        self.options = {k: v for k, v in options.items() if k not in ("asynchronous", "loop")}
        self._made: dict[int, Any] = {}
        self._listings_from = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kind, self._arguments, self.options, self.timeout)

    def __del__(self, keep: Any = _INHERITED.extend, getpid: Any = os.getpid) -> None:
        """The defaults outlive the module's names, which Python clears as it exits."""
        keep(made for pid, made in self._made.items() if pid != getpid())

    async def get(self, path: str, wanted: Wanted) -> Reply | None:
        """None if, and only if, the value was not found."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return await self._read(path, wanted)
        # File systems built on HTTP report any failure as "not found". Only `size` keeps the cause.
        try:
            await self._call("size", path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if hidden := _hidden_failure(error):
                raise hidden from None
            return None
        raise ConnectionError("it exists, but the file system could not read it")

    async def stamp(self, path: str, since: float) -> str | None:
        """None if the value was not found."""
        if self.replies_have_stamps:
            reply = await self.get(path, ABOUT)
            return None if reply is None else reply.stamp or ""
        system = await self._opened()
        # Some file systems list a folder to learn of one file, so listings are dropped only once.
        if self._listings_from < since:
            self._listings_from = time.time()
            system.invalidate_cache()
        try:
            return str(await network.in_thread(partial(system.ukey, path)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    async def list(self, path: str) -> list[str]:
        (await self._opened()).invalidate_cache(path)
        try:
            found = [name.rstrip("/") for name in await self._call("ls", path, detail=False)]
        except FileNotFoundError:
            return []
        return [name.rpartition("/")[2] for name in found if name != path.rstrip("/")]

    async def _opened(self) -> Any:
        """This process's result of `_open`."""
        pid = os.getpid()
        if pid not in self._made:
            async with network.lock(self):
                if pid not in self._made:
                    self._made[pid] = await self._open()
        return self._made[pid]

    async def _open(self) -> Any:
        refuse_after_fork(self._kind)
        return await network.in_thread(self._make)  # which may log in

    def _make(self, **defaults: Any) -> Any:
        options = {**self.options, **defaults, "skip_instance_cache": True}
        return self._kind(*self._arguments, **options)

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call the file system's coroutine of that name, or else its method on a thread."""
        from fsspec.asyn import AsyncFileSystem

        system = await self._opened()
        if not isinstance(system, AsyncFileSystem) or not hasattr(system, f"_{method}"):
            return await network.in_thread(partial(getattr(system, method), *arguments, **options))
        request = getattr(system, f"_{method}")(*arguments, **options)  # fsspec documents these
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request, system.loop))

    async def _read(self, path: str, wanted: Wanted) -> Reply:
        (start, length), size = wanted, None
        if start is None and "gcs" in (await self._opened()).protocol:
            start, length = 0, length + 1  # a size would cost two more requests
        elif start is None or start == END or not length:
            size = await self._call("size", path)  # first, since `cat_file` has no limit
            if size is None and length:
                whole = memoryview(await self._call("cat_file", path))
                return Reply(wanted.cut_from(whole), len(whole))
            start, length = wanted.within(size or 0)
        if wanted.start is None and size is not None:  # all of it, since the size may be an old one
            return Reply(memoryview(await self._call("cat_file", path)), size)
        if not length:
            return Reply(memoryview(b""), size)
        options = {"start": start, "end": start + length, **self._without_read_ahead(length)}
        return Reply(memoryview(await self._call("cat_file", path, **options)), size)

    def _without_read_ahead(self, length: int) -> dict[str, Any]:
        """fsspec's own `cat_file` opens a file, which would fetch megabytes past the range."""
        from fsspec import AbstractFileSystem
        from fsspec.asyn import AsyncFileSystem
        from fsspec.implementations.cached import CachingFileSystem

        opens_a_file = getattr(self._kind, "cat_file", None) is AbstractFileSystem.cat_file
        if not opens_a_file or issubclass(self._kind, (AsyncFileSystem, CachingFileSystem)):
            return {}
        return {"cache_type": "none", "block_size": max(2, length)}  # 0 and 1 have other meanings


def _hidden_failure(error: BaseException) -> BaseException | None:
    """The real cause of a FileNotFoundError, unless that was a 404."""
    cause = error.__cause__
    if cause is None:
        return None
    if isinstance(cause, asyncio.TimeoutError) or type(cause).__module__.startswith("aiohttp"):
        if (status := getattr(cause, "status", 0)) == 404:
            return None
        return HttpError(status, getattr(cause, "message", "")) if status else cause
    return _hidden_failure(cause)
