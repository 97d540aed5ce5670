"""The order, on integers alone."""

import random
from collections import Counter

import numpy as np
import pytest

from fastpipe.loaders.migrate import order_of
from fastpipe.plan import schedule
from fastpipe.plan.grid import Grid
from fastpipe.plan.hashing import derive_key, mix, permute
from fastpipe.plan.recipe import Population, Recipe
from fastpipe.plan.samples import Episodes, SampleIndex
from fastpipe.plan.schedule import Progress, Schedule, samples_per_rank
from fastpipe.plan.short_epochs import ShortEpochs, has_short_epochs
from fastpipe.plan.weights import share_out


def population_of(lengths, bands, lead=0, trail=0, weights=None, draws=None):
    grid = Grid(np.array(lengths), np.array(bands))
    index = SampleIndex(Episodes.from_ends(np.cumsum(lengths)), lead, trail)
    bounds = index.samples_before(grid.row_offsets).tolist()
    return Population(share_out(bounds, weights, draws), index, {"x": grid})


def plan(population, recipe, start, rank=0, world_size=1, batch_size=4, even=True):
    arguments = {"rank": rank, "world_size": world_size, "batch_size": batch_size, "even": even}
    return Schedule(
        population, recipe, start, seed=3, drop_last=False, order_of=order_of, **arguments
    )


def order(*arguments, **keywords):
    return [n for span in plan(*arguments, **keywords).spans() for n in span.samples.tolist()]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 150, 5000])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (1, 3)])
def test_epochs_that_are_planned_together_keep_their_order(size, rank, world_size):
    population, recipe = population_of([size], [4]), Recipe("exact")
    first = plan(population, recipe, Progress(0), rank, world_size)
    assert has_short_epochs(population, first)
    short = ShortEpochs(first, size, seed=3)
    for start in (Progress(1), Progress(300), Progress(2, sampler_epoch=127), Progress(0)):
        own, expected = short.schedule(start), plan(population, recipe, start, rank, world_size)
        ((samples, cuts),), ((same_samples, same_cuts),) = own.spans(), expected.spans()
        assert (samples.tolist(), cuts) == (same_samples.tolist(), same_cuts)
        assert own.progress_after(1) == expected.progress_after(1)
    assert not has_short_epochs(population_of([size], [4], draws=size + 1), first)


def test_the_hashes_never_change():
    # SplitMix64's published first outputs from state 0.
    assert mix(np.array([1, 2]), 0).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert derive_key(1, 2) != derive_key(2, 1) != derive_key(3, 0)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 17, 40, 1000, 65_537])
def test_permute_is_a_permutation(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, 7)), np.arange(size))


@pytest.mark.parametrize("size", [3, 4, 10, 40])
def test_permute_is_uniform_over_pairs(size):
    keys = mix(np.arange(200_000), 1)
    first, second = (permute(np.full(len(keys), value), size, keys) for value in (0, 1))
    counts = np.bincount(first * size + second, minlength=size**2).reshape(size, size)
    counts = counts[~np.eye(size, dtype=bool)]
    assert np.abs(counts / counts.mean() - 1).max() < 0.05 + 5 / np.sqrt(counts.mean())


@pytest.mark.parametrize("seed", range(120))
def test_any_chain_of_resumes_delivers_the_epoch(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(schedule, "SPAN_SAMPLES", draw.choice([16, 50, 8192]))
    lengths = [draw.randint(12, 200) for _ in range(draw.randint(1, 4))]
    weights = draw.choice([None, None, [draw.randint(1, 9) for _ in lengths]])
    population = population_of(
        lengths,
        [draw.choice([1, 2, 5, 16, 300]) for _ in lengths],
        draw.randint(-3, 5),
        draw.randint(-3, 5),
        weights,
        draw.choice([None, None, draw.randint(1, 700)]),
    )
    kind = draw.choice(["sequential", "exact", "chunks", "chunks", "chunks"])
    recipe = (
        Recipe(kind, draw.choice([1, 3, 9, 500]), "x", draw.choice([1, 3]))
        if kind == "chunks"
        else Recipe(kind)
    )
    progress = Progress(draw.randint(0, 3))
    expected, seen, epoch = Counter(order(population, recipe, progress)), Counter(), progress.epoch
    if len(population) == len(population.index) and weights is None:
        assert expected == Counter(range(len(population)))
    while progress.epoch == epoch:
        ranks, size, batches = draw.randint(1, 6), draw.randint(1, 9), draw.randint(1, 12)
        orders = [order(population, recipe, progress, rank, ranks, size) for rank in range(ranks)]
        assert len({len(own) for own in orders}) == 1
        seen.update(number for own in orders for number in own[: batches * size])
        progress = plan(population, recipe, progress, 0, ranks, size).progress_after(batches)
        if progress.epoch == epoch:
            assert (
                order(population, recipe, progress, 0, ranks, size) == orders[0][batches * size :]
            )
    assert not expected - seen
    assert (seen - expected).total() < ranks


@pytest.mark.parametrize(
    "recipe", [Recipe("sequential"), Recipe("exact"), Recipe("chunks", 3, "x")]
)
def test_uneven_ranks_deliver_each_sample_once_through_any_resumes(recipe):
    draw = random.Random(0)
    for _ in range(30):
        samples, progress, seen = draw.randint(1, 60), Progress(0), []
        population = population_of([samples], [4])
        while progress.epoch == 0:
            ranks, size, batches = draw.randint(1, 6), draw.randint(1, 4), draw.randint(1, 4)
            settings = [(population, recipe, progress, r, ranks, size, False) for r in range(ranks)]
            orders = [order(*own) for own in settings]
            if not seen:
                assert list(map(len, orders)) == [
                    samples_per_rank(samples, ranks, size, False, even=False, rank=rank)
                    for rank in range(ranks)
                ]
            seen += [number for own in orders for number in own[: batches * size]]
            (progress,) = {plan(*own).progress_after(batches) for own in settings}
        assert sorted(seen) == list(range(samples))


@pytest.mark.parametrize("recipe", [Recipe("exact"), Recipe("chunks", 24, "x")])
def test_weights_mix_sources_and_go_round_each_evenly(recipe):
    population = population_of([3000, 200, 50], [10, 10, 10], weights=[1, 3, 0], draws=2000)
    epochs = [np.array(order(population, recipe, Progress(epoch))) for epoch in range(6)]
    for epoch in epochs:
        assert (epoch < 3000).sum() == 500
        assert all(0.1 < share < 0.45 for share in (epoch < 3000).reshape(4, -1).mean(1))
    assert np.bincount(np.concatenate(epochs)).tolist() == [1] * 3000 + [45] * 200
    if recipe.kind == "chunks":
        assert len({number // 10 for number in epochs[0] if number < 3000}) == 50


@pytest.mark.parametrize(
    ("weights", "draws", "message"),
    [
        ([1], None, "one entry per joined source: 3, not 1"),
        ([1, -1, 0], None, "not negative"),
        ([0, 0, 0], None, "not all 0"),
        ([1, float("nan"), 0], None, "finite"),
        ([1, 1, 1], None, "Source 2 has a weight but no samples"),
        (None, 0, "samples_per_epoch"),
        (None, 10**9, "the limit is 100,000"),
    ],
)
def test_bad_weights_are_refused(weights, draws, message):
    with pytest.raises(ValueError, match=message):
        share_out([0, 10, 30, 30], weights, draws)
