"""Your own Dataset.

One unchanged class is shuffled by `fastpipe.DataLoader` over `open_arrays`, and by torch's
DataLoader at its best worker count over zarr or h5py. Chunked data has 40 frames a chunk, and is
three times `memory`. Its later epochs are timed.
"""

import re
import time
from functools import partial
from itertools import islice

import h5py
import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

import fastpipe
from benchmarks.workload import (
    BATCH,
    FRAMES,
    drain,
    in_alternate_rounds,
    record,
    robot_store,
    seconds,
)
from fastpipe.formats.cache import CACHE
from fastpipe.reference.scene import Scene
from fastpipe.selfcheck.timing.naive import loader_with_workers, worker_counts
from fastpipe.support.cpus import usable_cores

GROUP = "Your own Dataset"
CAMERAS = [f"cam{number}" for number in range(4)]
HORIZON, SIDE, FILES = 50, 96, 4000
HDF5_FRAMES = 3800  # half the Zarr store: gzip is slow to write
pytestmark = pytest.mark.filterwarnings("ignore:.*too few to mix well", "ignore:This DataLoader")


class Robot(Dataset):
    """Four frames, a state, and the next actions. Each process opens the store for itself."""

    def __init__(self, open_, path):
        self.open, self.path, self.arrays = open_, str(path), None
        self.rows = open_(self.path)["data/action"].shape[0]

    def __len__(self):
        return self.rows - HORIZON + 1

    def __getitem__(self, row):
        if self.arrays is None:
            data = self.open(self.path)["data"]
            self.arrays = {name: data[name] for name in (*CAMERAS, "state", "action")}
        sample = {name: torch.from_numpy(self.arrays[name][row]) for name in (*CAMERAS, "state")}
        return sample | {"action": torch.from_numpy(self.arrays["action"][row : row + HORIZON])}


class ImageFiles(Dataset):
    """As an ImageFolder with ToTensor."""

    def __init__(self, folder):
        self.files = sorted(map(str, folder.glob("*.jpg")))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with open(self.files[index], "rb") as file:
            image = Image.open(file).convert("RGB")
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().div(255), index % 10


def open_zarr(path):
    return zarr.open(path, mode="r")


@pytest.fixture(scope="module")
def hdf5_file(store_folder):
    path = store_folder / f"own-{HDF5_FRAMES}.hdf5"
    if not path.exists():
        data = fastpipe.open_arrays(robot_store(store_folder, "zstd-40", FRAMES))["data"]
        with h5py.File(draft := path.with_suffix(".draft"), "w") as file:
            for name, array in data.items():
                storage = {"chunks": array.chunks, "compression": "gzip", "compression_opts": 1}
                file.create_dataset(f"data/{name}", data=array[:HDF5_FRAMES], **storage)
        draft.rename(path)
    return path


@pytest.fixture(scope="module")
def image_files(store_folder):
    folder = store_folder / f"own-images-{FILES}"
    if not (folder / "done").exists():
        folder.mkdir(exist_ok=True)
        frames = Scene(FILES, (SIDE, SIDE), episode_frames=200, seed=0).render(0, 0, FILES)
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(folder / f"{index}.jpg", quality=90)
        (folder / "done").touch()
    return ImageFiles(folder)


def best_rate_of_torch(make_dataset, batches=4):
    """An epoch would take minutes. Starting the workers, and their first batches, are free."""
    rates = []
    for workers in filter(None, worker_counts()):  # decoding is all, so none is never best
        stream = iter(loader_with_workers(make_dataset(), BATCH, True, workers))
        drain(islice(stream, workers))
        began = time.perf_counter()
        drain(islice(stream, batches))
        rates.append(batches * BATCH / (time.perf_counter() - began))
        del stream
    return max(rates)


def report(benchmark, label, samples, ratio, target, rival, **columns):
    record(benchmark, GROUP, label, samples, against={f"torch's, {rival}": ratio}, columns=columns)
    assert ratio >= target


@pytest.fixture(scope="module", params=["Zarr, zstd", "HDF5, gzip"])
def chunked(request, store_folder):
    if request.param.startswith("Zarr"):
        open_, path = open_zarr, robot_store(store_folder, "zstd-40", FRAMES)
    else:
        open_, path = h5py.File, request.getfixturevalue("hdf5_file")
    torch.testing.assert_close(Robot(fastpipe.open_arrays, path)[77], Robot(open_, path)[77])
    return request.param, path, best_rate_of_torch(lambda: Robot(open_, path))


@pytest.mark.parametrize("readers", ["num_workers", "threads"])
@pytest.mark.parametrize(("shuffle", "target"), [(True, 10), ("chunks", 20)])
def test_chunked_data(benchmark, chunked, readers, shuffle, target):
    layout, path, theirs = chunked
    stored = sum(array.nbytes for array in fastpipe.open_arrays(path)["data"].values())
    dataset = Robot(fastpipe.open_arrays, path)
    options = {"persistent_workers": True, "memory": stored // 3, readers: usable_cores()}
    CACHE.clear()
    with fastpipe.DataLoader(dataset, BATCH, shuffle, seed=0, **options) as loader:
        benchmark.pedantic(drain, (loader,), rounds=1, warmup_rounds=1)
        columns = {"Decodings of each chunk": re.search(r"about ([\d.]+) time", repr(loader))[1]}
    ratio = len(dataset) / benchmark.stats.stats.median / theirs
    label = f"Four cameras in {layout}, shuffle={shuffle!r}, {readers}={usable_cores()}"
    report(benchmark, label, len(dataset), ratio, target, "at its best", **columns)


def side_by_side(benchmark, ours, theirs):
    rivals = {"torch": partial(drain, theirs)}
    return in_alternate_rounds(benchmark, partial(drain, ours), rivals, rounds=5)["torch"]


@pytest.mark.parametrize("kind", ["image files", "tensors"])
def test_data_that_gains_nothing_from_chunks(benchmark, request, kind):
    if kind == "tensors":
        dataset = TensorDataset(torch.rand(30_000, 784), torch.arange(30_000))
    else:
        dataset = request.getfixturevalue("image_files")
    rivals = {count: loader_with_workers(dataset, 64, True, count) for count in worker_counts()}
    best = min(rivals, key=lambda n: min(seconds(lambda: drain(rivals[n])) for _ in range(2)))
    rival = rivals[best]
    rivals.clear()
    with fastpipe.DataLoader(dataset, 64, True, num_workers=best, persistent_workers=True) as ours:
        ratio = side_by_side(benchmark, ours, rival)
    # Equal loaders differ by a few percent from run to run.
    report(benchmark, f"No chunks: {kind}", len(dataset), ratio, 0.95, f"with {best} workers")


def test_threads_where_there_are_no_workers(benchmark, image_files):
    ours = fastpipe.DataLoader(image_files, 64, True, threads=usable_cores())
    ratio = side_by_side(benchmark, ours, loader_with_workers(image_files, 64, True, 0))
    report(
        benchmark, "96x96 JPEG files, on threads", len(image_files), ratio, 1.5, "with no workers"
    )
