"""A long sequence of integers, held as a few ranges."""

from collections.abc import Sequence

import numpy as np

from fastpipe.plan import Integers, offsets_of, segment_of


class Intervals:
    """Ranges laid end to end. A place counts along them; a value is the integer found there."""

    def __init__(self, starts: Integers | Sequence[int], lengths: Integers | Sequence[int]) -> None:
        sizes = np.asarray(lengths, np.int64)
        self.starts = np.asarray(starts, np.int64)[sizes > 0]
        self.lengths = sizes[sizes > 0]
        self.offsets = offsets_of(self.lengths)

    @classmethod
    def join(cls, parts: Sequence["Intervals"]) -> "Intervals":
        return cls(
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def values(self) -> Integers:
        """Every integer, in order."""
        values: Integers = np.repeat(self.starts - self.offsets[:-1], self.lengths)
        return values + np.arange(len(values))

    def locate(self, places: Integers) -> tuple[Integers, Integers]:
        """The value at each place, and which range it is in."""
        which = segment_of(self.offsets, places)
        return self.starts[which] + (places - self.offsets[which]), which

    def cut(self, begins: Integers | Sequence[int], ends: Integers | Sequence[int]) -> "Intervals":
        """The places from each begin to its end, in the order given."""
        low, high = np.asarray(begins, np.int64), np.asarray(ends, np.int64)
        low, high = low[high > low], high[high > low]
        first = segment_of(self.offsets, low)
        touched = Intervals(first, segment_of(self.offsets, high - 1) - first + 1)
        which, cut = touched.locate(np.arange(len(touched), dtype=np.int64))
        start = np.maximum(self.offsets[which], low[cut])
        stop = np.minimum(self.offsets[which + 1], high[cut])
        return Intervals(self.starts[which] + start - self.offsets[which], stop - start)
