"""Parallel maps for code that blocks, and helpers for futures."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from fastpipe.support.per_process import PerProcess

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 64  # in the whole process
_FREE_THREADS: PerProcess[threading.Semaphore] = PerProcess()


def then(future: Future[Item], convert: Callable[[Item], Result]) -> Future[Result]:
    """A future of the converted result. `convert` must be quick: the finishing thread runs it."""
    converted: Future[Result] = Future()
    future.add_done_callback(lambda done: settle(converted, lambda: convert(done.result())))
    converted.add_done_callback(lambda _: future.cancel())
    return converted


def settle(future: Future[Result], work: Callable[[], Result]) -> None:
    """Run `work` and set its result or exception on the future, unless that is cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def map_concurrently(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    when: bool = True,
    most: int = _MOST_THREADS + 1,
) -> list[Result]:
    """`work` of each item, on up to `most` threads, or serially if `when` is false.

    Unlike a thread pool, this may nest, and its threads end with the call and never hold up an
    exit. The caller works too, so it makes progress even when no thread is free. If several items
    fail, the earliest one's error is raised.
    """
    if len(items) < 2 or not when:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    waiting = list(range(len(items)))[::-1]
    helpers = _FREE_THREADS.get(lambda: threading.Semaphore(_MOST_THREADS))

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
        for _ in range(most - 1):
            if len(waiting) < 2 or errors or not helpers.acquire(blocking=False):
                break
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


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    count: int,
    ahead: int = 1,
    timeout: float | None = None,
) -> Generator[Result, None, None]:
    """`work` of each item, in order, on `count` threads that each run `ahead` items ahead.

    Only SimpleQueues pass between the threads. Ctrl-C can leave the Python locks of a
    ThreadPoolExecutor or a Future held, and the threads then never end.
    """
    jobs: SimpleQueue[tuple[Item, SimpleQueue[Any]] | None] = SimpleQueue()
    pending: deque[SimpleQueue[Any]] = deque()
    threads: list[threading.Thread] = []
    is_over = False

    def serve() -> None:
        while (job := jobs.get()) and not is_over:
            try:
                job[1].put([work(job[0])])
            except BaseException as error:
                job[1].put(error)
        jobs.put(None)  # for the next thread

    def stop() -> None:
        nonlocal is_over
        is_over = True
        jobs.put(None)
        for thread in threads if timeout is None else ():  # after a time-out, a join could hang
            if thread is not threading.current_thread():
                thread.join()

    atexit.register(stop)
    try:
        for item in items:
            pending.append(SimpleQueue())
            jobs.put((item, pending[-1]))
            if len(threads) < count:
                thread = threading.Thread(target=serve, name="fastpipe-read", daemon=True)
                thread.start()
                threads.append(thread)
            if len(pending) > count * ahead:
                yield _result_in(pending.popleft(), timeout)
        while pending:
            yield _result_in(pending.popleft(), timeout)
    finally:
        atexit.unregister(stop)
        stop()


def _result_in(queue: SimpleQueue[Any], timeout: float | None) -> Any:
    try:
        outcome = queue.get(timeout=timeout)
    except Empty:
        raise TimeoutError(f"a read took more than timeout={timeout} seconds") from None
    if isinstance(outcome, list):
        return outcome[0]
    try:
        raise outcome
    finally:
        del outcome  # its traceback holds this frame
