"""Which loader of a weighted Mix gives each batch."""

from collections.abc import Iterator, Sequence

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key, mix
from fastpipe.plan.recipe import SourceDraws
from fastpipe.plan.weights import draws_before, shares_of

_BLOCK = 4096  # batches that are put in order at once


def batches_before(weights: Sequence[float], steps: int, epoch: int, seed: int) -> Integers:
    """How many batches each loader gives in all the epochs before this one."""
    sources = [SourceDraws(0, 0, 0, share) for share in shares_of(weights, steps)]
    return np.array(draws_before(sources, epoch, seed), np.int64)


def choices(weights: Sequence[float], steps: int, epoch: int, seed: int) -> Iterator[int]:
    """A loader's k-th batch of n falls at random in the k-th of n equal parts of the epoch.

    So every stretch of the epoch has about the right shares too.
    """
    before, after = (batches_before(weights, steps, e, seed) for e in (epoch, epoch + 1))
    counts, blocks = (after - before).tolist(), -(-steps // _BLOCK)
    for block in range(blocks):
        sizes = [count * (block + 1) // blocks - count * block // blocks for count in counts]
        times = [
            (np.arange(size) + mix(np.arange(size), derive_key(seed, epoch, block, n)) / 2**64)
            / max(1, size)
            for n, size in enumerate(sizes)
        ]
        loaders = np.repeat(np.arange(len(sizes)), sizes)
        yield from loaders[np.concatenate(times).argsort(kind="stable")].tolist()
