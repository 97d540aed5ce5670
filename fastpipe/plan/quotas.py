"""Shares an epoch out among joined sources."""

import math
from collections.abc import Sequence
from fractions import Fraction

from fastpipe.plan.recipe import Quota
from fastpipe.support.arguments import whole_number

MOST_REPEATS = 100_000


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
        draws = _largest_remainders(_checked(weights, len(bounds) - 1), total)
        quotas = [Quota(*fields) for fields in zip(bounds, bounds[1:], draws, strict=False)]
    for source, quota in enumerate(quotas):
        if quota.draws and quota.start == quota.end:
            raise ValueError(f"Source {source} has a weight but no samples: give it weight 0")
    quotas = [quota for quota in quotas if quota.draws]
    repeats = sum(quota.draws // (quota.end - quota.start) for quota in quotas)
    if repeats > MOST_REPEATS:
        raise ValueError(
            f"An epoch would go through its sources {repeats:,} times, and the limit is "
            f"{MOST_REPEATS:,}. Lower samples_per_epoch, or the weight of the smallest source."
        )
    return tuple(quotas)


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


def _largest_remainders(weights: list[Fraction], total: int) -> list[int]:
    scale = total / sum(weights, Fraction())
    shares = [weight * scale for weight in weights]
    draws = [math.floor(share) for share in shares]
    neediest = sorted(range(len(shares)), key=lambda source: draws[source] - shares[source])
    for source in neediest[: total - sum(draws)]:
        draws[source] += 1
    return draws
