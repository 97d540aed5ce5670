"""The shuffle.

A small network with BatchNorm trains for two epochs, in batches of 64, on 40,000 synthetic points
sorted into 20 classes, in chunks of 50 rows. Accuracy is the mean and standard deviation over five
seeds. A short share is drawn from 500 chunks of 200 rows.
"""

import statistics
import time

import numpy as np
import pytest
import torch
import zarr

from benchmarks.workload import record
from fastpipe import ZarrChunkLoader
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import Population, Quota, Recipe
from fastpipe.plan.samples import Episodes, SampleIndex
from fastpipe.plan.schedule import Progress, Schedule

pytestmark = pytest.mark.filterwarnings("ignore::fastpipe.FastpipeWarning")
CLASSES, FEATURES, ROWS, CHUNK, SEEDS = 20, 64, 40_000, 50, 5


def draw_points(labels, seed):
    """Each class is four overlapping blobs, so that no linear model will do."""
    centres = np.random.RandomState(0).normal(0, 0.5, (CLASSES, 4, FEATURES))
    random = np.random.RandomState(seed)
    points = centres[labels, random.randint(0, 4, len(labels))]
    return (points + random.normal(size=points.shape)).astype("f4")


@pytest.fixture(scope="module")
def sorted_store(tmp_path_factory):
    path, labels = tmp_path_factory.mktemp("sorted") / "s.zarr", np.arange(ROWS) * CLASSES // ROWS
    zarr.open_group(str(path), mode="w")
    for name, values in {"x": draw_points(labels, 1), "y": labels}.items():
        chunks = (CHUNK, *values.shape[1:])
        array = zarr.open_array(
            str(path / name), mode="w", shape=values.shape, chunks=chunks, dtype=values.dtype
        )
        array[:] = values
    return path


def accuracy_after_training(loader):
    from torch import nn

    model = nn.Sequential(
        nn.Linear(FEATURES, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, CLASSES)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 2 * len(loader))
    for _ in range(2):
        for points, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), labels).backward()
            optimizer.step()
            schedule.step()
    labels = np.arange(20_000) % CLASSES
    guesses = model.eval()(torch.from_numpy(draw_points(labels, 2))).argmax(1).numpy()
    return float((guesses == labels).mean())


@pytest.mark.parametrize("chunks", [None, 256, 128, 64, 40, 32, 16, 8, 4])
def test_accuracy_on_label_sorted_data(benchmark, sorted_store, chunks):
    memory = "1GiB" if chunks is None else chunks * CHUNK * (4 * FEATURES + 8)
    loaders = [
        ZarrChunkLoader(sorted_store, 64, True, seed=s, memory=memory, keys=("x", "y"))
        for s in range(SEEDS)
    ]
    batches = np.array(list(loaders[0].sampler)).reshape(-1, 64) // CHUNK
    distinct = [len(set(batch)) for batch in batches]
    scores = []

    def train():
        torch.manual_seed(len(scores))
        scores.append(100 * accuracy_after_training(loaders[len(scores)]))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    benchmark.pedantic(train, rounds=SEEDS)
    torch.set_num_threads(threads)
    columns = {
        "Open chunks": "all" if chunks is None else str(loaders[0]._recipe.lanes),
        "Chunks a batch": f"{np.mean(distinct):.1f}",
        "In the worst 1%": f"{np.quantile(distinct, 0.01):.0f}",
        "Accuracy": f"{statistics.mean(scores):.1f} +- {statistics.stdev(scores):.1f}%",
    }
    label = "exact shuffle" if chunks is None else f"room for {chunks} chunks"
    record(benchmark, "Training on label-sorted data", label, columns=columns, timed=False)


@pytest.mark.parametrize(
    ("label", "samples", "ranks"),
    [("a whole epoch", 100_000, 1), ("2,000 samples", 2000, 1), ("one rank of 64", 100_000, 64)],
)
def test_mixing_of_a_short_share(benchmark, label, samples, ranks):
    """500 chunks of 200 rows, with room for 278 of them open, in batches of 64."""
    rows, chunk = np.array([100_000]), 200
    index, grid = SampleIndex(Episodes.from_ends(rows)), Grid(rows, np.array([chunk]))
    population = Population((Quota(0, len(index), samples),), index, {"x": grid})

    def plan():
        settings = {"seed": 0, "rank": 0, "world_size": ranks, "batch_size": 64, "drop_last": True}
        schedule = Schedule(population, Recipe("lanes", 278, "x"), Progress(0), **settings)
        return np.concatenate([span.samples for span in schedule.spans()]) // chunk

    chunks = benchmark.pedantic(plan, rounds=1)
    distinct = np.mean([len(set(batch)) for batch in chunks.reshape(-1, 64).tolist()])
    columns = {
        "Chunks a batch": f"{distinct:.1f}",
        "Rows decoded for each used": f"{len(np.unique(chunks)) * chunk / len(chunks):.1f}",
    }
    record(benchmark, "Planning a short share", label, columns=columns, timed=False)
    assert distinct >= 32


def test_planning_for_1024_ranks(benchmark):
    """A billion samples in chunks of 40, episodes of 100 to 400 rows, 232 open chunks a rank."""
    ranks, chunk = 1024, 40
    ends = np.cumsum(np.random.RandomState(0).randint(100, 401, 4_000_000))
    index, grid = SampleIndex(Episodes.from_ends(ends)), Grid(ends[-1:], np.array([chunk]))
    population = Population((Quota(0, len(index), len(index)),), index, {"camera": grid})

    def plan(rank, start=Progress(0), world_size=ranks):  # noqa: B008
        settings = {"seed": 0, "batch_size": 32, "drop_last": False}
        recipe = Recipe("lanes", 232, "camera")
        return Schedule(population, recipe, start, rank=rank, world_size=world_size, **settings)

    benchmark.pedantic(lambda: next(plan(500).spans()), rounds=5)
    began = time.perf_counter()
    orders = [
        np.concatenate([s.samples for s in plan(rank).spans()]) for rank in range(0, ranks, 512)
    ]
    whole_epoch = (time.perf_counter() - began) / len(orders)
    reads = sum(len(np.unique(order // chunk)) for order in orders) * chunk / sum(map(len, orders))
    began = time.perf_counter()
    next(plan(7, plan(0).progress_after(10_000), 1000).spans())
    columns = {
        "Samples": f"{len(index):,}",
        "Samples a rank": " to ".join(f"{n:,}" for n in sorted({len(order) for order in orders})),
        "Reads per chunk": f"{reads:.4f}",
        "A rank's whole epoch": f"{whole_epoch:.2f} s",
        "Resuming on 1,000 ranks": f"{time.perf_counter() - began:.1f} s",
    }
    record(benchmark, "Planning for 1,024 ranks", "to the first batch", columns=columns)
