"""Batches in the order that a user's own sampler gives."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.samples import check_sample_numbers
from fastpipe.plan.schedule import Progress, Span

# Fewer than a Schedule plans at once, since a sampler may be slow or may follow the training.
_SPAN_SAMPLES = 256


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # also from a holder of something that has none
        return None


class SampledSchedule:
    """A Schedule's counterpart. The sampler does its own sharding, as it does in a DataLoader."""

    def __init__(self, batches: Iterable[Any], size: int, start: Progress, rank: int) -> None:
        self._length = length_of(batches)
        self._batches, self._size, self.start, self._rank = iter(batches), size, start, rank
        self._crc = 0
        self._crcs: deque[int] = deque()
        for batch in islice(self._batches, start.batches):
            self._read(batch)
        self._crcs.clear()
        if start.digest and start.digest[0] == rank and start.digest[1] != self._crc:
            raise ValueError(
                f"The sampler did not repeat the {start.batches} batches delivered before the "
                "state was saved, so this epoch would repeat some samples and miss others. Seed it "
                "from the epoch, or pass strict=False to load_state_dict to go on all the same."
            )
        # A sampler may draw its seed from torch's global generator: do that on the user's thread.
        self._batches = chain(list(islice(self._batches, 1)), self._batches)

    def spans(self) -> Iterator[Span]:
        parts: list[Integers] = []
        cuts = [0]
        failure = None
        try:
            for batch in self._batches:
                parts.append(self._read(batch))
                cuts.append(cuts[-1] + len(parts[-1]))
                if cuts[-1] >= _SPAN_SAMPLES:
                    yield Span(np.concatenate(parts), cuts)
                    parts, cuts = [], [0]
        except Exception as error:  # the batches before it are still good
            failure = error
        if parts:
            yield Span(np.concatenate(parts), cuts)
        if failure is not None:
            raise failure

    def progress_after(self, batches: int) -> Progress:
        """Called once for each batch, in order."""
        done, crc = self.start.batches + batches, self._crcs.popleft()
        if done == self._length:
            return Progress(self.start.epoch + 1)
        return self.start._replace(batches=done, digest=(self._rank, crc))

    def _read(self, batch: Any) -> Integers:
        samples = check_sample_numbers(batch, self._size)
        if not len(samples):
            raise ValueError("batch_sampler gave an empty batch; each needs at least one sample")
        self._crc = zlib.crc32(samples.astype("<i8").tobytes(), self._crc)
        self._crcs.append(self._crc)
        return samples
