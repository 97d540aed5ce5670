"""One pass's batches, in order, and the caches that passes hand on to each other."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.device.buffers import BufferPool
from fastpipe.engine.budget import Budget
from fastpipe.engine.gather import Gatherer, decodable_in_batch
from fastpipe.engine.jobs import Caches
from fastpipe.engine.located import pieces_of
from fastpipe.engine.planner import Pace, Planner
from fastpipe.engine.workers import Stopped, Workers
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.formats.reading import Reader
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.schedule import Span
from fastpipe.support.cpus import usable_cores

DEFAULT_REQUESTS = 128
_MOST_THREADS = 16
_MOST_DEPTH = 6
_JOBS_AHEAD_PER_THREAD = 2
_FETCH_SHARE = 0.1  # of `memory`, for bytes that have been fetched and await decoding


def default_threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


class Engine:
    """A loader's settings and caches. Passes that overlap take turns, so `memory` caps them all."""

    def __init__(
        self,
        fields: Sequence[Field],
        index: SampleIndex,
        budget: Budget,
        threads: int,
        requests: int,
        decoded_dir: DecodedDir | None = None,
    ) -> None:
        self.fields, self.index, self.budget, self.requests = fields, index, budget, requests
        self.sample_bytes = sum(
            f.column.row_bytes * len(f.window.steps) for f in fields if f.column
        )
        self.bytes_decoded = 0  # into the caches
        jobs_ahead = _JOBS_AHEAD_PER_THREAD * threads
        if threads and any(field.column and field.column.is_remote for field in fields):
            jobs_ahead += 2 * requests
        depth = min(threads + 1, _MOST_DEPTH) if threads else 0
        rows = sum(len(window.steps) for window in {field.window for field in fields})
        self.pace = Pace(threads, depth, jobs_ahead, self.sample_bytes, rows)
        self.readers = {
            f.column: Reader(f.column.arrays, f.column.dtype, decoded_dir)
            for f in fields
            if f.column
        }
        self.pool = BufferPool(most_idle=4 * len(fields) + 8)
        self.turn = threading.Lock()  # held by the pass that is making a batch
        self.caches: Caches | None = None
        self.holder: _Run | None = None  # the pass that has work planned in the caches

    def open(
        self, spans: Iterator[Span], allocate: Allocate | None, build: Callable[[list[Any]], Any]
    ) -> "EnginePass":
        """`build` makes a batch from one value per field."""
        for reader in self.readers.values():
            reader.check_copies_again()
        return EnginePass(_Run(self, spans, allocate), build)


class _Run:
    """Joins one pass's planner to its threads."""

    def __init__(self, engine: Engine, spans: Iterator[Span], allocate: Allocate | None) -> None:
        self._engine, self._gatherer = engine, Gatherer(engine.fields, engine.pool, allocate)
        pieces = pieces_of(spans, engine.index, engine.fields)
        self._planner = Planner(pieces, self._gatherer, engine.pace)
        self._workers: Workers | None = None
        self._is_closed = False

    def next_values(self) -> list[Any]:
        with self._engine.turn:
            if self._is_closed:
                raise Stopped
            return self._next_values()

    def close(self) -> None:
        """Never waits for its turn, since the garbage collector calls this too."""
        self._is_closed = True
        engine, workers, has_turn = self._engine, self._workers, list[bool]()
        if workers is None or not workers.stop():
            return
        try:
            # In one call, so that Ctrl-C cannot come between taking the lock and noting it.
            has_turn.extend(map(engine.turn.acquire, [False]))
            if any(has_turn) and engine.holder is self:
                self._give_back()
        finally:
            if any(has_turn):
                engine.turn.release()

    def _take_over(self) -> Workers:
        engine = self._engine
        if engine.holder is not None:
            engine.holder._give_back()
        fetch_bytes = int(_FETCH_SHARE * engine.budget.memory)
        workers = self._workers = Workers(self._gatherer, engine.pace, engine.requests, fetch_bytes)
        engine.holder = self
        if self._is_closed:  # from another thread, which saw no workers to stop
            raise Stopped
        return workers

    def _give_back(self) -> None:
        engine = self._engine
        caches, engine.caches = engine.caches, None
        if self._workers is not None:
            self._workers.stop()
        self._planner.withdraw(caches)
        self._workers, engine.holder, engine.caches = None, None, caches

    def _next_values(self) -> list[Any]:
        engine, planner, parts = self._engine, self._planner, []
        workers = self._workers
        if workers is None or workers.is_stopped:  # as when another's taking over was interrupted
            workers = self._take_over()
        while True:
            # Should a change to the caches be interrupted half-way, they are dropped, not trusted.
            caches, engine.caches = engine.caches or self._new_caches(), None
            if requests := planner.plan(caches):
                workers.submit(requests)
                engine.bytes_decoded += planner.bytes_planned
                planner.bytes_planned = 0
            engine.caches = caches
            if not planner.planned:
                raise planner.failure or Stopped
            request = planner.planned[0]
            parts.append(workers.collect(request))
            engine.caches = None
            planner.retire_first()
            engine.caches = caches
            if request.piece.ends_batch:
                return self._gatherer.join(parts) if request.piece.is_part else parts[0]

    def _new_caches(self) -> Caches:
        engine = self._engine
        return Caches(
            engine.budget, decodable_in_batch(engine.fields, engine.budget), engine.readers
        )


class EnginePass(Iterator[Any]):
    """One pass's batches. Closing it, from any thread, or dropping it stops its threads."""

    def __init__(self, run: _Run, build: Callable[[list[Any]], Any]) -> None:
        self._run, self._build = run, build
        self.close = weakref.finalize(self, run.close)  # also runs at exit

    def __next__(self) -> Any:
        try:
            values = self._run.next_values()
        except BaseException as error:
            self.close()
            if isinstance(error, Stopped):
                raise StopIteration from None
            raise
        return self._build(values)
