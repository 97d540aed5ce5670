"""Zips and image codecs.

The frames are those of the four-camera store.
"""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import imagecodecs.numcodecs as image_codecs
import numpy as np
import pytest

from benchmarks.workload import drain, in_alternate_rounds, record
from fastpipe import ChunkLoader
from fastpipe.reference import make_robot_store
from fastpipe.support.cpus import usable_cores
from tests.formats.helpers import read, write_v2, zip_folder

BATCH = 32
IMAGE_CODECS = {
    "JPEG 2000": image_codecs.Jpeg2k(level=50, numthreads=1),  # Diffusion Policy's settings
    "JPEG XL": image_codecs.Jpegxl(level=99, numthreads=1),  # UMI's
}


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
def test_zip(benchmark, zipped, epoch):
    """A zip's checksums are checked in the first epoch."""
    root, layout = zipped

    def make(kind):
        return ChunkLoader(root / kind, BATCH, True, memory="256MiB")

    kept = {kind: make(kind) for kind in ("folder", "zip")}

    def run(kind):
        drain(make(kind) if epoch == "first" else kept[kind])

    in_alternate_rounds(benchmark, partial(run, "zip"), {"folder": partial(run, "folder")}, 11)
    label = f"{layout}, {epoch} epoch"
    record(benchmark, "A zip against its folder", label, len(kept["zip"].dataset))


@pytest.fixture(scope="module", params=IMAGE_CODECS)
def images(request, tmp_path_factory, full_size):
    root = tmp_path_factory.mktemp("images")
    frames = read(make_robot_store(root / "scene", 4000 if full_size else 640), "data/cam0")
    codec = IMAGE_CODECS[request.param]
    write_v2(root / "camera", frames, (1, *frames.shape[1:]), codec)
    yield request.param, root / "camera", codec, frames
    shutil.rmtree(root)


def test_image_first_epoch(benchmark, images):
    name, path, codec, frames = images
    files, threads = sorted(path.glob("[0-9]*")), usable_cores()

    def decode(thread):
        out = np.empty_like(frames[0])
        for file in files[thread::threads]:
            codec.decode(file.read_bytes(), out=out)

    with ThreadPoolExecutor(threads) as pool:
        floor = {"decode floor": lambda: drain(pool.map(decode, range(threads)))}
        in_alternate_rounds(benchmark, lambda: drain(ChunkLoader(path, BATCH, True)), floor, 5)
    record(benchmark, "Image codecs, first epoch", name, len(frames))
