"""Shares an epoch out among joined sources."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan.hashing import derive_key, permutation
from fastpipe.plan.recipe import SourceDraws
from fastpipe.support.arguments import whole_number

MOST_REPEATS = 100_000
_WHOLE = 2**32  # one sample, in the fixed point of `draws_before`
_GOLDEN = 0x9E3779B9  # _WHOLE over the golden ratio, whose multiples spread the most evenly


def share_out(
    bounds: Sequence[int], weights: Sequence[float] | None, samples_per_epoch: int | None
) -> tuple[SourceDraws, ...]:
    """The draws from sources whose samples lie between successive `bounds`."""
    total = bounds[-1]
    if samples_per_epoch is not None:
        total = whole_number(samples_per_epoch, "samples_per_epoch", least=1)
    if weights is None:
        sources = [SourceDraws(0, bounds[-1], total)]
    else:
        if len(weights) != len(bounds) - 1:
            raise ValueError(
                f"weights needs one entry per joined source: {len(bounds) - 1}, not {len(weights)}"
                ". For a weight per sample, pass sampler=WeightedRandomSampler(...)."
            )
        shares = shares_of(weights, total)
        sources = list(
            map(SourceDraws, bounds, bounds[1:], _largest_remainders(shares, total), shares)
        )
    for number, source in enumerate(sources):
        if (source.draws or source.mean) and source.start == source.end:
            raise ValueError(f"Source {number} has a weight but no samples: give it weight 0")
    sources = [source for source in sources if source.draws or source.mean]
    repeats = sum(source.draws // (source.end - source.start) for source in sources)
    if repeats > MOST_REPEATS:
        raise ValueError(
            f"An epoch would go through its sources {repeats:,} times, and the limit is "
            f"{MOST_REPEATS:,}. Lower samples_per_epoch, or the weight of the smallest source."
        )
    return tuple(sources)


def draws_before(sources: Sequence[SourceDraws], epoch: int, seed: int) -> list[int]:
    """How many samples of each source the epochs before this one take in all.

    This is systematic sampling: the sources' mean draws lie end to end, and each gets as many
    samples as there are whole numbers in its interval. An offset moves on with the epoch, so the
    roundings cancel.
    """
    if not any(source.mean for source in sources):
        return [epoch * source.draws for source in sources]
    key = derive_key(seed)
    order = permutation(len(sources), key)
    shares = [sources[number].mean or sources[number].draws for number in order.tolist()]
    ends = [round(end * _WHOLE) + key % _WHOLE for end in accumulate(shares, initial=0)]
    draws: list[int] = np.diff(_sum_of_floors(epoch, ends))[np.argsort(order)].tolist()
    return draws


def _sum_of_floors(terms: int, starts: list[int]) -> NDArray[np.object_]:
    """For each start, the sum of `(start + k * _GOLDEN) // _WHOLE` over `k < terms`.

    That counts the lattice points under a line, which Euclid's algorithm does in a few steps.
    """
    offset = np.array(starts, object)  # Python's integers, which cannot overflow
    count, total = np.full(len(starts), terms, object), np.zeros(len(starts), object)
    slope, divisor = _GOLDEN, _WHOLE
    while divisor and count.any():
        total += count * (count - 1) // 2 * (slope // divisor) + count * (offset // divisor)
        top = slope % divisor * count + offset % divisor
        count, offset, slope, divisor = top // divisor, top % divisor, divisor, slope % divisor
    return total


def shares_of(weights: Sequence[float], total: int) -> list[Fraction]:
    values = [float(weight) for weight in weights]
    if not all(0 <= value < math.inf for value in values) or not any(values):
        raise ValueError(f"weights must be finite, not negative and not all 0; got {values}")
    scale = total / sum(map(Fraction, values), Fraction())
    return [Fraction(value) * scale for value in values]


def _largest_remainders(shares: list[Fraction], total: int) -> list[int]:
    draws = [math.floor(share) for share in shares]
    neediest = sorted(range(len(shares)), key=lambda source: draws[source] - shares[source])
    for source in neediest[: total - sum(draws)]:
        draws[source] += 1
    return draws
