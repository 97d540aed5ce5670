"""HDF5.

A sample is two frames of each of two cameras and 16 actions, shuffled, and the data is 2.5 times
`memory`. The rival is a DataLoader over h5py at its best worker count and chunk cache. Inflating
alone is libdeflate on every core, with the chunks already in memory. Whole arrays are read from the
page cache, with no decoded chunk kept by either reader.
"""

import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from statistics import median

import deflate
import h5py
import numpy as np
import pytest
import simplejpeg
import torch
import zarr
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.workload import drain, in_alternate_rounds, record, seconds, written_once
from fastpipe import ChunkLoader, MultiCameraPipeline, open_arrays
from fastpipe.formats.cache import CACHE
from fastpipe.selfcheck.timing.naive import worker_counts
from fastpipe.support.cpus import usable_cores
from tests.conftest import OUTSIDE_DATA
from tests.formats.helpers import write_v2

MEMORY, JPEG_MEMORY = 256 * 2**20, 4 * 2**20
CAMERAS, ACTIONS = ("top", "wrist"), 16
WINDOWS = {"actions": range(ACTIONS), "obs/*": [-1, 0]}
LENGTHS = (120, 170, 210)  # h5py guesses other chunks for each
ROUNDS, TRIAL_SECONDS = 3, 0.7
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*too few to mix")


@cache
def footage():
    """For each camera, frames of 640x480: from a real robot where the outside data is there."""
    videos = sorted(OUTSIDE_DATA.glob("lerobot/g1-v2.1/videos/**/*.mp4"))
    if videos:
        return "real footage", [decode(video) for video in videos]
    chance = np.random.default_rng(0)
    scene = Image.fromarray(chance.integers(0, 250, (16, 32, 3), "u1")).resize((1280, 480))
    scene = np.asarray(scene) + chance.integers(0, 3, (480, 1280, 3), "u1")
    pans = [[scene[:, step * at :][:, :640] for at in range(max(LENGTHS))] for step in (2, 3)]
    return "made-up frames", pans


def decode(video):
    import av

    with av.open(video) as container:
        frames = itertools.islice(container.decode(video=0), max(LENGTHS))
        return [frame.to_ndarray(format="rgb24") for frame in frames]


@cache
def small_frames():
    shrink = lambda frame: Image.fromarray(frame).resize((128, 128), Image.BILINEAR)  # noqa: E731
    return [np.stack([shrink(frame) for frame in camera]) for camera in footage()[1]]


def write_episode(group, cameras, **storage):
    group["actions"] = np.random.default_rng(0).random((len(cameras[0]), 14), "f4")
    for name, frames in zip(CAMERAS, cameras, strict=True):
        group.create_dataset(f"obs/{name}", data=frames, **storage)


def write_robomimic(folder, **storage):
    count = round(2.5 * MEMORY / (2 * 128 * 128 * 3 * np.mean(LENGTHS)))
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, length in enumerate(LENGTHS):
            cameras = [frames[:length] for frames in small_frames()]
            write_episode(file.create_group(f"data/demo_{number}"), cameras, **storage)
        for number in range(len(LENGTHS), count):  # copied as stored, which spares compressing
            file.copy(f"data/demo_{number % len(LENGTHS)}", f"data/demo_{number}")


