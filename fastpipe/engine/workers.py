"""The threads of one pass: they fetch, decode and gather, always the earliest batch first."""

import heapq
import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from fastpipe.engine.loads import Job
from fastpipe.support.cpus import usable_cores

_HURRIED_STEPS = 8  # after the consumer has had to wait
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait that has no end


class Stopped(Exception):
    """The pass was closed while its consumer waited."""


class Step:
    """One piece on its way. It is ready once its jobs, and all earlier steps' jobs, are done."""

    __slots__ = ("claimed", "error", "gather", "jobs_left", "number", "ready", "values")

    def __init__(self, gather: Callable[[], list[Any]]) -> None:
        self.gather = gather
        self.number = self.jobs_left = 0
        self.ready = self.claimed = False
        self.values: list[Any] | None = None
        self.error: BaseException | None = None


class Workers:
    """Holds no reference to its pass, so that an abandoned pass can be collected."""

    def __init__(self, threads: int, requests: int, fetch_bytes: int, depth: int) -> None:
        self._most_threads, self._most_requests = threads, requests if threads else 0
        self._fetch_bytes, self._depth = fetch_bytes, depth
        # Re-entrant, since the garbage collector may call `stop` from anywhere.
        self._lock = threading.RLock()
        self._can_work = threading.Condition(self._lock)
        self._can_fetch = threading.Condition(self._lock)
        self._advanced = threading.Condition(self._lock)
        self._threads: list[threading.Thread] = []
        self._fetchers: list[threading.Thread] = []
        self._to_fetch: deque[tuple[int, Step, Job]] = deque()
        self._to_decode: list[tuple[int, Step, Job, Any]] = []
        self._to_gather: deque[Step] = deque()
        self._unready: deque[tuple[Step, bool]] = deque()
        self._tickets = count()
        self._submitted = self._delivered = self._fetching = self._bytes_fetched = 0
        # With a thread on every core, one stands back while the loader is ahead: else it would
        # take the core of the very training loop that it feeds.
        self._calm_threads = threads - 1 if threads >= max(2, usable_cores()) else threads
        self._working, self._hurry_until = 0, _HURRIED_STEPS
        self._process = os.getpid()
        self.stopped = False

    def submit(self, step: Step, jobs: list[Job], gather_ahead: bool) -> None:
        """Small steps are gathered by the consumer, as that is cheaper than waking a thread."""
        step.number, step.jobs_left = self._submitted, len(jobs)
        self._submitted += 1
        gather_ahead = gather_ahead and self._most_threads > 0
        with self._lock:
            self._unready.append((step, gather_ahead))
            for job in jobs:
                if job.is_remote and self._most_requests:
                    self._to_fetch.append((next(self._tickets), step, job))
                    self._can_fetch.notify()
                else:
                    heapq.heappush(self._to_decode, (next(self._tickets), step, job, None))
            self._advance()
            self._wake()
        if jobs or gather_ahead:
            self._start_threads()

    def collect(self, step: Step) -> list[Any]:
        """Wait for the oldest step. Raises whatever its work raised."""
        while not self._most_threads and self._to_decode and not (step.ready or step.error):
            self._decode(*heapq.heappop(self._to_decode)[1:])
        with self._lock:
            while step.values is None and (step.claimed or not step.ready):
                if step.error is not None or self.stopped:
                    break
                self._hurry_until = self._delivered + _HURRIED_STEPS
                self._wake()
                self._advanced.wait(_POLL_SECONDS)
            if self.stopped:
                raise Stopped
            if step.error is not None:
                raise step.error
            step.claimed = True
            self._delivered += 1
            if self._to_gather and self._to_gather[0] is step:
                self._to_gather.popleft()
            self._wake()
        values, step.values = step.values, None
        return step.gather() if values is None else values

    def stop(self) -> bool:
        """Returns whether it is now certain that no thread will write to the cache again."""
        if self._process != os.getpid():  # a fork inherits the lock, but not the threads
            return False
        # A signal handler or the garbage collector may have interrupted a holder of the lock.
        holds_lock = self._lock._is_owned()  # type: ignore[attr-defined]
        with self._lock:
            self.stopped = True
            for condition in (self._can_work, self._can_fetch, self._advanced):
                condition.notify_all()
        if holds_lock or threading.current_thread() in self._threads + self._fetchers:
            return False
        # Fetchers never touch the cache, and may be waiting on a slow server.
        for thread in self._threads:
            thread.join()
        return True

    def _start_threads(self) -> None:
        wanted_fetchers = min(self._most_requests, self._fetching + len(self._to_fetch))
        for threads, wanted, target in (
            (self._threads, self._most_threads, self._work),
            (self._fetchers, wanted_fetchers, self._fetch),
        ):
            while len(threads) < wanted:
                thread = threading.Thread(target=target, name="fastpipe-reader", daemon=True)
                with self._lock:  # so that `stop` sees every thread that has started
                    thread.start()
                    threads.append(thread)

    def _work(self) -> None:
        has_worked = False
        while has_worked := self._work_once(has_worked):
            pass

    def _work_once(self, has_worked: bool) -> bool:
        """A call of its own, so that an idle thread holds on to no batch."""
        with self._lock:
            self._working -= has_worked
            while not (self.stopped or self._has_work()):
                self._can_work.wait()
            if self.stopped:
                return False
            if self._may_gather():
                step, job, fetched = self._to_gather.popleft(), None, None
                step.claimed = True
            else:
                _, step, job, fetched = heapq.heappop(self._to_decode)
            self._working += 1
            self._wake()
        if job is None:
            self._gather(step)
        else:
            self._decode(step, job, fetched)
        return True

    def _may_gather(self) -> bool:
        return bool(self._to_gather) and self._to_gather[0].number < self._delivered + self._depth

    def _has_work(self) -> bool:
        if self._working < self._calm_threads or self._delivered < self._hurry_until:
            return bool(self._to_decode) or self._may_gather()
        return bool(self._to_decode) and self._to_decode[0][1].number <= self._delivered + 1

    def _wake(self) -> None:
        """One thread at a time: each that takes work wakes the next."""
        if self._has_work():
            self._can_work.notify()

    def _gather(self, step: Step) -> None:
        try:
            step.values = step.gather()
        except BaseException as error:
            step.error = error
        with self._lock:
            if step.number == self._delivered:
                self._advanced.notify()

    def _decode(self, step: Step, job: Job, fetched: Any) -> None:
        try:
            job.decode(job.fetch() if job.is_remote and fetched is None else fetched)
        except BaseException as error:
            self._fail(step, error)
        with self._lock:
            if fetched is not None:
                self._bytes_fetched -= job.size
                self._can_fetch.notify()
            if step.error is None:
                step.jobs_left -= 1
                self._advance()

    def _fetch(self) -> None:
        while self._fetch_once():
            pass

    def _fetch_once(self) -> bool:
        with self._lock:
            while not (self.stopped or self._may_fetch()):
                self._can_fetch.wait()
            if self.stopped:
                return False
            ticket, step, job = self._to_fetch.popleft()
            self._fetching += 1
            self._bytes_fetched += job.size
            if self._may_fetch():
                self._can_fetch.notify()
        try:
            fetched = job.fetch()
        except BaseException as error:
            self._fail(step, error)
            return True
        with self._lock:
            self._fetching -= 1
            heapq.heappush(self._to_decode, (ticket, step, job, fetched))
            self._wake()
        return True

    def _may_fetch(self) -> bool:
        if not self._to_fetch:
            return False
        held = self._bytes_fetched
        return held == 0 or held + self._to_fetch[0][2].size <= self._fetch_bytes

    def _fail(self, step: Step, error: BaseException) -> None:
        """The step never becomes ready, so neither does any later one."""
        with self._lock:
            step.error = step.error or error
            self._advanced.notify()

    def _advance(self) -> None:
        while self._unready and self._unready[0][0].jobs_left == 0:
            step, gather_ahead = self._unready.popleft()
            step.ready = True
            if step.number == self._delivered:
                self._advanced.notify()
            if gather_ahead:
                self._to_gather.append(step)
