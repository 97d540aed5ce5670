"""Default settings.

These loaders are given `shuffle=True` and nothing to tune. The data and samples are those of the
sections on Zarr, HDF5 and LeRobot below, and rivals are at their best worker count. Default
`memory` holds each of these datasets whole, and a rival's cache gets 2 GiB too. A first epoch
includes opening the data, and `fastpipe.DataLoader` has a worker for each core. The other sections
show what happens when the data does not fit.
"""

from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import pytest

import fastpipe
from benchmarks import test_hdf5 as hdf5
from benchmarks import test_lerobot as video
from benchmarks.peers import CAMERAS, Floor, contender
from benchmarks.test_hdf5 import stored  # noqa: F401
from benchmarks.test_lerobot import footage, lerobot  # noqa: F401
from benchmarks.test_own_dataset import Robot, best_rate_of_torch, open_zarr
from benchmarks.workload import (
    BATCH,
    FRAMES,
    drain,
    race,
    robot_store,
    seconds,
    touch_memory,
    unpadded_dataset,
)
from fastpipe import ChunkLoader, LeRobotDataset
from fastpipe.formats.cache import CACHE
from fastpipe.support.cpus import usable_cores
from fastpipe.support.spare_memory import DEFAULT_MEMORY

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will")


def epochs(name, make):
    """Two contenders. Each round's later epoch follows its first, on one loader."""
    loaders = []

    def first():
        CACHE.clear()
        touch_memory()
        taken = seconds(lambda: (loaders.append(make()), drain(loaders[0])))
        return len(loaders[0].dataset) / taken

    def later():
        with loaders.pop() as loader:
            return len(loader.dataset) / seconds(partial(drain, loader))

    return {f"{name}, first epoch": first, f"{name}, later epochs": later}


def compare(benchmark, title, rivals, ours, least):
    """A rival's one round is the best of its trials."""
    rounds = dict.fromkeys(rivals, 0) | dict.fromkeys(ours, 3)
    rates = race(benchmark, f"With default settings: {title}", rivals | ours, rounds, ours)
    assert min(map(rates.get, ours)) >= least * rates[next(iter(rivals))]


def test_zarr(benchmark, store_folder):
    store, workers = robot_store(store_folder, "zstd-40", FRAMES), usable_cores()
    Floor(store)()  # into the page cache
    ours = epochs(
        "fastpipe.DataLoader",
        lambda: fastpipe.DataLoader(
            Robot(fastpipe.open_arrays, store), BATCH, True, num_workers=workers
        ),
    ) | epochs("ChunkLoader", lambda: ChunkLoader(unpadded_dataset(store), BATCH, True))
    rivals = {"torch's DataLoader": lambda: best_rate_of_torch(lambda: Robot(open_zarr, store))}
    with ExitStack() as stack:
        if find_spec("tensorstore"):
            settings = {"store": str(store), "keys": CAMERAS, "windows": {"action": 50}}
            settings |= {"batch": BATCH, "memory": DEFAULT_MEMORY}
            peer = stack.enter_context(contender("tensorstore", settings))
            rivals["tensorstore, once its cache is full"] = lambda: max(peer(), peer())
        compare(benchmark, "four cameras in Zarr, zstd", rivals, ours, 5)


def test_hdf5(benchmark, stored):  # noqa: F811
    folder = stored("gzip", partial(hdf5.write_robomimic, compression="gzip"))

    def best(*settings):
        return lambda: max(rate() for rate in hdf5.settings(folder, *settings).values())

    rivals = {"h5py in a DataLoader": best(8, [0])}
    rivals["the same, once every chunk is in its cache"] = best(BATCH, [DEFAULT_MEMORY])
    ours = epochs("ChunkLoader", lambda: hdf5.loader_over(folder, BATCH, None))
    compare(benchmark, "HDF5, gzip", rivals, ours, 5)


@video.pytestmark[0]
def test_lerobot(benchmark, footage, lerobot):  # noqa: F811
    root, times = footage(4, 1), video.timestamps(1, 1)
    dataset = partial(LeRobotDataset, "g1", root, delta_timestamps=times, return_uint8=True)
    theirs = {"root": root, "workers": lerobot.best_workers(root), "delta_timestamps": times}
    rivals = {"LeRobot's loader": partial(lerobot, "rate", seconds=3, **theirs)}
    ours = epochs("ChunkLoader", lambda: ChunkLoader(dataset(), BATCH, True))
    compare(benchmark, "LeRobot, one camera", rivals, ours, 1.7)
