"""The process's one event loop for network requests, on a thread of its own.

Every store reads through coroutines. A remote store's run on this loop. A local store's never
suspend, so `finish` runs them on the caller's thread, with no event loop.
"""

import asyncio
import concurrent.futures
import os
import selectors
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import Any
from weakref import WeakValueDictionary

from fastpipe.support.parallel import Result, settle

_SOCKETS_A_TURN = 4


class _FewAtATime(selectors.DefaultSelector):
    """Serves the sockets that were ready first, and leaves the others for the loop's next turn.

    Otherwise all requests move in step: none is sent until every reply has been parsed, and then
    the loop sits idle for a round trip.
    """

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(timeout)[:_SOCKETS_A_TURN]


class _Network:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop(_FewAtATime())
        self.thread = threading.Thread(
            target=self.loop.run_forever, name="fastpipe-network", daemon=True
        )
        self.locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


# By process id. A forked child never closes the loop that it inherits, since that would remove the
# parent's sockets from the selector that they share.
_NETWORKS: dict[int, _Network] = {}


def _network() -> _Network:
    pid = os.getpid()
    if pid not in _NETWORKS:
        made = _Network()
        if _NETWORKS.setdefault(pid, made) is made:
            made.thread.start()
        else:
            made.loop.close()
    return _NETWORKS[pid]


def start(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Never blocks. The future's callbacks run on the loop's thread. Cancelling it stops `work`."""
    return asyncio.run_coroutine_threadsafe(work, _network().loop)


def wait(work: Coroutine[Any, Any, Result]) -> Result:
    if threading.current_thread() is _network().thread:
        work.close()
        raise RuntimeError("a blocking read on the network's own thread would never end")
    future = start(work)
    try:
        while not future.done():
            concurrent.futures.wait([future], timeout=1)  # so that Ctrl-C works on Windows
        return future.result()
    finally:
        future.cancel()


def close_soon(loop: asyncio.AbstractEventLoop, client: Any) -> None:
    """A finalizer for a client that was opened on the loop.

    fsspec's finalizer blocks until the loop has closed the client. If the garbage collector runs it
    on a thread that the loop is waiting for, all requests stall for a second.
    """
    own = _NETWORKS.get(os.getpid())
    if own is not None and own.loop is loop:  # else it is a parent's, as are its sockets
        closed = start(client.__aexit__(None, None, None))
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting and threading.current_thread() is not own.thread:
            concurrent.futures.wait([closed], timeout=1)  # or aiohttp would report it as unclosed


def finish(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as end:
        result: Result = end.value
        return result
    raise RuntimeError("a local read waited on the network")


async def in_thread(work: Callable[[], Result]) -> Result:
    """Run a blocking call on a daemon thread. A pool's thread would hold up Python's exit."""
    future: Future[Result] = Future()
    threading.Thread(
        target=settle, args=(future, work), name="fastpipe-request", daemon=True
    ).start()
    return await asyncio.wrap_future(future)


def lock(name: Hashable) -> asyncio.Lock:
    """The lock of that name, which keeps concurrent requests from fetching the same thing."""
    return _network().locks.setdefault(name, asyncio.Lock())
