"""Cameras.

The pipeline makes float batches on the CPU from frames that are cut from a photograph, with added
noise. Its rival is a DataLoader that does the same to each sample in Pillow, with its best number
of persistent workers. With four cameras, each frame is resized to 128x128, cropped, jittered and
normalised, in batches of 32. Bare DALI is a hand-written pipeline with DALI's own draws and no
checks. From Zarr, every epoch opens the store and decodes it again. Rotation is bilinear for both.
"""

import ctypes
import io
import itertools
import platform
import random
import time
from contextlib import closing
from functools import cache, partial

import numpy as np
import psutil
import pytest
import torch
import zarr
from PIL import Image, ImageEnhance
from torch.utils.data import Dataset

import fastpipe
from benchmarks.workload import drain, in_alternate_rounds, record, seconds
from fastpipe.reference import IMAGENET_MEAN, IMAGENET_STD
from fastpipe.reference.scene import CAMERAS
from fastpipe.selfcheck.timing.naive import loader_with_workers
from fastpipe.selfcheck.workloads import wrappers
from fastpipe.selfcheck.workloads.wrappers import BATCH, CROP, FRAME_KINDS, JITTER, SIDE, in_batches
from fastpipe.support.cpus import usable_cores

MEAN, STD = np.float32(IMAGENET_MEAN), np.float32(IMAGENET_STD)
# A sample costs the DataLoader a whole chunk of each camera, so raw frames are stored two ways.
LONG_CHUNKS = "raw 128x128 in chunks of 100"
WORKERS = sorted({usable_cores() // 4, usable_cores(), usable_cores() * 3 // 2})

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def views(size, count):
    """Frames cut from a photograph, with sensor noise, so that they cost what real ones do."""
    from matplotlib.cbook import get_sample_data

    photograph, draws = Image.open(get_sample_data("grace_hopper.jpg")), np.random.default_rng(0)
    for left, top in draws.integers(0, (100, 300), (count, 2)).tolist():
        view = photograph.resize(size[::-1], box=(left, top, left + 400, top + 300))
        yield (np.array(view) + draws.integers(-3, 4, (*size, 3))).clip(0, 255).astype(np.uint8)


@cache
def recording(kind, count):
    return wrappers.recording(kind, views(FRAME_KINDS.get(kind, (SIDE, SIDE)), 64), count)


def samples_for(kind, full_size):
    return (64 if "640" in kind else 192) * (24 if full_size else 1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    @cache
    def write(kind, count):
        path = tmp_path_factory.mktemp("cameras") / "robot.zarr"
        group = zarr.open_group(path, mode="w", zarr_format=2)
        for name, rows in recording(kind, count).items():
            if isinstance(rows, list):
                array = group.create_array(
                    name,
                    shape=(count,),
                    chunks=(16,),
                    dtype=zarr.dtype.VariableLengthBytes(),
                    compressors=None,
                )
                array[:] = np.array(rows, object)
            else:
                lz4 = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0}
                chunks = (100 if kind == LONG_CHUNKS else 16, *rows.shape[1:])
                group.create_array(name, data=rows, chunks=chunks, compressors=lz4)
        return path

    return write


class PillowDataset(Dataset):
    """The same work for each sample, over arrays in memory or in Zarr."""

    def __init__(self, columns, draft):
        self.columns, self.draft = columns, draft

    def __len__(self):
        return self.columns["action"].shape[0]

    def __getitem__(self, index):
        sample = {name: rows[index : index + 1][0] for name, rows in self.columns.items()}
        for name, draws in zip(CAMERAS, torch.rand(len(CAMERAS), 5).tolist(), strict=True):
            sample[name] = self.transform(sample[name], draws)
        return sample

    def transform(self, frame, draws):
        if isinstance(frame, bytes):
            image = Image.open(io.BytesIO(frame))
            if self.draft:
                image.draft("RGB", (SIDE, SIDE))
        else:
            image = Image.fromarray(frame)
        if image.size != (SIDE, SIDE):
            image = image.resize((SIDE, SIDE), Image.BILINEAR)
        left, top = (int(draw * (SIDE - CROP + 1)) for draw in draws[:2])
        image = image.crop((left, top, left + CROP, top + CROP))
        enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        for enhancer, draw in zip(enhancers, draws[2:], strict=True):
            image = enhancer(image).enhance(1 + JITTER * (2 * draw - 1))
        return normalised(image)


def normalised(image):
    planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    planes -= 255 * MEAN[:, None, None]
    planes *= 1 / (255 * STD[:, None, None])
    return torch.from_numpy(planes)


def pipeline(loader, backend):
    if backend == "dali":
        pytest.importorskip("nvidia.dali")
    return wrappers.augmented(loader, backend, torch.device("cpu"))


def bare_dali(batches, kind):
    """What one would write by hand: DALI's own draws and colour operator, and no checks."""
    dali = pytest.importorskip("nvidia.dali")
    fn, encoded = dali.fn, "JPEG" in kind

    def camera(name):
        images = fn.external_source(name=name, no_copy=True, layout=None if encoded else "HWC")
        images = fn.decoders.image(images) if encoded else images
        images = fn.resize(images, size=[SIDE, SIDE]) if "640" in kind else images
        x, y = (fn.random.uniform(range=[0, 1]) for _ in range(2))
        images = fn.crop(images, crop=[CROP, CROP], crop_pos_x=x, crop_pos_y=y)
        b, c, s = (fn.random.uniform(range=[1 - JITTER, 1 + JITTER]) for _ in range(3))
        images = fn.color_twist(images, brightness=b, contrast=c, saturation=s)
        return fn.crop_mirror_normalize(images, mean=list(255 * MEAN), std=list(255 * STD))

    graph = dali.Pipeline(BATCH, usable_cores(), None, prefetch_queue_depth=1)
    with graph:
        graph.set_outputs(*map(camera, CAMERAS))

    def epoch():
        for batch in batches:
            inputs = {name: batch[name] for name in CAMERAS}
            if encoded:
                inputs = {k: [np.frombuffer(x, np.uint8) for x in v] for k, v in inputs.items()}
            results = [torch.from_dlpack(each.as_tensor()) for each in graph.run(**inputs)]
            yield dict(zip(CAMERAS, results, strict=True))

    return epoch


def check(epoch):
    assert {batch["cam3"].shape for batch in epoch()} == {(BATCH, 3, CROP, CROP)}


def quickest_loader(dataset, batch_size):
    """With the number of workers that gives the quickest epoch, once they have started."""

    def trial(loader):
        next(iter(loader))
        return seconds(partial(drain, loader))

    return min((loader_with_workers(dataset, batch_size, True, n) for n in WORKERS), key=trial)


def pillow(columns, kind):
    """A label and an epoch. draft() lets it decode large JPEG frames at a smaller scale too."""
    loader = quickest_loader(PillowDataset(columns, draft="640" in kind), BATCH)
    return (
        f"Pillow{' with draft()' * ('640' in kind)}, {loader.num_workers} workers",
        loader.__iter__,
    )


def measure(benchmark, group, samples, way, rival, **more):
    """The way and its rival are each a label and an epoch."""
    in_alternate_rounds(benchmark, partial(check, way[1]), {rival[0]: partial(check, rival[1])}, 3)
    record(benchmark, group, way[0], samples, **more)


@pytest.mark.parametrize("backend", ["torch", "dali"])
@pytest.mark.parametrize("kind", FRAME_KINDS)
def test_transform_alone(benchmark, full_size, kind, backend):
    """Four cameras, batch 32, with crop, jitter and normalisation."""
    samples = samples_for(kind, full_size)
    batches = in_batches(columns := recording(kind, samples))
    way = f"MultiCameraPipeline, {backend}", pipeline(batches, backend).__iter__
    rival = pillow(columns, kind) if backend == "torch" else ("bare DALI", bare_dali(batches, kind))
    measure(benchmark, f"Four cameras in memory, {kind}", samples, way, rival)


@pytest.mark.parametrize("kind", [*FRAME_KINDS, LONG_CHUNKS])
def test_from_zarr(benchmark, full_size, store, kind):
    """Each epoch is a first one: it opens the store, and decodes every chunk."""
    path = store(kind, samples := samples_for(kind, full_size))

    def epoch():
        return pipeline(fastpipe.ChunkLoader(path, BATCH, shuffle=True), "torch")

    rival = pillow(dict(zarr.open_group(path, mode="r").arrays()), kind)
    measure(benchmark, "Four cameras from Zarr", samples, (kind, epoch), rival, alone=True)


class TurnedInPillow(Dataset):
    """Preloaded images, each flipped both ways and turned at random."""

    def __init__(self, images, degrees):
        self.images, self.degrees = [Image.fromarray(image) for image in images], degrees

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_TOP_BOTTOM)
        if self.degrees:
            image = image.rotate(random.uniform(-self.degrees, self.degrees), Image.BILINEAR)
        else:
            image = image.rotate(90 * random.randrange(4))  # which it does by transposing
        return normalised(image), index


@pytest.mark.parametrize("degrees", [0, 30], ids=["rot90", "rotate"])
@pytest.mark.parametrize(("side", "count"), [(32, 16_384), (96, 4096)])
def test_flips_and_rotation(benchmark, side, count, degrees):
    images = np.resize(np.stack(list(views((side, side), 64))), (count, side, side, 3))
    rival = quickest_loader(TurnedInPillow(images, degrees), 256)
    preloaded = fastpipe.PreloadedLoader((images, np.arange(count)), 256, True, device="cpu")
    turns = {"rotate": degrees} if degrees else {"rot90": True}
    ours = fastpipe.MultiCameraPipeline(
        preloaded, 0, flip=True, vflip=True, mean=MEAN, std=STD, device="cpu", **turns
    )
    rivals = {f"Pillow, {rival.num_workers} workers": partial(drain, rival)}
    (ratio,) = in_alternate_rounds(benchmark, partial(drain, ours), rivals, rounds=3).values()
    label = f"{side}x{side}, {'rotate=30' if degrees else 'rot90'}"
    record(benchmark, "Flips and rotation of preloaded images, batch 256", label, count, alone=True)
    assert ratio >= 5


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc_trim")
@pytest.mark.parametrize("backend", ["torch", "dali"])
def test_memory_over_1000_batches(benchmark, full_size, backend):
    if not full_size:
        pytest.skip("takes a minute or more: pass --full-size")
    kind, resident, in_use = "JPEG 128x128", [], []
    source = itertools.cycle(in_batches(recording(kind, 256)))

    def consume():
        with closing(iter(pipeline(source, backend))) as batches:
            for number, _ in enumerate(itertools.islice(batches, 1101)):
                resident.append(resident_mib())
                if number in (100, 1100):
                    time.sleep(2)  # lets the work ahead fill up, which is not growth
                    ctypes.CDLL(None).malloc_trim(0)  # nor is free memory that glibc keeps
                    in_use.append(resident_mib())

    benchmark.pedantic(consume, rounds=1)
    growth, swing = in_use[1] - in_use[0], max(resident[200:]) - min(resident[200:])
    columns = {"Growth in use": f"{growth:+.0f} MiB", "Resident swings by": f"{swing:.0f} MiB"}
    record(
        benchmark, "Four cameras, memory over 1,000 batches", backend, timed=False, columns=columns
    )
    assert growth < 32  # one leaked frame in each batch would be more
