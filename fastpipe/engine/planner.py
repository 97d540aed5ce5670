"""Read-ahead: plans batches into the caches, several at a time, as far ahead as there is room.

It runs on the consumer's thread. It holds the GIL wherever it runs, and there it is never waited
for and needs no lock.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np

from fastpipe.engine.cache import Cache, Placement, Situation
from fastpipe.engine.gather import Gatherer
from fastpipe.engine.jobs import make_jobs
from fastpipe.engine.located import Batches
from fastpipe.engine.lookahead import Lookahead
from fastpipe.engine.requests import Piece, Request

_MOST_PLANNED, _MOST_ROWS_PLANNED = 512, 2**19
_MOST_AT_ONCE = 16  # batches. Planning costs mostly for each call.
_MOST_PLANS_PER_BATCH = 4
_SMALLEST_GATHERED_AHEAD = 256 * 1024  # less is quicker done than handed to a thread
# Python is several times slower just after a wait or a large copy, while the CPU's caches are cold.
# So a request has several batches, unless they are large.
_MOST_TOGETHER, _MOST_BYTES_TOGETHER = 4, 32 * 2**20


class Pace(NamedTuple):
    """How much work keeps the threads busy."""

    threads: int
    depth: int  # batches gathered ahead of the request that the consumer has reached
    jobs_ahead: int
    sample_bytes: int
    sample_rows: int
    memory: int


class Planner:
    def __init__(
        self, lookahead: Lookahead, coming: Iterator[Batches], gatherer: Gatherer, singly: bool
    ) -> None:
        self.singly = singly  # whether each request must have one batch
        self._lookahead, self._coming, self._gatherer = lookahead, coming, gatherer
        self._waiting: deque[Batches] = deque()
        self.planned: deque[Request] = deque()
        self._held: deque[Request] = deque()  # the last of those, whose slots are not free yet
        self._batches, self._jobs, self._at_once, self._is_tight = 0, 0, 1, False

    def plan(self, caches: Sequence[Cache], pace: Pace) -> list[Request]:
        """Adds to `planned` unless there is enough to do. Gives the requests that may now start."""
        for count in range(_MOST_PLANNED):
            if not self._is_short(pace) and (
                count >= _MOST_PLANS_PER_BATCH
                or self._jobs - len(self.planned[0].jobs) >= pace.jobs_ahead
                or self._batches >= _most_planned(self.planned[-1], pace)
                or not any(cache.reads_ahead for cache in caches)
            ):
                break
            if not (requests := self._plan_some(caches, pace)):
                break
            self.planned += requests
            self._held += requests
        starting = []
        while self._held and self._held[0].free_at <= self.planned[0].batches.times.start:
            starting.append(self._held.popleft())
        return starting

    def retire_first(self) -> None:
        """It has been gathered, so its slots may be used again."""
        request = self.planned.popleft()
        self._batches -= request.batches.size
        self._jobs -= len(request.jobs)
        self._lookahead.drop_before(request.batches.times.stop)

    def withdraw(self, caches: Sequence[Cache]) -> None:
        """Take back what is planned, and the rows whose reading may not have finished."""
        planned = self.planned
        waiting = deque([*(request.batches for request in planned), *self._waiting])
        # Together, or Ctrl-C could lose a batch.
        self.planned, self._held, self._waiting = deque(), deque(), waiting
        for cache in caches:
            cache.withdraw([runs for r in planned for own, runs in r.runs if own is cache])
        self._batches, self._jobs, self._at_once = 0, 0, 1

    def _is_short(self, pace: Pace) -> bool:
        return not self.planned or self._batches - self.planned[0].batches.size < pace.depth

    def _plan_some(self, caches: Sequence[Cache], pace: Pace) -> list[Request]:
        batches = self._waiting.popleft() if self._waiting else next(self._coming, None)
        while batches is not None:
            size = batches.cuts[1] - batches.cuts[0]
            fitting = max(1, min(cache.most_samples for cache in caches) // size)
            most = min(self._at_once, fitting * (1 if self.singly else _MOST_TOGETHER))
            if batches.size > most:
                batches, rest = batches.split(most)
                self._waiting.appendleft(rest)
            count, firsts = batches.size, self._first_batches(batches, fitting, pace)
            situation = self._situation(batches, firsts, pace)
            if (placements := _place(caches, batches, situation)) is not None:
                if count == self._at_once:
                    self._at_once = min(count + 1 if self._is_tight else 2 * count, _MOST_AT_ONCE)
                return self._requests(batches, firsts, caches, placements, pace)
            self._is_tight = True  # a failed try costs half as much as a plan, so grow slowly now
            if count == 1:
                self._waiting.appendleft(batches)
                break
            self._at_once = count * 2 // 3
        return []

    def _first_batches(self, batches: Batches, most: int, pace: Pace) -> list[int]:
        """Of each request that these batches make, and then their count."""
        most = min(most, _MOST_BYTES_TOGETHER // (batches.longest * pace.sample_bytes))
        count = -(-batches.size // (1 if self.singly else max(1, min(most, _MOST_TOGETHER))))
        return [batches.size * number // count for number in range(count + 1)]

    def _situation(self, batches: Batches, firsts: list[int], pace: Pace) -> Situation:
        """A request may take slots that are in use until it is `depth` batches from its turn.

        So a long plan needs no more memory than a short one. A remote request cannot wait so long.
        """
        times, is_idle = batches.times, batches.size == 1 and not self.planned
        if self.singly:
            delivered = self.planned[0].batches.times.start if self.planned else times.start
            free_by = np.full(len(times), delivered)
            return Situation(self._lookahead, free_by, self._is_short(pace), is_idle)
        edges = [batches.located.time + batches.cuts[first] for first in firsts]
        earlier = [r.batches.times.start for r in islice(reversed(self.planned), pace.depth)]
        starts, lead = earlier[::-1] + edges, pace.depth * batches.longest
        turns = [starts[max(0, bisect_right(starts, edge - lead) - 1)] for edge in edges[:-1]]
        free_by = np.array(turns).repeat([end - start for start, end in pairwise(edges)])
        return Situation(self._lookahead, free_by, True, is_idle)

    def _requests(
        self,
        batches: Batches,
        firsts: list[int],
        caches: Sequence[Cache],
        placements: list[Placement],
        pace: Pace,
    ) -> list[Request]:
        cuts = [cut - batches.cuts[0] for cut in batches.cuts]
        batch_bytes = batches.longest * pace.sample_bytes
        enough = pace.threads and -(-pace.threads // (pace.depth - 1))  # to busy every thread
        parts = max(1, min(batch_bytes // _SMALLEST_GATHERED_AHEAD, enough))
        pieces = _pieces(cuts, firsts, parts)
        fields = self._gatherer.field_rows(batches, caches, placements, [*chain(*pieces)])
        reads = any(found.runs is not None for found in fields)
        requests = []
        for (first, end), own in zip(pairwise(firsts), pieces, strict=True):
            # Reading from a source may be slow, however small the rows are.
            worth = len(own) if reads else (end - first) * batch_bytes // _SMALLEST_GATHERED_AHEAD
            shares = min(worth, pace.threads, len(own))
            some = Batches(batches.located, batches.cuts[first : end + 1])
            requests.append(Request(some, fields, own, [], [], shares))
        self._batches += batches.size
        starts = [cuts[first] for first in firsts]
        for cache, (_, runs, needed_at, free_at) in zip(caches, placements, strict=True):
            edges = needed_at.searchsorted(starts).tolist() if len(runs) else []
            for request, (start, stop) in zip(requests, pairwise(edges), strict=False):
                if stop > start:
                    own_runs, readers = runs[start:stop], self._gatherer.readers
                    jobs = make_jobs(cache, readers, own_runs, pace.threads, pace.memory)
                    request.jobs += jobs
                    request.runs.append((cache, own_runs))
                    request.free_at = int(free_at[start:stop].max(initial=request.free_at))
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


def _pieces(cuts: list[int], firsts: list[int], parts: int) -> list[list[Piece]]:
    """By request, of which `firsts` has the first batches. Each batch is cut in `parts`."""
    pieces, number = list[list[Piece]](), 0
    for first, end in pairwise(firsts):
        pieces.append([])
        for batch, (start, stop) in enumerate(pairwise(cuts[first : end + 1])):
            step = -(-(stop - start) // parts)
            for at in range(0, stop - start, step):
                planned = slice(start + at, min(start + at + step, stop))
                pieces[-1].append(Piece(number, batch, planned, slice(at, at + step)))
                number += 1
    return pieces


def _most_planned(like: Request, pace: Pace) -> int:
    """A planned row costs several integers, which may be far more than its values."""
    samples = like.batches.cuts[1] - like.batches.cuts[0]
    return min(_MOST_PLANNED, _MOST_ROWS_PLANNED // (samples * pace.sample_rows))
