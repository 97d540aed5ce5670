"""A pass's coming samples, for the planner to take and for the caches to look at."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.schedule import Span


class Lookahead:
    """A time counts samples, and goes on from one pass to the next.

    `later` are the spans of the epochs that are likely to follow. They only guide the caches.
    None says that the spans come from a sampler which must not be asked before its time.
    """

    def __init__(self, spans: Iterator[Span], later: Iterator[Span] | None, start: int) -> None:
        self._spans, self._later, self._known = spans, later, start
        self._samples: deque[tuple[int, Integers]] = deque()
        self._untaken: deque[tuple[int, Span]] = deque()
        self.end: int | None = None  # of this pass, once it has been seen
        self.failure: Exception | None = None  # of a user's sampler, to be raised in its turn

    def take(self) -> tuple[int, Span] | None:
        """This pass's next span, with the time of its first sample."""
        if not self._untaken and self.end is None:
            self._extend()
        return self._untaken.popleft() if self._untaken else None

    def between(self, begin: int, end: int) -> Integers:
        """The sample numbers at these times, or as many as there are."""
        while self._known < end and self._later is not None and self._extend():
            pass
        parts = [own[max(0, begin - time) : max(0, end - time)] for time, own in self._samples]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def drop_before(self, time: int) -> None:
        while self._samples and self._samples[0][0] + len(self._samples[0][1]) <= time:
            self._samples.popleft()

    def _extend(self) -> bool:
        if self.end is not None:
            span = next(self._later or iter(()), None)
        else:
            try:
                span = next(self._spans, None)
            except Exception as error:
                span, self.failure = None, error
            if span is None:
                self.end = self._known
                return True
            self._untaken.append((self._known, span))
        if span is not None:
            self._samples.append((self._known, span.samples))
            self._known += len(span.samples)
        return span is not None
