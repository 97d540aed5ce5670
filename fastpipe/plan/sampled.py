"""Batches in the order that a user's own sampler gives."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.samples import check_sample_numbers
from fastpipe.plan.schedule import Progress, Span

# Fewer than a Schedule plans at once, since a sampler may be slow or may follow the training.
_SPAN_SAMPLES = 256
# Ranks are compared at this batch of a pass, or at its last. One rank alone may look at fewer.
COMPARED_AT = 8


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # also from a holder of something that has none
        return None


class Sharing(NamedTuple):
    """How ranks that all run the same sampler take turns at its batches."""

    rank: int
    world_size: int
    batch_size: int | None  # of all batches but the last. None if they may be of any size.
    drop_last: bool
    even: bool

    def length(self, batches: int) -> int:
        if not self.even:
            return len(range(self.rank, batches, self.world_size))
        return batches // self.world_size if self.drop_last else -(-batches // self.world_size)


class SampledSchedule:
    """A Schedule's counterpart. Without `sharing` the sampler shards itself, as in a DataLoader."""

    def __init__(
        self, batches: Iterable[Any], size: int, start: Progress, rank: int, sharing: Sharing | None
    ) -> None:
        self._length = length_of(batches)
        self._batches, self._size, self.start, self._rank = iter(batches), size, start, rank
        self._sharing, self.remainder = sharing, 0
        self.first_crc: int | None = None  # of the sampler's first batches, for ranks to compare
        if sharing is not None:
            self._length = self._length and sharing.length(self._length)
            self._batches = self._share_of(self._batches, sharing)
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
        if self._sharing is None and batches <= COMPARED_AT:
            self.first_crc = crc
        if self.is_last(batches):
            return Progress(self.start.epoch + 1)
        return self.start._replace(batches=done, digest=(self._rank, crc))

    def is_last(self, batches: int) -> bool:
        return self.start.batches + batches == self._length

    def _share_of(self, batches: Iterator[Any], sharing: Sharing) -> Iterator[Any]:
        """The last round is evened out with repeats, which come last in rank order."""
        rank, ranks, batch_size, drop_last, even = sharing
        rounds_to_compare = self.start.batches + COMPARED_AT
        while dealt := list(islice(batches, ranks)):
            if rounds_to_compare and (even or len(dealt) == ranks):  # or else some ranks stop short
                drawn = np.concatenate(dealt).astype("<i8").tobytes()
                self.first_crc = zlib.crc32(drawn, self.first_crc or 0)
                rounds_to_compare -= 1
            if even and (len(dealt) < ranks or len(dealt[-1]) < (batch_size or 0)):
                if drop_last:
                    return
                samples = np.concatenate(dealt)
                self.remainder = len(samples)
                if batch_size:
                    dealt = list(np.resize(samples, (ranks, -(-len(samples) // ranks))))
                dealt *= ranks
            yield from dealt[rank : rank + 1]

    def _read(self, batch: Any) -> Integers:
        samples = check_sample_numbers(batch, self._size)
        if not len(samples):
            raise ValueError("batch_sampler gave an empty batch; each needs at least one sample")
        self._crc = zlib.crc32(samples.astype("<i8").tobytes(), self._crc)
        self._crcs.append(self._crc)
        return samples
