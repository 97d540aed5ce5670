"""Read-ahead: plans pieces into the caches, and hands finished batches over in order.

Planning runs on the consumer's thread. It holds the GIL wherever it runs, and there it is never
waited for, needs no lock, and cannot depend on timing.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.engine.budget import Budget
from fastpipe.engine.caches import Admission, Caches
from fastpipe.engine.gather import join_parts
from fastpipe.engine.paged import Pressure
from fastpipe.engine.pieces import Piece, distinct_windows, pieces_of
from fastpipe.engine.workers import Step, Stopped, Workers
from fastpipe.plan import Integers
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.schedule import Span
from fastpipe.support.cpus import usable_cores

DEFAULT_REQUESTS = 128
_MOST_THREADS = 16
_MOST_STEPS_AHEAD = 512
_MOST_PLANNED_AT_ONCE = 16
_JOBS_AHEAD_PER_THREAD = 8
_SMALLEST_GATHERED_AHEAD = 256 * 1024
_FETCH_SHARE = 0.1  # of `memory`, for bytes that have been fetched and await decoding


def default_threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


class _Planned(NamedTuple):
    piece: Piece
    time: int
    admission: Admission
    step: Step


class _Run:
    """One pass's use of the caches."""

    def __init__(self, pieces: Iterator[Piece], allocate: Allocate | None) -> None:
        self.pieces, self.allocate = pieces, allocate
        self.waiting: deque[Piece] = deque()
        self.planned: deque[_Planned] = deque()
        self.jobs_ahead = 0
        self.workers: Workers | None = None
        self.failure: Exception | None = None  # from the order itself; raised in its turn
        self.open_rows: tuple[Integers, Integers] | None = None
        self.closed = False

    def next_piece(self) -> Piece | None:
        if self.waiting:
            return self.waiting.popleft()
        try:
            return next(self.pieces, None)
        except Exception as error:
            self.failure = error
            return None

    def note_open_rows(self, piece: Piece) -> None:
        if piece.holds is None:
            return
        lanes, first_rows, end_rows, count = piece.holds.between(piece.start, piece.stop)
        if self.open_rows is None:
            self.open_rows = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self.open_rows[0][lanes], self.open_rows[1][lanes] = first_rows, end_rows


