"""No sample is favoured: not by its chunk's length, its source, or the rounding of its weight."""

import numpy as np
import pytest

from fastpipe.plan.chunks import open_blocks
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import Population, Recipe
from fastpipe.plan.samples import Episodes, SampleIndex
from fastpipe.plan.schedule import Progress
from fastpipe.plan.weights import draws_before, share_out
from tests.plan.test_order import order, population_of

EPOCHS = 100


def keyframes():
    lengths = np.random.RandomState(0).choice([2, 3, 5, 40], 60)
    rows, edges = lengths.sum(keepdims=True), np.cumsum(lengths) - lengths
    grid = Grid(rows, np.array([40]), [edges])
    index = SampleIndex(Episodes.from_ends(rows))
    return Population(share_out([0, len(index)], None, None), index, {"x": grid})


DATA = {
    "joined": lambda: population_of([301, 400], [4, 40]),
    "ragged": lambda: population_of([26, 51, 29] * 8, [20] * 24, lead=1, trail=3),
    "weighted": lambda: population_of([500, 200], [4, 40], weights=[1, 2], draws=701),
    "keyframes": keyframes,
}


def in_short_blocks(population):
    index, grid = population.index, population.grids["x"]
    bands = grid.locate(index.locate(np.arange(len(index))).inside())[0]
    return np.bincount(bands)[bands] <= 10


def worst_error(population, recipe):
    """How far the share of short blocks strays at any place, in standard errors over the epochs."""
    is_short = in_short_blocks(population)
    expected = sum(
        float(quota.mean or quota.draws) * is_short[quota.start : quota.end].mean()
        for quota in population.sources
    ) / len(population)
    shares = []
    for epoch in range(EPOCHS):
        own = is_short[order(population, recipe, Progress(epoch), 0, 2)]
        # The last few are what drop_last drops, and the very last may be a repeat.
        places = [own[:8], *np.array_split(own, 8), own[-9:-1], own[-1:]]
        shares.append([place.mean() for place in places])
    errors = np.std(shares, 0) / np.sqrt(EPOCHS) + 1e-3
    return np.abs((np.mean(shares, 0) - expected) / errors).max()


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("run_blocks", [1, 3])
def test_a_sample_is_as_likely_at_every_position(data, run_blocks):
    assert worst_error(DATA[data](), Recipe("chunks", 5, "x", run_blocks)) < 4


def test_that_measure_finds_the_bias_of_the_first_algorithm():
    assert worst_error(DATA["joined"](), Recipe("chunks", 5, "x", algorithm=1)) > 6


def test_each_sample_of_a_tiny_epoch_takes_each_position_and_is_repeated_alike():
    population, recipe, epochs = population_of([9, 4], [9, 1]), Recipe("chunks", 2, "x"), 520
    orders = np.array([order(population, recipe, Progress(n), 0, 2) for n in range(epochs)])
    assert orders.shape[1] == 7  # this rank has 6 samples of its own, and repeats one
    counts = np.array([np.bincount(column, minlength=13) for column in orders.T])
    chi_squared = ((counts - epochs / 13) ** 2 / (epochs / 13)).sum(1)
    assert chi_squared.max() < 36  # passed by chance 3 times in 10,000 at each position


@pytest.mark.parametrize("seed", range(5))
def test_rounded_shares_are_exact_over_the_epochs(seed):
    weights = np.random.RandomState(seed).rand(50) ** 4
    quotas = share_out(list(range(0, 510, 10)), weights, 37)
    shares = 37 * weights / weights.sum()
    before = np.array([draws_before(quotas, epoch, seed) for epoch in range(40)])
    draws = np.diff(before, axis=0)
    assert not before[0].any()
    assert (draws.sum(1) == 37).all()
    assert (np.abs(draws - shares) < 1).all()
    assert np.abs(before - np.arange(40)[:, None] * shares).max() < 3
    assert np.abs(draws_before(quotas, 10**6, seed) - 10**6 * shares).max() < 8
    assert sum(draws_before(quotas, 2**70, seed)) == 37 * 2**70


def test_weights_that_floats_cannot_hold_are_not_rounded():
    quotas = share_out([0, 10, 20, 30], [0.1, 0.2, 0.7], 1000)
    assert draws_before(quotas, 50, 0) == [5000, 10_000, 35_000]


@pytest.mark.parametrize(
    "recipe", [Recipe("sequential"), Recipe("exact"), Recipe("chunks", 9, "x")]
)
def test_more_sources_than_samples_in_an_epoch_are_all_gone_round(recipe):
    population = population_of([4] * 30, [4] * 30, weights=[1] * 30, draws=20)
    samples = np.concatenate([order(population, recipe, Progress(epoch)) for epoch in range(30)])
    assert np.abs(np.bincount(samples // 4, minlength=30) - 20).max() <= 2
    assert np.ptp(np.bincount(samples).reshape(30, 4), axis=1).max() <= 1


@pytest.mark.parametrize(
    ("draws", "ranks"), [(2000, 1), (10_000, 8), (200, 1), (2000, 8), (None, 64), (None, 512)]
)
@pytest.mark.parametrize("run_blocks", [1, 4])
def test_a_short_share_mixes_and_says_how_widely(draws, ranks, run_blocks):
    population = population_of([100_000], [200], draws=draws)
    recipe = Recipe("chunks", 278, "x", run_blocks)
    chunks = np.array(order(population, recipe, Progress(1), ranks // 2, ranks)) // 200
    batches = chunks[: len(chunks) // 64 * 64].reshape(-1, 64)
    assert np.mean([len(set(batch)) for batch in batches.tolist()]) >= 32
    assert len(set(chunks)) <= 70  # each costs a reading
    assert open_blocks(population, recipe, ranks) == pytest.approx(len(set(chunks)), abs=4)


def test_short_epochs_use_every_sample_once_before_any_twice_on_any_ranks():
    population, recipe = population_of([700, 500], [100, 30], draws=120), Recipe("chunks", 20, "x")
    seen = [
        sample
        for epoch, ranks in enumerate([1, 2, 3, 4, 5] * 2)
        for rank in range(ranks)
        for sample in order(population, recipe, Progress(epoch), rank, ranks)
    ]
    assert sorted(seen) == list(range(1200))


@pytest.mark.parametrize("data", ["joined", "ragged", "keyframes"])
@pytest.mark.parametrize("lanes", [2, 8, 30])
def test_lanes_keep_few_blocks_open(data, lanes):
    """Else a cache would drop one, and decode it again."""
    population = DATA[data]()
    samples = np.array(order(population, Recipe("chunks", lanes, "x"), Progress(0)))
    blocks = population.grids["x"].locate(population.index.locate(samples).inside())[0]
    first, last = (np.unique(own, return_index=True)[1] for own in (blocks, blocks[::-1]))
    times = np.arange(len(blocks))[:, None]
    is_open = (first <= times) & (times < len(blocks) - last)
    assert is_open.sum(1).mean() <= 1.1 * lanes + 2
