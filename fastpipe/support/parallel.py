"""Waiting on several requests at once, from a caller that blocks."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_HELPERS = 64  # in the whole process
_helpers = threading.Semaphore(_MOST_HELPERS)


def _reset() -> None:
    global _helpers
    _helpers = threading.Semaphore(_MOST_HELPERS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def then(future: Future[Item], convert: Callable[[Item], Result]) -> Future[Result]:
    """`convert` of the result. It must be quick, since it runs on whichever thread finishes."""
    converted: Future[Result] = Future()
    future.add_done_callback(lambda done: settle(converted, lambda: convert(done.result())))
    converted.add_done_callback(lambda _: future.cancel())
    return converted


def settle(future: Future[Result], work: Callable[[], Result]) -> None:
    """Give the future `work`'s outcome, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def map_concurrently(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Raises the error of the first item that failed.

    Unlike a pool, this may nest, outlives no call and never holds up an exit. The caller works
    too, so it gets on even when no helper is free.
    """
    if len(items) < 2:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    waiting, helpers = list(range(len(items)))[::-1], _helpers

    def serve() -> None:
        while not errors:
            try:
                number = waiting.pop()
            except IndexError:
                return
            try:
                results[number] = work(items[number])
            except Exception as error:
                errors[number] = error

    def help_out() -> None:
        try:
            serve()
        finally:
            helpers.release()

    threads: list[threading.Thread] = []
    try:
        while len(waiting) > 1 and not errors and helpers.acquire(blocking=False):
            threads.append(threading.Thread(target=help_out, name="fastpipe-request", daemon=True))
            threads[-1].start()
        serve()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()  # after Ctrl-C, the helpers start nothing more
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]