def write_aloha(folder, is_jpeg):
    cameras = [np.stack(frames[: 100 if is_jpeg else 60]) for frames in footage()[1]]
    if is_jpeg:  # at ALOHA's quality, padded with zeros
        encode = partial(simplejpeg.encode_jpeg, quality=50, colorsubsampling="420")
        jpegs = np.array([list(map(encode, frames)) for frames in cameras])
        cameras = list(jpegs.view("u1").reshape(*jpegs.shape, -1))
    count = -(-5 * (JPEG_MEMORY if is_jpeg else MEMORY) // (4 * cameras[0].nbytes))
    for number in range(count):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            write_episode(file, cameras, chunks=(1, *cameras[0].shape[1:]))


@pytest.fixture
def stored(store_folder, request):
    def stored(name, write):
        folder = written_once(store_folder / f"hdf5-{name}", write)
        if not request.config.getoption("--stores"):
            request.addfinalizer(partial(shutil.rmtree, folder))
        return folder

    return stored


def episodes_in(folder):
    for path in sorted(folder.glob("*.hdf5")):
        with h5py.File(path) as file:
            for group in file["data"].values() if "data" in file else [file]:
                yield path, group


class WithH5py(Dataset):
    """Keeps its files and arrays open, and is spared the work of padding.

    Each array has a chunk cache of its own, which is useless unless it holds whole frames. So
    the episodes that fit `cache_bytes` are cached whole, before the workers are forked.
    """

    def __init__(self, folder, cache_bytes, convert):
        self.convert, self.arrays = convert, []
        for path, name in [(path, group.name) for path, group in episodes_in(folder)]:
            file = h5py.File(path, rdcc_nbytes=0)
            size = file[f"{name}/obs/{CAMERAS[0]}"].nbytes
            cache_bytes -= size * len(CAMERAS)
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            access.set_chunk_cache(10_007, 2 * size if cache_bytes >= 0 else 0, 0)
            names = [f"{name}/obs/{camera}".encode() for camera in CAMERAS]
            ids = [h5py.h5d.open(file.id, name, access) for name in names]
            cameras = [h5py.Dataset(each, readonly=True) for each in ids]
            for camera in cameras if cache_bytes >= 0 else ():
                camera[:]
            self.arrays.append([file[name]["actions"], *cameras])
        self.samples = [
            (number, row)
            for number, (actions, *_) in enumerate(self.arrays)
            for row in range(1, len(actions) - ACTIONS + 1)
        ]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, sample):
        number, row = self.samples[sample]
        actions, *cameras = self.arrays[number]
        return actions[row : row + ACTIONS], *(self.convert(c[row - 1 : row + 1]) for c in cameras)


def decoded(jpegs):
    return torch.from_numpy(np.stack([simplejpeg.decode_jpeg(jpeg) for jpeg in jpegs]))


def as_floats(frames):
    """What the pipeline gives: channels first, from 0 to 1."""
    return frames.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def in_forks(workers):
    options = {
        "num_workers": workers,
        "persistent_workers": True,
        "multiprocessing_context": "fork",
    }
    return options if workers else {}


