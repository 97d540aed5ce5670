"""The threads of one pass: they decode and gather, always the earliest batch first."""

import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from fastpipe.engine.gather import Gatherer
from fastpipe.engine.planner import Pace
from fastpipe.engine.requests import Job, Request
from fastpipe.formats.reading import carry_out
from fastpipe.native.calls import BAND
from fastpipe.support.cpus import usable_cores

_HURRIED_BATCHES = 8  # after the consumer has had to wait, all threads work for so long
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait that has no end

# A request with one of its jobs and what was fetched for that, or with a share of its gather.
_Task = tuple[Request, Job | int, Any]
_Inbox = SimpleQueue[_Task | None]


class Stopped(Exception):
    """The pass was closed while its consumer waited."""


class Workers:
    """Holds no reference to its pass, so that an abandoned pass can be collected.

    No thread ever waits for a lock here, so a signal handler or the garbage collector may call
    `stop` anywhere. Threads append events to a queue, and whichever gets the lock drains it.
    """

    def __init__(self, gatherer: Gatherer, pace: Pace, requests: int, fetch_bytes: int) -> None:
        self._gatherer, self.pace = gatherer, pace
        self._most_requests, self._most_fetched = requests, fetch_bytes
        self._stop, self._process = bytearray(1), os.getpid()
        self._events: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._draining = threading.Lock()
        self._advanced: SimpleQueue[None] = SimpleQueue()
        self._busy: set[_Inbox] = set()  # of the threads that have not ended
        self._awaited: Request | None = None
        self._reached = 0  # the batches that the consumer has collected, or is waiting for
        self._hurry_until = _HURRIED_BATCHES
        # All else belongs to whichever thread is draining the events.
        self._threads: list[threading.Thread] = []
        self._inboxes: list[_Inbox] = []
        self._idle: list[_Inbox] = []
        self._unready: deque[Request] = deque()
        self._to_fetch: deque[tuple[int, Request, Job]] = deque()
        self._to_decode: list[tuple[int, _Task]] = []
        self._to_gather: deque[tuple[Request, int]] = deque()
        self._fetching: set[Future[Any]] = set()
        self._bytes_fetched = 0
        self._job_numbers, self._accepted = count(), 0
        # With a thread on every core, one stays idle while the loader is ahead. Otherwise it
        # would take the training loop's own core.
        self._threads_when_ahead = pace.threads - (pace.threads >= max(2, usable_cores()))

    def submit(self, requests: list[Request]) -> None:
        if self.pace.threads:
            self._post(self._accept, requests)

    def collect(self, request: Request) -> list[tuple[Any, ...]]:
        """Wait for the oldest request, and give each batch's values. Raises what its work did."""
        for job in () if self.pace.threads else request.jobs:
            carry_out((), job.loads, self._stop, _fetch(job).result() if job.remote else ())
        self._reached += request.batches.size
        if self.pace.threads and not request.is_done:
            self._awaited, self._hurry_until = request, self._reached + _HURRIED_BATCHES
            self._post()
            while not (request.is_done or request.error or self._stop[0]):
                with suppress(Empty):
                    self._advanced.get(timeout=_POLL_SECONDS)
            self._awaited = None
        elif self._to_gather or self._to_decode:
            self._post()
        if request.error is not None and not self._stop[0]:
            raise request.error
        if not (request.shares or self._stop[0]):
            self._gatherer.gather(request, 0, self._stop)
        if self._stop[0]:  # the work may have been cut short
            raise Stopped
        values, request.values, request.outs = request.values, [], []
        return list(zip(*values, strict=True))

    def stop(self) -> bool:
        """Returns whether it is now certain that no thread will write to the caches again."""
        if self._process != os.getpid():  # a fork does not inherit the threads
            return False
        self._stop[0] = True
        self._advanced.put(None)
        for inbox in list(self._inboxes):
            inbox.put(None)
        for future in self._fetching.copy():
            future.cancel()
        threads = list(self._threads)
        if threading.current_thread() in threads:
            return False
        for thread in threads:
            thread.join()
        while self._busy:  # once a join has been interrupted, Python takes its thread for ended
            time.sleep(0.001)
        self._events.clear()  # which refers to this object, and so would keep the caches alive
        return True

    @property
    def is_stopped(self) -> bool:
        return bool(self._stop[0])

    def _post(self, handle: Callable[..., None] = lambda: None, *arguments: Any) -> None:
        self._events.append((handle, arguments))
        while self._events and not self._stop[0] and self._draining.acquire(blocking=False):
            try:
                while self._events:
                    handle, arguments = self._events.popleft()
                    handle(*arguments)
                self._start_fetches()
                self._start_tasks()
            finally:
                self._draining.release()

    def _accept(self, requests: list[Request]) -> None:
        for request in requests:
            request.number, request.tasks_left = self._accepted, len(request.jobs)
            self._accepted += request.batches.size
            for job in request.jobs:
                if job.remote is None:
                    heapq.heappush(self._to_decode, (next(self._job_numbers), (request, job, ())))
                else:
                    self._to_fetch.append((next(self._job_numbers), request, job))
        self._unready += requests
        self._advance()

    def _advance(self) -> None:
        while self._unready and not self._unready[0].tasks_left:
            request = self._unready.popleft()
            request.tasks_left = request.shares
            self._to_gather += [(request, share) for share in range(request.shares)]
            if not request.shares:
                self._settle(request, None)

    def _settle(self, request: Request, error: BaseException | None) -> None:
        """After a failed job it never becomes ready, so neither does any later request."""
        request.error, request.is_done = request.error or error, error is None
        if request is self._awaited:
            self._advanced.put(None)

    def _start_fetches(self) -> None:
        while self._to_fetch and len(self._fetching) < self._most_requests:
            number, request, job = self._to_fetch[0]
            if self._bytes_fetched and self._bytes_fetched + job.size > self._most_fetched:
                return
            self._to_fetch.popleft()
            self._bytes_fetched += job.size
            try:
                future = _fetch(job)
            except Exception as error:
                self._settle(request, error)
                continue
            self._fetching.add(future)
            future.add_done_callback(partial(self._post, self._fetched, number, request, job))

    def _fetched(self, number: int, request: Request, job: Job, future: Future[Any]) -> None:
        self._fetching.discard(future)
        try:
            heapq.heappush(self._to_decode, (number, (request, job, future.result())))
        except Exception as error:
            self._settle(request, error)

    def _start_tasks(self) -> None:
        while (working := len(self._inboxes) - len(self._idle)) < self.pace.threads:
            is_free = working < self._threads_when_ahead or self._reached < self._hurry_until
            horizon = self._reached + self.pace.depth
            task: _Task
            if is_free and self._to_gather and self._to_gather[0][0].number < horizon:
                task = (*self._to_gather.popleft(), ())
            elif self._to_decode and (
                is_free or self._to_decode[0][1][0].number <= self._reached + 1
            ):
                task = heapq.heappop(self._to_decode)[1]
            else:
                return
            try:
                # The thread that finished last is awake still, and its CPU's cache is warm.
                (self._idle.pop() if self._idle else self._start_thread()).put(task)
            except RuntimeError as error:  # the system has no thread to spare
                self._settle(task[0], error)
                return

    def _start_thread(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        self._inboxes.append(inbox)  # first, so that `stop` reaches it whenever Ctrl-C comes
        thread = threading.Thread(
            target=self._work, args=[inbox], name="fastpipe-reader", daemon=True
        )
        thread.start()
        self._threads.append(thread)
        return inbox

    def _work(self, inbox: _Inbox) -> None:
        self._busy.add(inbox)
        try:
            while not self._stop[0]:
                self._work_on(inbox, inbox.get())
        finally:
            self._busy.remove(inbox)

    def _work_on(self, inbox: _Inbox, task: _Task | None) -> None:
        """A call of its own, so that an idle thread holds on to no batch."""
        if task is None or self._stop[0]:
            return
        request, work, fetched = task
        try:
            if isinstance(work, int):
                self._gatherer.gather(request, work, self._stop)
            else:
                carry_out((), work.loads, self._stop, fetched)
        except BaseException as error:
            self._post(self._finished, inbox, request, work, error)
        else:
            self._post(self._finished, inbox, request, work, None)

    def _finished(
        self, inbox: _Inbox, request: Request, work: Job | int, error: BaseException | None
    ) -> None:
        self._idle.append(inbox)
        request.tasks_left -= error is None
        if not isinstance(work, int):
            self._bytes_fetched -= work.size if work.remote else 0
            self._advance()
        if error is not None or (isinstance(work, int) and not request.tasks_left):
            self._settle(request, error)


def _fetch(job: Job) -> Future[list[Any]]:
    assert job.remote is not None
    return job.remote.fetch(list(dict.fromkeys(job.loads[0].runs[:, BAND].tolist())))
