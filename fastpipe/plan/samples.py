"""Sample numbers to anchor rows, and back."""

from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers, offsets_of, segment_of


class Episodes(NamedTuple):
    """Ascending, disjoint row ranges, each with its number in the whole source."""

    starts: Integers
    ends: Integers
    numbers: Integers

    @classmethod
    def from_ends(cls, ends: Integers) -> "Episodes":
        return cls(np.r_[0, ends[:-1]].astype(np.int64), ends, np.arange(len(ends), dtype=np.int64))

    @property
    def row_count(self) -> int:
        return int((self.ends - self.starts).sum())

    def select(self, chosen: Integers) -> "Episodes":
        return Episodes(self.starts[chosen], self.ends[chosen], self.numbers[chosen])

    def packed(self) -> "Episodes":
        """The same episodes laid end to end from row 0, as they are once copied out."""
        offsets = offsets_of(self.ends - self.starts)
        return Episodes(offsets[:-1], offsets[1:], self.numbers)


class Anchors(NamedTuple):
    """For each sample: its anchor row, which padding may put outside its episode's rows."""

    rows: Integers
    first_rows: Integers
    last_rows: Integers
    episodes: Integers

    def inside(self) -> Integers:
        """The row of its episode nearest to each anchor."""
        return np.minimum(np.maximum(self.rows, self.first_rows), self.last_rows)


class SampleIndex:
    """In an episode of n rows, the anchors t with `lead <= t <= n - 1 - trail` are samples.

    `chosen` keeps only some of them, by the numbers that they have without it. It may repeat one.
    It ascends, unless the samples are only ever taken one by one, or in that order.
    """

    def __init__(
        self, episodes: Episodes, lead: int = 0, trail: int = 0, chosen: Integers | None = None
    ) -> None:
        self.episodes, self.lead, self.trail, self.chosen = episodes, lead, trail, chosen
        lengths = episodes.ends - episodes.starts
        self._anchor_counts = np.where(lengths > 0, np.maximum(0, lengths - lead - trail), 0)
        self._anchor_offsets = offsets_of(self._anchor_counts)
        self.counts, self.offsets = self._anchor_counts, self._anchor_offsets
        if chosen is not None:
            self.counts = np.bincount(segment_of(self.offsets, chosen), minlength=len(lengths))
            self.offsets = offsets_of(self.counts)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def packed(self) -> "SampleIndex":
        """The same samples, over the rows of `Episodes.packed`."""
        return SampleIndex(self.episodes.packed(), self.lead, self.trail, self.chosen)

    def take(self, samples: Integers) -> "SampleIndex":
        """Only these samples, in this order."""
        chosen = samples if self.chosen is None else self.chosen[samples]
        return SampleIndex(self.episodes, self.lead, self.trail, chosen)

    def at_anchors(self, rows: Integers, episodes: Integers) -> "SampleIndex":
        """Only the samples anchored at these rows of these episodes, where there are any."""
        is_here = np.isin(episodes, self.episodes.numbers)
        episode = self.episodes.numbers.searchsorted(episodes[is_here])
        within = rows[is_here] - self.episodes.starts[episode] - self.lead
        is_anchor = (within >= 0) & (within < self._anchor_counts[episode])
        chosen = (self._anchor_offsets[episode] + within)[is_anchor]
        return SampleIndex(self.episodes, self.lead, self.trail, chosen)

    def anchors(self) -> Anchors:
        """Of every sample."""
        return self.locate(np.arange(len(self), dtype=np.int64))

    def locate(self, samples: Integers) -> Anchors:
        if self.chosen is not None:
            samples = self.chosen[samples]
        episode = segment_of(self._anchor_offsets, samples)
        first = self.episodes.starts[episode]
        rows = first + self.lead + (samples - self._anchor_offsets[episode])
        return Anchors(rows, first, self.episodes.ends[episode] - 1, self.episodes.numbers[episode])

    def samples_before(self, rows: Integers) -> Integers:
        """How many samples have their `Anchors.inside` row before each of `rows`."""
        episode = np.maximum(0, segment_of(self.episodes.starts, rows))
        start, count = self.episodes.starts[episode], self._anchor_counts[episode]
        within = np.clip(rows - start - self.lead, 0, count)
        within = np.where(rows >= self.episodes.ends[episode], count, within)
        before: Integers = self._anchor_offsets[episode] + np.where(rows <= start, 0, within)
        return before if self.chosen is None else self.chosen.searchsorted(before)


def check_sample_numbers(numbers: object, size: int) -> Integers:
    """Sample numbers from a user, with negative ones counted from the end."""
    samples = np.asarray(numbers)
    if samples.ndim != 1 or (samples.size and samples.dtype.kind not in "iu"):
        raise TypeError(f"Sample numbers must be integers; got {numbers!r:.80}")
    outside = (samples < -size) | (samples >= size)
    if outside.any():
        raise IndexError(f"There is no sample {samples[outside][0]}: the dataset has {size}")
    samples = samples.astype(np.int64)
    return np.where(samples < 0, samples + size, samples)