def h5py_rate(folder, batch_size, workers, cache_bytes, convert=np.asarray, finish=None):
    """Samples a second. Starting workers is free, and so is their first round of batches."""
    dataset = WithH5py(folder, cache_bytes // max(1, workers), convert)
    loader = DataLoader(dataset, batch_size, True, **in_forks(workers))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    drain(itertools.islice(batches, max(1, workers)))
    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < TRIAL_SECONDS:
        for actions, *cameras in itertools.islice(batches, max(1, workers)):
            drain(map(finish, cameras) if finish else ())
            samples += len(actions)
    return samples / (time.perf_counter() - began)


def settings(folder, batch_size, caches, **more):
    return {
        f"{workers} workers, {size >> 20} MiB of chunk cache": partial(
            h5py_rate, folder, batch_size, workers, size, **more
        )
        for workers in worker_counts()
        for size in caches
    }


def inflating_rate(folder):
    """Rows a second, for libdeflate on every core, with the chunks already in memory."""
    chunks, rows = [], 0
    for _, group in itertools.islice(episodes_in(folder), len(LENGTHS)):
        rows += len(group["actions"])
        for array in group["obs"].values():
            found, size = [], int(np.prod(array.chunks))
            array.id.chunk_iter(found.append)
            chunks += [(array.id.read_direct_chunk(c.chunk_offset)[1], size) for c in found]

    def inflate(_):
        drain(itertools.starmap(deflate.zlib_decompress, chunks))

    threads = usable_cores()
    with ThreadPoolExecutor(threads) as pool:
        return 2 * threads * rows / seconds(lambda: drain(pool.map(inflate, range(2 * threads))))


def loader_over(folder, batch_size, memory):
    """Padded, so that an epoch has a sample for every row that is decoded."""
    return ChunkLoader(folder, batch_size, True, memory=memory, windows=WINDOWS, pad=True)


def compare(benchmark, label, batches, samples, baselines, **floors):
    """Our rate over each rival's, in alternate rounds. The best baseline is found by trial."""
    drain(batches)  # first, or the earliest trial would fill the page cache for the others
    best = max(baselines, key=lambda name: baselines[name]())
    rivals = {"h5py": baselines[best], **floors}
    own, others = [], {name: [] for name in rivals}

    def run_rivals():
        for name, rate in rivals.items():
            others[name].append(rate())

    benchmark.pedantic(
        lambda: own.append(samples / seconds(partial(drain, batches))),
        setup=run_rivals,
        rounds=ROUNDS,
    )
    ratios = {name: median(own) / median(rates) for name, rates in others.items()}
    columns = {"h5py's best settings": best}
    record(benchmark, f"HDF5, {footage()[0]}", label, samples, against=ratios, columns=columns)
    return ratios


def test_gzip(benchmark, stored):
    """A sample costs h5py so much that small batches lose it nothing, and they shorten trials."""
    folder = stored("gzip", partial(write_robomimic, compression="gzip"))
    loader, baselines = loader_over(folder, 32, MEMORY), settings(folder, 8, (0, MEMORY))
    label, floor = "128x128, gzip, h5py's own chunks", partial(inflating_rate, folder)
    ratios = compare(benchmark, label, loader, len(loader.dataset), baselines, inflating=floor)
    assert ratios["h5py"] >= 30 and ratios["inflating"] >= 0.6


def test_contiguous(benchmark, stored):
    folder = stored("contiguous", write_robomimic)
    loader, baselines = loader_over(folder, 32, MEMORY), settings(folder, 32, (0,))
    ratios = compare(benchmark, "128x128, contiguous", loader, len(loader.dataset), baselines)
    assert ratios["h5py"] >= 6


def test_aloha_raw(benchmark, stored):
    folder = stored("aloha-raw", partial(write_aloha, is_jpeg=False))
    loader, baselines = loader_over(folder, 8, MEMORY), settings(folder, 8, (0, MEMORY))
    ratios = compare(benchmark, "ALOHA, 640x480, raw", loader, len(loader.dataset), baselines)
    assert ratios["h5py"] >= 2


def test_aloha_jpeg(benchmark, stored):
    """Both end with float frames on the CPU. The baseline may convert in either process."""
    folder = stored("aloha-jpeg", partial(write_aloha, is_jpeg=True))
    loader = loader_over(folder, 8, JPEG_MEMORY)
    baselines = settings(folder, 8, (JPEG_MEMORY,), convert=decoded, finish=as_floats)
    in_workers = settings(folder, 8, (JPEG_MEMORY,), convert=lambda j: as_floats(decoded(j)))
    baselines |= {f"{name}, floats in the workers": rate for name, rate in in_workers.items()}
    pipeline = MultiCameraPipeline(loader, "obs/*", device="cpu")
    label = "ALOHA, 640x480, JPEG, through MultiCameraPipeline"
    assert compare(benchmark, label, pipeline, len(loader.dataset), baselines)["h5py"] >= 2


WHOLE = {  # each with its shape and storage
    "HDF5, contiguous, 98 MB of frames": ((2000, 128, 128, 3), {}),
    "HDF5, contiguous, 7 MB of short rows": ((125_000, 56), {}),
    "HDF5, a raw frame a chunk, 98 MB": ((2000, 128, 128, 3), {"chunks": (1, 128, 128, 3)}),
    "HDF5, gzip, h5py's own chunks, 10 MB": ((200, 128, 128, 3), {"compression": "gzip"}),
    ".npy, 98 MB": ((2000, 128, 128, 3), {}),
    "Zarr, uncompressed, 20 frames a chunk, 98 MB": ((2000, 128, 128, 3), {}),
}


@pytest.mark.parametrize("label", WHOLE)
def test_a_whole_array(benchmark, tmp_path, label):
    (shape, storage), path = WHOLE[label], tmp_path / "x.npy"
    values = np.resize(small_frames()[0], shape)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, tmp_path)
        if label.startswith(".npy"):
            np.save(path, values)
            rival = {"np.load": partial(np.load, path)}
        elif label.startswith("Zarr"):
            path = write_v2(tmp_path / "x", values, (20, *shape[1:]))
            rival = {"zarr": partial(zarr.open(str(path), mode="r").__getitem__, ...)}
        else:
            with h5py.File(tmp_path / "x.h5", "w") as file:
                file.create_dataset("x", data=values, **storage)
            file = stack.enter_context(h5py.File(tmp_path / "x.h5", rdcc_nbytes=0))
            path, rival = tmp_path / "x.h5/x", {"h5py": partial(file["x"].__getitem__, ...)}
        array = open_arrays(path)
        assert np.array_equal(array[:], values)
        (ratio,) = in_alternate_rounds(
            benchmark, lambda: (CACHE.clear(), array[:]), rival, 11
        ).values()
    record(benchmark, "A whole array through open_arrays", label)
    assert ratio >= 1 / 1.5
