"""Which loader of a weighted Mix gives each batch."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.recipe import SourceDraws
from fastpipe.plan.weights import draws_before, shares_of


def batches_before(weights: Sequence[float], steps: int, epoch: int, seed: int) -> Integers:
    """How many batches each loader gives in all the epochs before this one."""
    sources = [SourceDraws(0, 0, 0, share) for share in shares_of(weights, steps)]
    return np.array(draws_before(sources, epoch, seed), np.int64)


def choices(weights: Sequence[float], steps: int, epoch: int, seed: int) -> Iterator[int]:
    """Earliest deadline first, with ties broken at random.

    Each batch of a loader has a window of steps in which it keeps that loader within one batch of
    its share. If any order of the epoch's batches meets all the windows, this one does.
    """
    before, after = (batches_before(weights, steps, e, seed) for e in (epoch, epoch + 1))
    counts, key = (after - before).tolist(), derive_key(seed, epoch)

    def windows(loader: int, share: Fraction) -> Iterator[tuple[int, int, int]]:
        """The first step of each, its deadline, and a random number."""
        batches, span = share.numerator, share.denominator * steps
        for k in range(counts[loader]):
            yield k * span // batches, -(-(k + 1) * span // batches), derive_key(key, loader, k)

    later = [windows(*pair) for pair in enumerate(shares_of(weights, steps))]
    upcoming = [next(it, None) for it in later]
    for step in range(steps):
        loader = min((max(it[0], step), it[1:], n) for n, it in enumerate(upcoming) if it)[-1]
        upcoming[loader] = next(later[loader], None)
        yield loader
