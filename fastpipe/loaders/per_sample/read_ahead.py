"""Reads a shuffled order's samples ahead of their batches, in an order that suits the chunks.

Each reader sweeps again and again through its own range of sample numbers, and reads the samples
that fall due before it comes by next. A chunk is then decoded once in a sweep, however the samples
are shuffled. They wait in a `SampleBuffer`, for half a sweep on average.

A time counts the pass's samples. The reading is cut into steps, each one task for every reader.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from fastpipe.loaders.per_sample.probe import Footprint
from fastpipe.plan import Integers

_MOST_SLOTS = 2**18
_LEAST_GAIN = 1.3  # the samples that a chunk must serve each time that it is decoded
_LEAST_TASK = 16  # samples


class Plan(NamedTuple):
    readers: int
    cache_bytes: int  # for the decoded chunks of all the readers
    slots: int
    slot_bytes: int
    step: int  # the time that one step covers
    lead: int  # how far the reading runs ahead of the batches
    period: int  # of a sweep. 0 gives sample t to reader `t % readers`, just before it is due.


# The samples between two times, as a table: each one's time, place in the dataset, index, batch
# and place in that batch.
Coming = Callable[[int, int], Integers]
TIME, PLACE = 0, 1


class Step(NamedTuple):
    samples: list[Integers]  # for each reader, some rows of a `Coming` table
    covers: int  # with this and the earlier steps, every sample before this time has been read


def plan_sweeps(
    seen: Footprint, memory: int, room: int, workers: int, prefetch: int, batch_size: int, size: int
) -> Plan | None:
    """None where reading ahead would spare little. `room` limits the waiting samples alone."""
    if not seen.slot_bytes or not seen.used_bytes:
        return None
    readers = max(1, min(workers, memory // (5 * seen.chunk_bytes)))
    cache = min(max(memory // 16, 3 * readers * seen.chunk_bytes), memory * 3 // 4)
    slots = min(min(room, memory - cache) // seen.slot_bytes, _MOST_SLOTS, size)
    step = max(1, min(readers * max(batch_size, _LEAST_TASK), slots // 16))
    lead = (prefetch + 1) * step
    period = 2 * max(slots // 2, slots - lead - prefetch * step - 2 * math.isqrt(slots))
    neighbours = seen.chunk_bytes / seen.used_bytes
    if min(neighbours, 1 + neighbours * period / size) < _LEAST_GAIN:
        return None
    return Plan(readers, cache, slots, seen.slot_bytes, step, lead, period)


def plan_turns(
    slot_bytes: int, memory: int, room: int, workers: int, prefetch: int, batch_size: int
) -> Plan:
    """For an order whose samples go round the workers, each of which holds its own chunks.

    The buffer is for batches in flight. It takes a tenth on top of `memory`, or three batches.
    """
    steps = 2 * prefetch + 4
    slots = min(steps * workers * batch_size, max(3 * batch_size, memory // 10 // slot_bytes))
    slots = max(1, min(slots, room // slot_bytes))
    step = max(1, (slots - batch_size) // steps)
    return Plan(workers, memory, slots, slot_bytes, step, (prefetch + 1) * step, 0)


def steps_of(plan: Plan, start: int, coming: Coming) -> Iterator[Step]:
    readers, period = plan.readers, plan.period
    if not period:
        for begin in count(start, plan.step):
            samples = coming(begin, begin + plan.step)
            yield Step(
                [samples[samples[:, TIME] % readers == n] for n in range(readers)],
                begin + plan.step,
            )
    ranked = np.sort(coming(start, start + 2 * period)[:, PLACE])  # to make the ranges equally busy
    for begin in count(start - period, period):
        samples = coming(max(begin, start), begin + 2 * period)
        samples = samples[samples[:, PLACE].argsort(kind="stable")]
        # The reader's number times the period, plus how far into the sweep it passes the sample.
        along = ranked.searchsorted(samples[:, PLACE]) * readers * period // (len(ranked) + 1)
        due_in = samples[:, TIME] - (begin + along % period)
        is_read = (due_in >= 0) & (due_in < period)
        samples, along = samples[is_read], along[is_read]
        for offset in range(0, period, plan.step):
            end = min(offset + plan.step, period)
            edges = along.searchsorted(np.arange(readers)[:, None] * period + [offset, end])
            yield Step([samples[low:high] for low, high in edges.tolist()], begin + end)


class ReadAhead:
    """Says which samples each task reads, and into which slots.

    Tasks go round the workers and finish in order. A sample that finds no free slot is simply read
    with its batch.
    """

    def __init__(self, plan: Plan, steps: Iterator[Step], workers: int, start: int) -> None:
        self._plan, self._steps, self._workers = plan, steps, workers
        self._step: Step | None = None
        self._free, self._slot_of = list(range(plan.slots)), dict[int, int]()
        self._asked = self._read = start - plan.period  # the time that is covered
        self._under_way: deque[tuple[int, list[int]]] = deque()  # by task: `_asked`, and its slots

    def note_finished(self) -> None:
        """The oldest task."""
        self._read, slots = self._under_way.popleft()
        self._free += slots

    def next_task(self, worker: int, batch: range) -> tuple[Integers | None, list[int] | None]:
        """The samples that it reads, with their slots; and the batch's slots, if it is ready."""
        if worker == 0:
            if len(self._free) >= self._plan.step:
                is_due = self._asked < batch.stop + self._plan.lead
            else:  # wait for slots, if any will come free
                is_due = self._asked < batch.stop and not any(own for _, own in self._under_way)
            self._step = next(self._steps) if is_due else None
        reads = None
        if self._step is not None and worker < len(self._step.samples):
            samples = self._step.samples[worker][: len(self._free)]
            slots = [self._free.pop() for _ in range(len(samples))]
            self._slot_of.update(zip(samples[:, TIME].tolist(), slots, strict=True))
            reads = np.column_stack([samples, np.array(slots, np.int64)])
        if self._step is not None and worker == self._workers - 1:
            self._asked = self._step.covers
        held = list(map(self._slot_of.pop, batch, repeat(-1))) if self._read >= batch.stop else None
        self._under_way.append((self._asked, [slot for slot in held or () if slot >= 0]))
        return reads, held
