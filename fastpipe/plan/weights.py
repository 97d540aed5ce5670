"""Shares an epoch out among joined sources."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan.hashing import derive_key, permutation
from fastpipe.plan.recipe import Quota
from fastpipe.support.arguments import whole_number

MOST_REPEATS = 100_000
_WHOLE = 2**32  # one sample, in the fixed point of `draws_before`
_GOLDEN = 0x9E3779B9  # _WHOLE over the golden ratio, whose multiples spread the most evenly


def share_out(
    bounds: Sequence[int], weights: Sequence[float] | None, samples_per_epoch: int | None
) -> tuple[Quota, ...]:
    """Quotas for sources whose samples lie between successive `bounds`."""
    total = bounds[-1]
    if samples_per_epoch is not None:
        total = whole_number(samples_per_epoch, "samples_per_epoch", least=1)
    if weights is None:
        quotas = [Quota(0, bounds[-1], total)]
    else:
        checked = _checked(weights, len(bounds) - 1)
        scale = total / sum(checked, Fraction())
        shares = [weight * scale for weight in checked]
        quotas = list(map(Quota, bounds, bounds[1:], _largest_remainders(shares, total), shares))
    for source, quota in enumerate(quotas):
        if (quota.draws or quota.share) and quota.start == quota.end:
            raise ValueError(f"Source {source} has a weight but no samples: give it weight 0")
    quotas = [quota for quota in quotas if quota.draws or quota.share]
    repeats = sum(quota.draws // (quota.end - quota.start) for quota in quotas)
    if repeats > MOST_REPEATS:
        raise ValueError(
            f"An epoch would go through its sources {repeats:,} times, and the limit is "
            f"{MOST_REPEATS:,}. Lower samples_per_epoch, or the weight of the smallest source."
        )
    return tuple(quotas)


def draws_before(quotas: Sequence[Quota], epoch: int, seed: int) -> list[int]:
    """How many samples of each quota the epochs before this one take in all.

    The shares lie end to end along a ruler, and an epoch gives each the marks that fall on it: its
    share, rounded up or down. The marks shift from epoch to epoch, so the roundings cancel.
    """
    key = derive_key(seed)
    order = permutation(len(quotas), key)
    shares = [quotas[number].share or quotas[number].draws for number in order.tolist()]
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


def _checked(weights: Sequence[float], sources: int) -> list[Fraction]:
    values = [float(weight) for weight in weights]
    if len(values) != sources:
        raise ValueError(
            f"weights needs one entry per joined source: {sources}, not {len(values)}. "
            "For a weight per sample, pass sampler=WeightedRandomSampler(...)."
        )
    if not all(0 <= value < math.inf for value in values) or not any(values):
        raise ValueError(f"weights must be finite, not negative and not all 0; got {values}")
    return [Fraction(value) for value in values]


def _largest_remainders(shares: list[Fraction], total: int) -> list[int]:
    draws = [math.floor(share) for share in shares]
    neediest = sorted(range(len(shares)), key=lambda source: draws[source] - shares[source])
    for source in neediest[: total - sum(draws)]:
        draws[source] += 1
    return draws
