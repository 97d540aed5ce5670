"""Seeded statistical tests, which cannot tell `shuffle=True` from a uniform permutation."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from fastpipe.plan.recipe import Recipe
from fastpipe.plan.schedule import Progress
from tests.plan.test_order import order, plan, population_of

EXACT, DEALT = Recipe("exact"), Recipe("exact", lead="x")
LIMIT = 4  # standard deviations


def deviation(counts):
    """Of the chi-squared of counts that should be equal, by Wilson and Hilferty's rule."""
    counts = np.ravel(counts)
    freedom, chi_squared = len(counts) - 1, ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    spread = 2 / (9 * freedom)
    return abs((chi_squared / freedom) ** (1 / 3) - 1 + spread) / math.sqrt(spread)


def measures(samples, chunk=100):
    """Each in standard deviations from what a uniform permutation of these samples gives."""
    size, ranks = len(samples), np.argsort(np.argsort(samples))
    tenths = ranks * 10 // size
    batches = np.sort(ranks[: size // 256 * 256].reshape(-1, 256) // chunk)
    pairs = (batches[:, :, None] == batches[:, None, :]).sum((1, 2)) // 2 - 128
    expected = 256 * 255 / 2 * (chunk - 1) / (size - 1)
    return {
        "place": deviation(np.histogram2d(np.arange(size), ranks, 10)[0]) - 1,
        "successor": deviation(np.histogram2d(tenths[:-1:2], tenths[1::2], 10)[0]) - 1,
        "ascents": abs((np.diff(ranks) > 0).sum() - (size - 1) / 2) / math.sqrt((size + 1) / 12),
        "same chunk": abs(pairs.mean() - expected) / math.sqrt(expected / len(pairs)),
        "neighbours": max(
            abs(np.corrcoef(own[:-lag], own[lag:])[0, 1]) * math.sqrt(size)
            for own in (ranks, np.argsort(ranks))
            for lag in (1, 2, 64, chunk, math.isqrt(size))
        ),
    }


@pytest.mark.parametrize("size", [10_000, 16_384, 50_021])
@pytest.mark.parametrize("epoch", range(3))
def test_an_epoch_passes_for_a_uniform_permutation(size, epoch):
    samples = np.array(order(population_of([size], [100]), DEALT, Progress(epoch)))
    assert max(measures(samples).values()) < LIMIT


def test_those_measures_accept_numpy_and_catch_a_shuffle_by_chunks():
    assert max(measures(np.random.default_rng(0).permutation(50_000)).values()) < LIMIT
    samples = order(population_of([50_000], [100]), Recipe("chunks", 100, "x"), Progress(0))
    assert measures(np.array(samples))["same chunk"] > 10 * LIMIT


def test_every_permutation_of_a_tiny_epoch_is_as_likely():
    population = population_of([4], [2])
    counts = Counter(tuple(order(population, EXACT, Progress(epoch))) for epoch in range(1200))
    assert len(counts) == 24 and deviation(list(counts.values())) < LIMIT


def test_epochs_are_independent():
    first, second = (
        np.argsort(order(population_of([20_000], [9]), EXACT, Progress(n))) for n in (0, 1)
    )
    assert deviation(np.histogram2d(first, second, 12)[0]) < LIMIT + 1


@pytest.mark.parametrize(("ranks", "chunks"), [(2, 200), (4, 100), (5, 400)])
def test_ranks_are_dealt_a_hundred_chunks_or_draw_on_all(ranks, chunks):
    population = population_of([20_000], [50])
    shares = [np.array(order(population, DEALT, Progress(0), rank, ranks)) for rank in range(ranks)]
    assert sorted(np.concatenate(shares)) == list(range(20_000))
    for share in shares:
        assert len(np.unique(share // 50)) == chunks
        assert max(measures(share, 50).values()) < LIMIT
    later = np.array(order(population, DEALT, Progress(1), 0, ranks))
    assert np.isin(later, shares[0]).mean() == pytest.approx(1 / ranks, abs=0.12)


def test_fewer_ranks_mix_all_that_the_earlier_ones_left():
    population = population_of([20_000], [10])
    progress = plan(population, DEALT, Progress(0), 0, 16).progress_after(2)
    assert max(measures(np.array(order(population, DEALT, progress)), 10).values()) < LIMIT


def test_samples_that_repeat_are_not_dealt():
    plain = population_of([16_000], [10])
    population = replace(plain, index=plain.index.take(np.arange(16_000) // 20))
    samples = np.array(order(population, DEALT, Progress(0), 0, 16))
    assert len(np.unique(samples // 200)) == 80


def test_dealt_ranks_resume_on_any_world_size():
    population, progress, seen = population_of([1203, 800], [2, 3]), Progress(0), []
    for ranks, batches in [(4, 30), (3, 41), (7, 10), (2, 10**6)]:
        for rank in range(ranks):
            seen += order(population, DEALT, progress, rank, ranks, 4, False)[: 4 * batches]
        progress = plan(population, DEALT, progress, 0, ranks, 4, False).progress_after(batches)
    assert sorted(seen) == list(range(2003))
