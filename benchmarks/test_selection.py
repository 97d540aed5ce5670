"""Choosing samples, and joining many sources.

The sampler's epoch would take minutes, so it is scaled from twelve batches.
"""

from functools import partial
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import SubsetRandomSampler

from benchmarks.workload import (
    BATCH,
    FRAMES,
    MEMORY,
    drain,
    record,
    robot_dataset,
    robot_store,
    seconds,
)
from fastpipe import ChunkDataset, ChunkLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SOURCES = 5000
SAMPLER_BATCHES = 12  # a whole epoch of it would take minutes


def test_a_selection_against_a_sampler(benchmark, store_folder):
    dataset = robot_dataset(robot_store(store_folder, "lz4-40", FRAMES))
    kept = np.flatnonzero(np.random.default_rng(0).random(len(dataset)) < 0.8)
    selected = ChunkLoader(dataset.select(kept), BATCH, shuffle=True, memory=MEMORY)
    sampled = ChunkLoader(dataset, BATCH, sampler=SubsetRandomSampler(kept), memory=MEMORY)
    ours, theirs = [], []

    def sample():
        """Timed once the cache is full, and scaled to an epoch."""
        batches = iter(sampled)
        drain(islice(batches, SAMPLER_BATCHES))
        part = seconds(partial(drain, islice(batches, SAMPLER_BATCHES)))
        theirs.append(part * len(sampled) / SAMPLER_BATCHES)

    with selected, sampled:
        benchmark.pedantic(
            lambda: ours.append(seconds(partial(drain, selected))), setup=sample, rounds=3
        )
    ratio = np.median(theirs) / np.median(ours)
    title = "80% of the samples, shuffled (lz4, 40 frames)"
    record(benchmark, title, "ChunkLoader over select()", len(kept), against={"a sampler": ratio})
    assert ratio >= 10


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