class Engine:
    """Keeps its caches from pass to pass. Passes that overlap take turns at them."""

    def __init__(
        self,
        fields: Sequence[Field],
        index: SampleIndex,
        budget: Budget,
        threads: int,
        requests: int,
    ) -> None:
        self._fields, self._index, self._budget = fields, index, budget
        self._windows = distinct_windows(fields)
        self._threads, self._requests = threads, requests
        self._depth = min(threads + 1, 6) if threads else 0
        self._jobs_ahead = _JOBS_AHEAD_PER_THREAD * threads
        if threads and any(field.column and field.column.is_remote for field in fields):
            self._jobs_ahead += 2 * requests
        self.sample_bytes = sum(
            f.column.row_bytes * len(f.window.steps) for f in fields if f.column
        )
        self.bytes_decoded = 0
        self._lock = threading.Lock()
        self._caches: Caches | None = None
        self._owner: _Run | None = None
        self._time = 0

    def open(
        self, spans: Iterator[Span], allocate: Allocate | None, build: Callable[[list[Any]], Any]
    ) -> "Reading":
        """`build` makes a batch from one value per field."""
        return Reading(self, _Run(pieces_of(spans, self._index, self._windows), allocate), build)

    def next_values(self, run: _Run) -> list[Any] | None:
        with self._lock:
            try:
                return None if run.closed else self._next_values(run)
            except Stopped:
                return None

    def close(self, run: _Run) -> None:
        """Never waits for the lock, since the garbage collector calls this too."""
        run.closed = True
        workers = run.workers
        if workers is not None and workers.stop() and self._lock.acquire(blocking=False):
            try:
                if self._owner is run:
                    self._release()
            finally:
                self._lock.release()

    def _next_values(self, run: _Run) -> list[Any] | None:
        if self._owner is not run:
            self._release()
            fetch_bytes = int(_FETCH_SHARE * self._budget.memory)
            run.workers = Workers(self._threads, self._requests, fetch_bytes, self._depth)
            self._owner = run
            if run.closed:  # from another thread, which saw no workers to stop
                return None
        assert run.workers is not None
        parts = []
        while True:
            # Should planning be interrupted half-way, the caches are dropped, not trusted.
            caches, self._caches = self._caches or Caches(self._fields, self._budget), None
            self._plan_ahead(run, caches)
            self._caches = caches
            if not run.planned:
                if run.failure is not None:
                    raise run.failure
                return None
            piece, _, admission, step = run.planned[0]
            values = run.workers.collect(step)
            run.planned.popleft()
            run.jobs_ahead -= len(admission.jobs)
            if not piece.is_part:
                return values
            parts.append(values)
            if piece.ends_batch:
                return join_parts(parts, run.allocate)

    def _release(self) -> None:
        """Take the caches back, without the bands whose loading may not have finished."""
        run, caches, self._caches = self._owner, self._caches, None
        if run is not None and run.workers is not None:
            run.workers.stop()
            while run.planned:
                piece, _, admission, _ = run.planned.pop()
                run.waiting.appendleft(piece)
                for cache, bands in admission.fresh if caches else ():
                    cache.forget(bands)
            run.workers, run.jobs_ahead = None, 0
        self._owner, self._caches = None, caches

    def _plan_ahead(self, run: _Run, caches: Caches) -> None:
        """In bursts: between batches, copying empties the CPU's caches, and cold code is slow."""
        steps = len(run.planned)
        if steps > self._depth and (
            self._jobs_beyond_first(run) >= self._jobs_ahead
            or steps >= _MOST_STEPS_AHEAD
            or caches.hold_everything
        ):
            return
        for _ in range(_MOST_PLANNED_AT_ONCE):
            if not self._plan_one(run, caches):
                return
            if len(run.planned) > self._depth and run.jobs_ahead > 3 * self._jobs_ahead:
                return

    def _jobs_beyond_first(self, run: _Run) -> int:
        return run.jobs_ahead - len(run.planned[0].admission.jobs)

    def _plan_one(self, run: _Run, caches: Caches) -> bool:
        piece = run.next_piece()
        while piece is not None:
            self._time += 1
            busy_since = run.planned[0].time if run.planned else self._time
            pressure = Pressure(self._time, busy_since, run.open_rows, not run.planned)
            admission = caches.admit(piece, pressure)
            if admission is not None:
                self._submit(run, piece, admission, caches)
                return True
            if run.planned:
                run.waiting.appendleft(piece)
                break
            assert piece.stop - piece.start > 1, "the budget holds any one sample"
            piece, rest = piece.halves()
            run.waiting.appendleft(rest)
        return False

    def _submit(self, run: _Run, piece: Piece, admission: Admission, caches: Caches) -> None:
        assert run.workers is not None
        allocate = None if piece.is_part else run.allocate
        step = Step(partial(caches.gather, piece, admission.rows, allocate))
        run.planned.append(_Planned(piece, self._time, admission, step))
        run.note_open_rows(piece)
        if admission.jobs:
            run.jobs_ahead += len(admission.jobs)
            self.bytes_decoded += sum(job.size for job in admission.jobs)
        is_large = (piece.stop - piece.start) * self.sample_bytes >= _SMALLEST_GATHERED_AHEAD
        run.workers.submit(step, admission.jobs, gather_ahead=is_large)


class Reading(Iterator[Any]):
    """One pass's batches. Closing it, from any thread, or dropping it stops its threads."""

    def __init__(self, engine: Engine, run: _Run, build: Callable[[list[Any]], Any]) -> None:
        self._engine, self._run, self._build = engine, run, build
        self.close = weakref.finalize(self, engine.close, run)  # also runs at exit

    def __next__(self) -> Any:
        try:
            values = self._engine.next_values(self._run)
            if values is None:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        return self._build(values)
