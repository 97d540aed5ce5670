"""The shuffle.

A small network with BatchNorm trains by SGD with momentum and a falling rate, in batches of 64, on
synthetic points that are stored sorted by class. One set has 20 classes of 2,000 in chunks of 50,
and trains for two epochs. The other has 300 classes of 200 in chunks of 100, and trains for three.
Accuracy is the mean and standard deviation over three seeds.
"""

import statistics
import time
from typing import NamedTuple

import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workload import record
from fastpipe import ChunkLoader
from fastpipe.plan.grid import Grid
from fastpipe.plan.recipe import Population, Recipe, SourceDraws
from fastpipe.plan.samples import Episodes, SampleIndex
from fastpipe.plan.schedule import Progress, Schedule

pytestmark = pytest.mark.filterwarnings("ignore::fastpipe.FastpipeWarning")
FEATURES, SEEDS = 64, 3
TORCHS = {}  # accuracy, by the count of classes


class Task(NamedTuple):
    classes: int
    blobs: int  # of each class. With several, no linear model will do.
    rows: int
    chunk: int
    epochs: int

    def points(self, labels, seed):
        centres = np.random.RandomState(0).normal(0, 0.5, (self.classes, self.blobs, FEATURES))
        random = np.random.RandomState(seed)
        points = centres[labels, random.randint(0, self.blobs, len(labels))]
        return (points + random.normal(size=points.shape)).astype("f4")

    def accuracy_after_training(self, loader):
        from torch import nn

        model = nn.Sequential(
            nn.Linear(FEATURES, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, self.classes)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.epochs * len(loader))
        for _ in range(self.epochs):
            for points, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(points), labels).backward()
                optimizer.step()
                schedule.step()
        labels = np.arange(30_000) % self.classes
        guesses = model.eval()(torch.from_numpy(self.points(labels, 2))).argmax(1).numpy()
        return 100 * float((guesses == labels).mean())


@pytest.fixture(
    scope="module",
    params=[Task(20, 4, 40_000, 50, 2), Task(300, 1, 60_000, 100, 3)],
    ids=["20", "300"],
)
def sorted_data(request, tmp_path_factory):
    task, path = request.param, tmp_path_factory.mktemp("sorted") / "s.zarr"
    labels = np.arange(task.rows) * task.classes // task.rows
    arrays = {"x": task.points(labels, 1), "y": labels}
    zarr.open_group(str(path), mode="w")
    for name, values in arrays.items():
        layout = {"shape": values.shape, "chunks": (task.chunk, *values.shape[1:])}
        zarr.open_array(str(path / name), mode="w", dtype=values.dtype, **layout)[:] = values
    return task, path, TensorDataset(*map(torch.from_numpy, arrays.values()))


@pytest.mark.parametrize(
    ("shuffle", "room"),
    [
        ("torch", 0),
        (True, 1000),
        (True, 128),
        (True, 8),
        ("chunks", 480),
        ("chunks", 128),
        ("chunks", 32),
    ],
)
def test_accuracy_on_label_sorted_data(benchmark, sorted_data, shuffle, room):
    task, path, tensors = sorted_data
    memory, scores = room * task.chunk * (4 * FEATURES + 8), []

    def make():
        if shuffle == "torch":
            return DataLoader(tensors, 64, True)
        return ChunkLoader(path, 64, shuffle, memory=memory, keys=("x", "y"))

    def train():
        torch.manual_seed(len(scores))
        scores.append(task.accuracy_after_training(make()))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    benchmark.pedantic(train, rounds=SEEDS)
    torch.set_num_threads(threads)
    loader, accuracy = make(), statistics.mean(scores)
    columns = {
        "Open chunks": str(loader._recipe.lanes) if shuffle == "chunks" else "all",
        "Accuracy": f"{accuracy:.1f} +- {statistics.stdev(scores):.1f}%",
    }
    label = f"shuffle={shuffle!r}, room for {room} chunks" if room else "torch's DataLoader"
    record(
        benchmark, f"Data sorted into {task.classes} classes", label, columns=columns, timed=False
    )
    if shuffle == "torch":
        TORCHS[task.classes] = accuracy
    elif shuffle is True:
        assert accuracy == pytest.approx(TORCHS.get(task.classes, accuracy), abs=0.5)


def test_planning_for_1024_ranks(benchmark):
    """A billion samples in chunks of 40, episodes of 100 to 400 rows, 232 open chunks a rank."""
    ranks, chunk = 1024, 40
    ends = np.cumsum(np.random.RandomState(0).randint(100, 401, 4_000_000))
    index, grid = SampleIndex(Episodes.from_ends(ends)), Grid(ends[-1:], np.array([chunk]))
    population = Population((SourceDraws(0, len(index), len(index)),), index, {"camera": grid})

    def plan(rank, start=Progress(0), world_size=ranks):  # noqa: B008
        settings = {"seed": 0, "batch_size": 32, "drop_last": False}
        recipe = Recipe("chunks", 232, "camera")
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
    record(
        benchmark,
        'Planning for 1,024 ranks, with shuffle="chunks"',
        "to the first batch",
        columns=columns,
    )
