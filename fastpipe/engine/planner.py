"""Read-ahead: plans batches into the caches, several at a time, as far ahead as there is room.

It runs on the consumer's thread. It holds the GIL wherever it runs, and there it is never waited
for and needs no lock.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fastpipe.engine.cache import Cache, Placement, Situation
from fastpipe.engine.gather import Gatherer
from fastpipe.engine.jobs import make_jobs
from fastpipe.engine.located import Batches
from fastpipe.engine.lookahead import Lookahead
from fastpipe.engine.requests import Request

_MOST_PLANNED, _MOST_ROWS_PLANNED = 512, 2**19
_MOST_AT_ONCE = 16  # batches. Planning costs mostly for each call.
_MOST_PLANS_PER_BATCH = 4
_SMALLEST_GATHERED_AHEAD = 256 * 1024  # less is quicker done than handed to a thread
_SMALLEST_JOB, _ALL_JOBS_BYTES = 512 * 1024, 16 * 2**20


class Pace(NamedTuple):
    """How much work keeps the threads busy."""

    threads: int
    depth: int  # batches gathered ahead of the consumer
    jobs_ahead: int
    sample_bytes: int
    sample_rows: int
    memory: int


class Planner:
    def __init__(self, lookahead: Lookahead, coming: Iterator[Batches], gatherer: Gatherer) -> None:
        self._lookahead, self._coming, self._gatherer = lookahead, coming, gatherer
        self._waiting: deque[Batches] = deque()
        self.planned: deque[Request] = deque()
        self._jobs, self._at_once, self._is_tight = 0, 1, False

    def plan(self, caches: Sequence[Cache], pace: Pace) -> list[Request]:
        """The requests added to `planned`: none while there is enough to do."""
        added: list[Request] = []
        for count in range(_MOST_PLANNED):
            if len(self.planned) > pace.depth and (
                count >= _MOST_PLANS_PER_BATCH
                or self._jobs - len(self.planned[0].jobs) >= pace.jobs_ahead
                or len(self.planned) >= _most_planned(self.planned[-1], pace)
                or not any(cache.reads_ahead for cache in caches)
            ):
                break
            if not (requests := self._plan_some(caches, pace)):
                break
            self.planned += requests
            added += requests
        return added

    def retire_first(self) -> None:
        """It has been gathered, so its slots may be used again."""
        request = self.planned.popleft()
        self._jobs -= len(request.jobs)
        self._lookahead.drop_before(request.batch.times.stop)

    def withdraw(self, caches: Sequence[Cache]) -> None:
        """Take back what is planned, and the rows whose reading may not have finished."""
        planned = self.planned
        waiting = deque([*(request.batch for request in planned), *self._waiting])
        self.planned, self._waiting = deque(), waiting  # together, or Ctrl-C could lose a batch
        for cache in caches:
            cache.withdraw([runs for r in planned for own, runs in r.runs if own is cache])
        self._jobs, self._at_once = 0, 1

    def _plan_some(self, caches: Sequence[Cache], pace: Pace) -> list[Request]:
        batches = self._waiting.popleft() if self._waiting else next(self._coming, None)
        while batches is not None:
            size = batches.cuts[1] - batches.cuts[0]
            most = max(1, min(self._at_once, *(cache.most_samples // size for cache in caches)))
            if len(batches.cuts) - 1 > most:
                batches, rest = batches.split(most)
                self._waiting.appendleft(rest)
            count, first = len(batches.cuts) - 1, self.planned[0].batch if self.planned else batches
            is_short, is_idle = len(self.planned) <= pace.depth, count == 1 and not self.planned
            situation = Situation(self._lookahead, first.times.start, is_short, is_idle)
            if (placements := _place(caches, batches, situation)) is not None:
                if count == self._at_once:
                    self._at_once = min(count + 1 if self._is_tight else 2 * count, _MOST_AT_ONCE)
                return self._requests(batches, caches, placements, pace)
            self._is_tight = True  # a failed try costs half as much as a plan, so grow slowly now
            if count == 1:
                self._waiting.appendleft(batches)
                break
            self._at_once = count * 2 // 3
        return []

    def _requests(
        self, batches: Batches, caches: Sequence[Cache], placements: list[Placement], pace: Pace
    ) -> list[Request]:
        fields = self._gatherer.field_rows(batches, caches, placements)
        reads = any(found.stored_rows is not None for found in fields)
        most_shares = pace.threads and -(-pace.threads // (pace.depth - 1))  # to busy every thread
        requests, cuts = [], [cut - batches.cuts[0] for cut in batches.cuts]
        for number, (start, stop) in enumerate(pairwise(cuts)):
            own = Batches(batches.located, batches.cuts[number : number + 2])
            shares = max(reads, (stop - start) * pace.sample_bytes // _SMALLEST_GATHERED_AHEAD)
            shares = min(shares, most_shares, stop - start)
            requests.append(Request(own, fields, range(start, stop), [], [], shares))
        # Few jobs, since each takes the GIL from the training loop; but enough for every thread.
        job_bytes = max(
            _SMALLEST_JOB, _ALL_JOBS_BYTES // max(1, pace.threads) if self.planned else 0
        )
        for cache, (_, runs, needed_at) in zip(caches, placements, strict=True):
            edges = needed_at.searchsorted(cuts).tolist() if len(runs) else []
            for request, (start, stop) in zip(requests, pairwise(edges), strict=False):
                if stop > start:
                    own_runs = runs[start:stop]
                    jobs = make_jobs(
                        cache, self._gatherer.readers, own_runs, job_bytes, pace.memory
                    )
                    request.jobs += jobs
                    request.runs.append((cache, own_runs))
                    self._jobs += len(jobs)
        return requests


def _place(caches: Sequence[Cache], batches: Batches, at: Situation) -> list[Placement] | None:
    """In all the caches, or in none."""
    calls = []
    for cache in caches:
        if (call := cache.prepare(batches, at)) is None:
            return None
        calls.append(call)
    return [call() for call in calls]


def _most_planned(like: Request, pace: Pace) -> int:
    """A planned row costs several integers, which may be far more than its values."""
    return min(_MOST_PLANNED, _MOST_ROWS_PLANNED // (len(like.samples) * pace.sample_rows))
