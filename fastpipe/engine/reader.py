"""One pass's batches, in order, and the caches that passes hand on to each other."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.device.buffers import BufferPool
from fastpipe.engine.budget import Demand, plan_budget, plan_with_spare_memory
from fastpipe.engine.cache import Cache
from fastpipe.engine.first_come import FirstComeCache
from fastpipe.engine.gather import Gatherer
from fastpipe.engine.located import locate
from fastpipe.engine.lookahead import Lookahead
from fastpipe.engine.planner import Pace, Planner
from fastpipe.engine.requests import Request
from fastpipe.engine.row_cache import RowCache
from fastpipe.engine.whole_cache import WholeCache
from fastpipe.engine.workers import Stopped, Workers
from fastpipe.formats.reading import Reader
from fastpipe.native.calls import COUNT, TO
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.schedule import Span

DEFAULT_REQUESTS = 128
_JOBS_AHEAD_PER_THREAD = 2
_FETCH_SHARE = 0.1  # of `memory`, for bytes that have been fetched and await decoding


class Engine:
    """A loader's settings and caches. Passes that overlap take turns, so `memory` caps them all."""

    def __init__(
        self, fields: Sequence[Field], demand: Demand, memory: int | None, requests: int
    ) -> None:
        self.fields, self.requests, self.demand = fields, requests, demand
        self.index = demand.groups[0].index
        self.budget, self._claim = plan_with_spare_memory(demand, memory)
        self.memory = self.budget.memory
        self.readers = {
            f.column: Reader(f.column.arrays, f.column.dtype, demand.disk)
            for f in fields
            if f.column
        }
        self.pool = BufferPool(most_idle=5 * len(fields) + 8)
        self.turn = threading.Lock()  # held by the pass that is making a batch
        self.caches: list[Cache] | None = None
        self.holder: _Run | None = None  # the pass that has work planned in the caches
        self.clock = 0  # the time after the last batch delivered
        self._counts_on_disk = bool(
            demand.disk and not demand.disk.is_full and self.budget.uncached
        )
        self._string_bytes = self._string_estimate = 0

    def open(
        self,
        spans: Iterator[Span],
        later: Iterator[Span] | None,
        allocate: Allocate | None,
        build: Callable[[Sequence[Any]], Any],
    ) -> "EnginePass":
        """`Lookahead` says what `later` is. `build` makes a batch from its values."""
        for reader in self.readers.values():
            reader.check_copies_again()
        return EnginePass(_Run(self, Lookahead(spans, later, self.clock), allocate), build)

    def pace(self) -> Pace:
        threads, fields = self.budget.threads, self.fields
        jobs_ahead = _JOBS_AHEAD_PER_THREAD * threads
        if threads and any(column.is_remote for column in self.readers):
            jobs_ahead += 2 * self.requests
        size = sum(
            f.column.row_bytes * len(f.window.steps) * (4 if f.as_fraction else 1)
            for f in fields
            if f.column
        )
        rows = sum(len(window.steps) for window in {field.window for field in fields})
        return Pace(threads, self.budget.depth, jobs_ahead, size, rows, self.memory)

    def new_caches(self) -> list[Cache]:
        budget = self.budget
        retained = [
            FirstComeCache(kept.group, kept.slots) if kept.is_first_come else RowCache(kept)
            for kept in budget.retained
        ]
        return [*map(WholeCache, budget.whole), *retained, *map(Cache, budget.uncached)]

    def note_delivered(self, request: Request) -> bool:
        """Says whether the budget rested on an estimate that proved wrong, and has been redone.

        Strings may be longer than a sample of them was, and `decoded_dir` may fill up.
        """
        self.clock = request.batches.times.stop
        for cache, runs in request.runs:
            for column, arena in zip(cache.group.columns, cache.arenas, strict=True):
                if arena.dtype.hasobject:
                    strings = arena[Intervals(runs[:, TO], runs[:, COUNT]).values()]
                    self._string_bytes += sum(map(len, strings.flat))
                    self._string_estimate += len(strings) * column.row_bytes
        disk, memory = self.demand.disk, self.budget.memory
        if 4 * self._string_bytes > self.memory:
            fitting = self.memory * self._string_estimate // self._string_bytes
            memory = fitting * 4 // 5 if 1.1 * fitting < memory else memory
        has_filled = self._counts_on_disk and disk is not None and disk.is_full
        if has_filled or memory < self.budget.memory:
            self.budget = plan_budget(self.demand, memory)
            self._counts_on_disk &= not has_filled
            return True
        return False


class _Run:
    """Joins one pass's planner to its threads."""

    def __init__(self, engine: Engine, lookahead: Lookahead, allocate: Allocate | None) -> None:
        self._engine, self._lookahead = engine, lookahead
        self._gatherer = Gatherer(engine.fields, engine.readers, engine.pool, allocate)
        coming = locate(lookahead, engine.index, engine.fields)
        # Several batches to a request would run a sampler further ahead, and repeat failed fetches.
        singly = not engine.demand.is_foreseen or any(column.is_remote for column in engine.readers)
        self._planner = Planner(lookahead, coming, self._gatherer, singly)
        self._collected: deque[Sequence[Any]] = deque()
        self._workers: Workers | None = None
        self._is_closed = False

    def next_values(self) -> Sequence[Any]:
        while not self._is_closed:
            if self._collected:
                return self._collected.popleft()
            with self._engine.turn:
                if not self._is_closed:
                    self._collect()
        raise Stopped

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
        fetch_bytes = int(_FETCH_SHARE * engine.memory)
        workers = self._workers = Workers(
            self._gatherer, engine.pace(), engine.requests, fetch_bytes
        )
        engine.holder = self
        if self._is_closed:  # from another thread, which saw no workers to stop
            raise Stopped
        return workers

    def _give_back(self) -> None:
        engine = self._engine
        caches, engine.caches = engine.caches, None
        if self._workers is not None:
            self._workers.stop()
        self._planner.withdraw(caches or ())
        self._workers, engine.holder, engine.caches = None, None, caches

    def _collect(self) -> None:
        engine, planner, workers = self._engine, self._planner, self._workers
        if workers is None or workers.is_stopped:  # as when another's taking over was interrupted
            workers = self._take_over()
        # Should a change to the caches be interrupted half-way, they are dropped, not trusted.
        caches, engine.caches = engine.caches or engine.new_caches(), None
        if requests := planner.plan(caches, workers.pace):
            workers.submit(requests)
        engine.caches = caches
        if not planner.planned:
            raise self._lookahead.failure or Stopped
        request = planner.planned[0]
        try:
            self._collected += workers.collect(request)
        except Exception:
            if request.batches.size == 1 or self._is_closed:
                raise
            planner.singly = True  # so that the batches before the faulty one are delivered
            self._give_back()
            return
        engine.caches = None
        planner.retire_first()
        if engine.note_delivered(request):
            self._give_back()
        else:
            engine.caches = caches


class EnginePass(Iterator[Any]):
    """One pass's batches. Closing it, from any thread, or dropping it stops its threads."""

    def __init__(self, run: _Run, build: Callable[[Sequence[Any]], Any]) -> None:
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
