"""Zips against folders, image codecs against their decode floor, and opening many stores."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import imagecodecs.numcodecs as image_codecs
import numpy as np
import pytest
import torch

from fastpipe import ZarrChunkLoader, ZarrDataset
from fastpipe.reference import make_robot_store
from fastpipe.support.cpus import usable_cores
from tests.storage.helpers import read, write_group, write_v2, zip_folder

BATCH = 32
IMAGE_CODECS = {
    "JPEG 2000": image_codecs.Jpeg2k(level=50, numthreads=1),  # Diffusion Policy's settings
    "JPEG XL": image_codecs.Jpegxl(level=99, numthreads=1),  # UMI's
}


def drain(batches):
    for _ in batches:
        pass


def record(benchmark, group, label, samples):
    benchmark.group = group
    benchmark.extra_info.update(label=label, samples=samples)


@pytest.fixture(scope="module", params=[("blosc-lz4", 40), ("blosc-lz4", 1)], ids=str)
def zipped(request, tmp_path_factory, full_size):
    (codec, rows), root = request.param, tmp_path_factory.mktemp("zipped")
    frames = 16_000 if full_size else 3200
    make_robot_store(root / "folder", frames, zarr_format=2, codec=codec, chunk_frames=rows)
    zip_folder(root / "folder", root / "zip", zipfile.ZIP_STORED)
    if hasattr(os, "sync"):
        os.sync()  # or the first one timed would share the machine with the write-back
    yield root, f"{codec}, {rows} frame(s) a chunk"
    shutil.rmtree(root)


@pytest.mark.filterwarnings("ignore:.*too few to mix")
@pytest.mark.parametrize("epoch", ["first", "later"])
@pytest.mark.parametrize("kind", ["folder", "zip"])
def test_zip(benchmark, zipped, kind, epoch):
    """A zip's checksums are checked in the first epoch."""
    root, layout = zipped

    def make():
        return ZarrChunkLoader(root / kind, BATCH, True, memory="256MiB")

    loader = make()
    drain(loader)
    record(
        benchmark, f"A zip against its folder: {layout}, {epoch} epoch", kind, len(loader.dataset)
    )
    benchmark.pedantic(
        drain, setup=lambda: ((make() if epoch == "first" else loader,), {}), rounds=3
    )


@pytest.fixture(scope="module", params=IMAGE_CODECS)
def images(request, tmp_path_factory, full_size):
    root = tmp_path_factory.mktemp("images")
    frames = read(make_robot_store(root / "scene", 4000 if full_size else 640), "data/cam0")
    codec = IMAGE_CODECS[request.param]
    write_v2(root / "camera", frames, (1, *frames.shape[1:]), codec)
    yield request.param, root / "camera", codec, frames
    shutil.rmtree(root)


def test_image_floor(benchmark, images):
    name, path, codec, frames = images
    files, threads = sorted(path.glob("[0-9]*")), usable_cores()

    def decode(thread):
        out = np.empty_like(frames[0])
        for file in files[thread::threads]:
            codec.decode(file.read_bytes(), out=out)

    record(benchmark, f"{name}, first epoch", "decode floor", len(frames))
    with ThreadPoolExecutor(threads) as pool:
        benchmark.pedantic(
            lambda: drain(pool.map(decode, range(threads))), rounds=3, warmup_rounds=1
        )


def test_image_first_epoch(benchmark, images):
    name, path, _, frames = images
    record(benchmark, f"{name}, first epoch", "ZarrChunkLoader", len(frames))
    benchmark.pedantic(lambda: drain(ZarrChunkLoader(path, BATCH, True)), rounds=3, warmup_rounds=1)


@pytest.mark.parametrize("label", ["numpy array in RAM", "ZarrChunkLoader"])
def test_image_later_epochs(benchmark, images, label):
    name, path, _, frames = images
    loader, chance = ZarrChunkLoader(path, BATCH, True), np.random.default_rng(0)

    def from_ram():
        for rows in chance.permutation(len(frames)).reshape(-1, BATCH):
            yield torch.from_numpy(frames[rows])

    record(benchmark, f"{name}, later epochs", label, len(frames))
    batches = from_ram if "RAM" in label else loader.__iter__
    benchmark.pedantic(lambda: drain(batches()), rounds=20, warmup_rounds=2)


def test_opening_ten_thousand_stores(benchmark, tmp_path):
    arrays = {name: np.ones((4, 14), "f4") for name in ("state", "action", "wrench")}
    for number in range(10_000):
        write_group(tmp_path / f"episode_{number}.zarr", **arrays)
    benchmark.group = "Opening 10,000 stores of three arrays"
    benchmark.extra_info["label"] = "ZarrDataset"
    assert len(benchmark.pedantic(ZarrDataset, (tmp_path / "*.zarr",), rounds=1)) == 40_000
    shutil.rmtree(tmp_path)
