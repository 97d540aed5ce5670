"""The one thread on which a process waits for all of its requests.

Reading is written once, as coroutines. Those of a remote store run here. Those of a local store
never suspend, so `finish` runs them on the caller's thread, with no event loop.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import Any
from weakref import WeakValueDictionary

from fastpipe.support.parallel import Result, settle


class _Network:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(
            target=self.loop.run_forever, name="fastpipe-network", daemon=True
        )
        self.turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()


# By process id. A forked child keeps its parent's: to close that would unhook the parent's sockets.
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
    """Never blocks. The future's callbacks run on the loop's thread; to cancel it ends `work`."""
    return asyncio.run_coroutine_threadsafe(work, _network().loop)


def wait(work: Coroutine[Any, Any, Result]) -> Result:
    if threading.current_thread() is _network().thread:
        work.close()
        raise RuntimeError("a blocking read on the network's own thread would never end")
    future = start(work)
    try:
        while not future.done():
            concurrent.futures.wait([future], timeout=1)  # on Windows, Ctrl-C ends no wait
        return future.result()
    finally:
        future.cancel()


def close_soon(loop: asyncio.AbstractEventLoop, client: Any) -> None:
    """A finalizer for a client that was opened on the loop.

    fsspec's own waits for the loop. But the collector may run on a thread that the loop is
    waiting for, and then all requests stand still for a second, for each client.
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
    """For a library that blocks. Unlike a pool's thread, this one never holds up an exit."""
    future: Future[Result] = Future()
    threading.Thread(
        target=settle, args=(future, work), name="fastpipe-request", daemon=True
    ).start()
    return await asyncio.wrap_future(future)


def turn(name: Hashable) -> asyncio.Lock:
    """Held while fetching what many requests need, so that it is fetched once."""
    return _network().turns.setdefault(name, asyncio.Lock())
