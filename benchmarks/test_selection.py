"""Choosing samples, and joining many sources.

Samples are chosen from the four-camera store of the first section, and `memory` is 512 MiB. Joined
episodes have three arrays of 100 to 600 rows, and their files are in the page cache.
"""

from contextlib import ExitStack
from functools import partial
from statistics import median

import h5py
import numcodecs
import numpy as np
import pytest
from torch.utils.data import SubsetRandomSampler

from benchmarks.peers import RELEASED, contender
from benchmarks.workload import (
    BATCH,
    FRAMES,
    MEMORY,
    drain,
    in_alternate_rounds,
    record,
    robot_dataset,
    robot_store,
    written_once,
)
from fastpipe import ChunkLoader
from tests.formats.helpers import write_group, write_v2

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS = np.random.default_rng(0).integers(100, 600, 10_000).tolist()
NAMES = ("action", "obs/state", "obs/wrench")


def test_a_selection_against_a_sampler(benchmark, store_folder):
    dataset = robot_dataset(robot_store(store_folder, "lz4-40", FRAMES))
    kept = np.flatnonzero(np.random.default_rng(0).random(len(dataset)) < 0.8)
    selected = ChunkLoader(dataset.select(kept), BATCH, shuffle=True, memory=MEMORY)
    sampled = ChunkLoader(dataset, BATCH, sampler=SubsetRandomSampler(kept), memory=MEMORY)
    with selected, sampled:
        rival = {"a SubsetRandomSampler": partial(drain, sampled)}
        in_alternate_rounds(benchmark, partial(drain, selected), rival, rounds=7)
    title = "80% of the samples, shuffled (lz4, 40 frames)"
    record(benchmark, title, "ChunkLoader over select()", len(kept))


def episode(rows):
    return {name: np.ones((rows, 2), "f4") for name in NAMES}


def write_stores(folder, lengths):
    for number, rows in enumerate(lengths):
        store = write_group(folder / f"episode_{number}.zarr")
        for name, values in episode(rows).items():
            write_v2(store / name.replace("/", "_"), values, values.shape, numcodecs.Zstd())


def write_episode(group, rows):
    for name, values in episode(rows).items():
        group.create_dataset(name, data=values, chunks=(100, 2) if "/" in name else None)


def write_files(folder, lengths):
    for number, rows in enumerate(lengths):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            write_episode(file, rows)


def write_demos(folder, lengths):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, rows in enumerate(lengths):
            write_episode(file.create_group(f"data/demo_{number}"), rows)


def write_npy(folder, lengths):
    for number, rows in enumerate(lengths):
        (folder / f"episode_{number}").mkdir()
        for name, values in episode(rows).items():
            np.save(folder / f"episode_{number}" / name.replace("/", "_"), values)


JOINED = {  # the episodes, their writer, and the least speed-up over the last release
    "10,000 Zarr stores": (10_000, write_stores, 2),
    "5,000 HDF5 files": (5000, write_files, 2),
    "5,000 episodes in one HDF5 file": (5000, write_demos, None),
    "5,000 folders of .npy": (5000, write_npy, None),
}


def joined(store_folder, label):
    count, write, _ = JOINED[label]
    name = f"joined-{write.__name__.removeprefix('write_')}"
    return written_once(store_folder / name, partial(write, lengths=LENGTHS[:count]))


@pytest.mark.parametrize("label", JOINED)
def test_opening(benchmark, store_folder, label):
    pytest.importorskip("resource")
    count, _, least = JOINED[label]
    settings = {"source": f"{joined(store_folder, label)}/*", "samples": sum(LENGTHS[:count])}
    with ExitStack() as stack:
        ours, old, theirs = stack.enter_context(contender("fastpipe_opening", settings)), None, []
        if least and RELEASED.exists():
            old = stack.enter_context(contender("fastpipe_opening", settings, package=RELEASED))

        def between_rounds():
            ours()  # which drops the last dataset
            if old:
                old()
                theirs.append(settings["samples"] / old())

        benchmark.pedantic(ours, setup=between_rounds, rounds=3)
    record(benchmark, "Opening joined episodes", label, alone=True, last_release_seconds=theirs)
    assert benchmark.stats.stats.median < (median(theirs) / least if theirs else 10)
