"""One pass's tasks, in the order in which the workers take them."""

from collections.abc import Generator, Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from fastpipe.engine.lookahead import Lookahead
from fastpipe.loaders.per_sample.read_ahead import PLACE, Plan, ReadAhead, steps_of
from fastpipe.loaders.per_sample.sample_buffer import SampleBuffer
from fastpipe.plan import Integers
from fastpipe.plan.schedule import Span

_SAMPLES_JUDGED = 256


class Task(NamedTuple):
    """Some samples to be read ahead, and a batch to be made. Either may be empty."""

    pass_number: int
    key: int  # with a batch's number, it seeds the random numbers
    number: int = 0  # of the batch, in this pass
    indices: list[int] | None = None
    time: int = 0  # of the batch's first sample
    slots: list[int] | None = None  # where each of its samples waits, or -1
    reads: Integers | None = None  # rows of a `Coming` table, each followed by a slot
    ahead: tuple[SampleBuffer, int] | None = (
        None  # sent once: the buffer, and the cache's new limit
    )
    is_watched: bool = False  # it should report what its first sample reads
    seeds_samples: bool = True
    holds_arrays: bool = False  # of ours, though some samples may not read them


class PassTasks:
    """Each task is one whole batch, until `read_ahead` is called."""

    def __init__(
        self,
        spans: Iterator[Span],
        places: Integers | None,
        workers: int,
        template: Task,
        is_foreseen: bool,
    ) -> None:
        """`places` has where each sample lies beneath a Subset."""
        self._places, self._workers, self._template = places, workers, template
        self.is_foreseen = is_foreseen  # whether the order may be asked for far ahead
        self.is_watched = False  # whether the coming tasks are
        self._starts = np.zeros(1, np.int64)  # of the batches from `_first_batch` on
        self._first_batch = 0
        self._spans, self._tasks = self._noting_starts(spans), self._each_task()
        self.lookahead = Lookahead(self._spans, iter(()), 0)
        self._wanted: tuple[Plan, SampleBuffer] | None = None
        self._ahead: ReadAhead | None = None
        self._plain_tasks = 0  # under way
        self._time = 0

    def read_ahead(self, plan: Plan, buffer: SampleBuffer) -> None:
        """From the next round of the workers on."""
        self._wanted = plan, buffer

    def jumps(self) -> bool:
        """Whether the coming samples often go back."""
        steps = np.diff(self._coming(self._time, self._time + _SAMPLES_JUDGED)[:, PLACE])
        return 4 * int((steps < -1).sum()) > len(steps)

    def note_finished(self) -> None:
        if self._plain_tasks:
            self._plain_tasks -= 1
        elif self._ahead is not None:
            self._ahead.note_finished()

    def close(self) -> None:
        """Lets go of the buffer and the loader now, and not at some later garbage collection."""
        self._tasks.close()
        self._spans.close()
        self._wanted = self._ahead = None

    def __iter__(self) -> Iterator[Task]:
        return self._tasks

    def _each_task(self) -> Generator[Task, None, None]:
        numbers = count()
        unsent: list[tuple[SampleBuffer, int]] = []
        for batch, (times, indices) in enumerate(self._batches()):
            self._time, task = times.start, self._template._replace(number=batch, time=times.start)
            for number in numbers:
                worker = number % self._workers
                if self._wanted and self._ahead is None and worker == 0:
                    plan, buffer = self._wanted
                    steps = steps_of(plan, times.start, self._coming)
                    self._ahead = ReadAhead(plan, steps, self._workers, times.start)
                    limits = [plan.cache_bytes // plan.readers] * plan.readers
                    unsent = [(buffer, n) for n in [1] * (self._workers - plan.readers) + limits]
                if self._ahead is None:
                    self._plain_tasks += 1
                    yield task._replace(indices=indices, is_watched=self.is_watched)
                    break
                reads, slots = self._ahead.next_task(worker, times)
                task = task._replace(reads=reads, ahead=unsent.pop() if unsent else None)
                yield task if slots is None else task._replace(indices=indices, slots=slots)
                if slots is not None:
                    break
            self.lookahead.drop_before(times.start)

    def _noting_starts(self, spans: Iterator[Span]) -> Generator[Span, None, None]:
        for span in spans:
            passed = int(self._starts.searchsorted(self._time))
            self._starts = np.r_[self._starts[passed:], self._starts[-1] + span.cuts[1:]]
            self._first_batch += passed
            yield span

    def _batches(self) -> Iterator[tuple[range, list[int]]]:
        for time, (samples, cuts) in iter(self.lookahead.take, None):
            for begin, end in pairwise(cuts):
                yield range(time + begin, time + end), samples[begin:end].tolist()

    def _coming(self, begin: int, end: int) -> Integers:
        """See `Coming`. Samples of batches that have been handed out are left out."""
        begin = max(begin, self._time)
        indices = self.lookahead.between(begin, end)
        times = np.arange(begin, begin + len(indices))
        places = indices if self._places is None else self._places[indices]
        batch = self._starts.searchsorted(times, "right") - 1
        return np.column_stack(
            [times, places, indices, self._first_batch + batch, times - self._starts[batch]]
        )
