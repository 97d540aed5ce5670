"""Read-ahead: plans batches into the caches, several at a time, as far ahead as there is room.

It runs on the consumer's thread. It holds the GIL wherever it runs, and there it is never waited
for, needs no lock, and cannot depend on timing.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastpipe.engine.cache import Admission, Pressure
from fastpipe.engine.gather import Gatherer
from fastpipe.engine.jobs import Caches, load_table, make_jobs
from fastpipe.engine.located import Piece
from fastpipe.engine.requests import Request
from fastpipe.plan import Integers

_MOST_PLANNED, _MOST_ROWS_PLANNED = 512, 2**19
_MOST_AT_ONCE = 16  # planning costs mostly per call
_MOST_PIECES_PER_TURN = 4
_SMALLEST_GATHERED_AHEAD = 256 * 1024  # less is quicker done than handed to a thread
_SMALLEST_JOB, _ALL_JOBS_BYTES = 512 * 1024, 16 * 2**20


class Pace(NamedTuple):
    """How much work keeps the threads busy."""

    threads: int
    depth: int  # batches gathered ahead of the consumer
    jobs_ahead: int
    sample_bytes: int
    sample_rows: int


class Planner:
    def __init__(self, pieces: Iterator[Piece], gatherer: Gatherer, pace: Pace) -> None:
        self._pieces, self._gatherer, self._pace = pieces, gatherer, pace
        self._waiting: deque[Piece] = deque()
        self.planned: deque[Request] = deque()
        self.failure: Exception | None = None  # from the order itself; raised in its turn
        self.bytes_planned = 0
        self._jobs, self._at_once, self._is_tight = 0, 1, False
        self._open_rows: tuple[Integers, Integers] | None = None

    def plan(self, caches: Caches) -> list[Request]:
        """The requests added to `planned`: none while there is enough to do."""
        added: list[Request] = []
        for turn in range(_MOST_PLANNED):
            if len(self.planned) > self._pace.depth and (
                turn >= _MOST_PIECES_PER_TURN
                or self._jobs - len(self.planned[0].jobs) >= self._pace.jobs_ahead
                or len(self.planned) >= self._most_planned(self.planned[-1].piece)
                or not caches.read_ahead
            ):
                break
            if not (requests := self._plan_piece(caches)):
                break
            self.planned += requests
            added += requests
        return added

    def retire_first(self) -> None:
        """It has been gathered, so its pages may be used again."""
        request = self.planned.popleft()
        self._jobs -= len(request.jobs)
        for cache, bands in request.fresh:
            cache.note_loaded(bands)

    def withdraw(self, caches: Caches | None) -> None:
        """Take back what is planned, and the bands whose loading may not have finished."""
        planned = self.planned
        waiting = deque([*(request.piece for request in planned), *self._waiting])
        self.planned, self._waiting = deque(), waiting  # together, or Ctrl-C could lose a batch
        for request in planned if caches else ():
            for cache, bands in request.fresh:
                cache.forget(bands)
        self._jobs, self._at_once = 0, 1

    def _plan_piece(self, caches: Caches) -> list[Request]:
        piece = self._next_piece()
        while piece is not None:
            if len(piece.cuts) - 1 > self._at_once:
                piece, rest = piece.split(self._at_once)
                self._waiting.appendleft(rest)
            now, count = caches.clock + 1, len(piece.cuts) - 1
            caches.clock += count
            busy_since = self.planned[0].time if self.planned else now
            is_urgent = count == 1 and not self.planned
            admissions = caches.admit(piece, Pressure(now, busy_since, self._open_rows, is_urgent))
            if admissions is not None:
                if count == self._at_once:
                    self._at_once = min(count + 1 if self._is_tight else 2 * count, _MOST_AT_ONCE)
                self._note_open_rows(piece)
                return self._requests(piece, now, caches, admissions)
            self._is_tight = True  # a failed try costs half as much as a plan, so grow slowly now
            if count > 1:
                self._at_once = count * 2 // 3
            elif self.planned:
                self._waiting.appendleft(piece)
                break
            else:
                assert piece.cuts[1] - piece.cuts[0] > 1, "the budget holds any one sample"
                piece, rest = piece.halves()
                self._waiting.appendleft(rest)
        return []

    def _most_planned(self, like: Piece) -> int:
        """A planned row costs several integers, which may be far more than its values."""
        rows = (like.cuts[1] - like.cuts[0]) * self._pace.sample_rows
        return min(_MOST_PLANNED, _MOST_ROWS_PLANNED // rows)

    def _next_piece(self) -> Piece | None:
        if self._waiting:
            return self._waiting.popleft()
        try:
            return next(self._pieces, None)
        except Exception as error:
            self.failure = error
            return None

    def _note_open_rows(self, piece: Piece) -> None:
        if (holds := piece.located.holds) is None:
            return
        holds = holds.between(piece.cuts[0], piece.cuts[-1])
        if self._open_rows is None:
            self._open_rows = (
                np.zeros(holds.lane_count, np.int64),
                np.zeros(holds.lane_count, np.int64),
            )
        self._open_rows[0][holds.lanes] = holds.first_rows
        self._open_rows[1][holds.lanes] = holds.end_rows

    def _requests(
        self, piece: Piece, now: int, caches: Caches, admissions: list[Admission]
    ) -> list[Request]:
        threads, depth, _, sample_bytes, _ = self._pace
        supplies = self._gatherer.supplies(piece, caches, admissions)
        decodes = any(supply.direct for supply in supplies)
        most_shares = threads and -(-threads // (depth - 1))  # enough to busy every thread
        requests, first = [], piece.cuts[0]
        for time, (start, stop) in enumerate(pairwise(piece.cuts), now):
            own = Piece(piece.located, [start, stop], piece.is_part, piece.ends_batch)
            shares = max(decodes, (stop - start) * sample_bytes // _SMALLEST_GATHERED_AHEAD)
            samples = range(start - first, stop - first)
            shares = min(shares, most_shares, stop - start)
            requests.append(Request(own, time, supplies, samples, [], [], shares))
        # Few jobs, since each takes the GIL from the training loop; but enough for every thread.
        job_bytes = max(_SMALLEST_JOB, _ALL_JOBS_BYTES // max(1, threads) if self.planned else 0)
        for cache, (_, fresh, needed_by, pages) in zip(caches.all, admissions, strict=True):
            if not len(fresh):
                continue
            table = load_table(cache.group, fresh, pages)
            edges = needed_by.searchsorted(np.arange(len(requests) + 1)).tolist()
            for request, (start, stop) in zip(requests, pairwise(edges), strict=True):
                if stop > start:
                    jobs = make_jobs(cache, caches.readers, table[start:stop], job_bytes)
                    request.jobs += jobs
                    request.fresh.append((cache, fresh[start:stop]))
                    self._jobs += len(jobs)
            self.bytes_planned += len(fresh) * cache.group.grid.longest_band * cache.group.row_bytes
        return requests
