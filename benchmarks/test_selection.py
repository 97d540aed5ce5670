"""Choosing samples, and joining many sources.

The store is the four-camera one of the first section, and `memory` is 512 MiB.
"""

from functools import partial

import numpy as np
import pytest
from torch.utils.data import SubsetRandomSampler

from benchmarks.workload import (
    BATCH,
    FRAMES,
    MEMORY,
    drain,
    in_alternate_rounds,
    record,
    robot_dataset,
    robot_store,
)
from fastpipe import ChunkDataset, ChunkLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SOURCES = 5000


def test_a_selection_against_a_sampler(benchmark, store_folder):
    dataset = robot_dataset(robot_store(store_folder, "lz4-40", FRAMES))
    kept = np.flatnonzero(np.random.default_rng(0).random(len(dataset)) < 0.8)
    selected = ChunkLoader(dataset.select(kept), BATCH, shuffle=True, memory=MEMORY)
    sampled = ChunkLoader(dataset, BATCH, sampler=SubsetRandomSampler(kept), memory=MEMORY)
    with selected, sampled:
        rival = {"a SubsetRandomSampler": partial(drain, sampled)}
        in_alternate_rounds(benchmark, partial(drain, selected), rival, rounds=3)
    title = "80% of the samples, shuffled (lz4, 40 frames)"
    record(benchmark, title, "ChunkLoader over select()", len(kept))


def test_opening_many_sources(benchmark, tmp_path):
    for number in range(SOURCES):
        (tmp_path / f"episode_{number}").mkdir()
        for name in ("state", "action"):
            np.save(tmp_path / f"episode_{number}" / name, np.zeros((20, 7), np.float32))

    def open_all():
        dataset = ChunkDataset(tmp_path / "episode_*", windows={"action": range(8)}, pad=True)
        assert len(ChunkLoader(dataset, 20, shuffle=True)) == SOURCES

    benchmark.pedantic(open_all, rounds=1)
    record(benchmark, "Opening 5,000 joined folders of .npy", "ChunkLoader")
    assert benchmark.stats.stats.max < 10
