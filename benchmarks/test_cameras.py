"""Cameras.

The pipeline makes float batches on the CPU from frames that are cut from a photograph, with added
noise. Its rival is a DataLoader that does the same to each sample in Pillow, with its best number
of persistent workers. With four cameras, each frame is resized to 128x128, cropped, jittered and
normalised, in batches of 32. Bare DALI is a hand-written pipeline with DALI's own draws and no
checks. Rotation is bilinear for both.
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
BLACK, GAIN = (255 * MEAN)[:, None, None], (1 / (255 * STD))[:, None, None]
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
    return wrappers.recording(kind, views(FRAME_KINDS[kind], 64), count)


def samples_for(kind, full_size):
    return (96 if "640" in kind else 384) * (12 if full_size else 1)


class PillowDataset(Dataset):
    """The same work for each sample."""

    def __init__(self, columns, draft):
        self.columns, self.draft = columns, draft

    def __len__(self):
        return self.columns["action"].shape[0]

    def __getitem__(self, index):
        sample = {name: rows[index] for name, rows in self.columns.items()}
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
    planes -= BLACK
    planes *= GAIN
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


@pytest.mark.parametrize("kind", FRAME_KINDS)
def test_four_cameras(benchmark, full_size, kind):
    columns = recording(kind, samples := samples_for(kind, full_size))
    draft = "640" in kind  # lets Pillow decode large JPEG frames at a smaller scale too
    loader = quickest_loader(PillowDataset(columns, draft), BATCH)
    label = f"Pillow{' with draft()' * draft}, {loader.num_workers} workers"
    ours = partial(check, pipeline(in_batches(columns), "torch").__iter__)
    in_alternate_rounds(benchmark, ours, {label: partial(check, loader.__iter__)}, rounds=5)
    record(benchmark, "Four cameras", kind, samples)


@pytest.mark.parametrize("kind", ["raw 128x128", "JPEG 128x128"])
def test_dali_backend(benchmark, full_size, kind):
    batches = in_batches(recording(kind, samples := samples_for(kind, full_size)))
    ours = partial(check, pipeline(batches, "dali").__iter__)
    rivals = {"bare DALI": partial(check, bare_dali(batches, kind))}
    (ratio,) = in_alternate_rounds(benchmark, ours, rivals, rounds=9).values()
    record(benchmark, "The same with the DALI backend, on the CPU", kind, samples)
    assert ratio >= 0.9 or "JPEG" in kind


class AugmentedInPillow(Dataset):
    """Preloaded images, with those of the pipeline's arguments that `SMALL_IMAGES` uses."""

    def __init__(self, images, padding=0, vflip=False, rot90=False, rotate=0):
        self.images = [Image.fromarray(image) for image in images]
        self.padding, self.vflip, self.rot90, self.rotate = padding, vflip, rot90, rotate

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if most := self.padding:  # a crop that reaches outside is padded with black
            left, top = random.randint(-most, most), random.randint(-most, most)
            image = image.crop((left, top, left + image.width, top + image.height))
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        if self.vflip and random.random() < 0.5:
            image = image.transpose(Image.FLIP_TOP_BOTTOM)
        if self.rotate:
            image = image.rotate(random.uniform(-self.rotate, self.rotate), Image.BILINEAR)
        if self.rot90:
            image = image.rotate(90 * random.randrange(4))  # which it does by transposing
        return normalised(image), index


# Each case's side, number of images, batch size, arguments and least speed-up.
SMALL_IMAGES = {
    "32x32, padded crop, batch 8": (32, 8192, 8, {"padding": 4}, 3),
    "32x32, rotate=30, batch 256": (32, 8192, 256, {"vflip": True, "rotate": 30}, 5),
    "96x96, rot90, batch 256": (96, 4096, 256, {"vflip": True, "rot90": True}, 5),
    "96x96, rotate=30, batch 256": (96, 4096, 256, {"vflip": True, "rotate": 30}, 5),
}


@pytest.mark.parametrize("case", SMALL_IMAGES)
def test_small_images(benchmark, case):
    side, count, batch, arguments, least = SMALL_IMAGES[case]
    images = np.resize(np.stack(list(views((side, side), 64))), (count, side, side, 3))
    rival = quickest_loader(AugmentedInPillow(images, **arguments), batch)
    preloaded = fastpipe.PreloadedLoader((images, np.arange(count)), batch, True, device="cpu")
    ours = fastpipe.MultiCameraPipeline(
        preloaded, 0, flip=True, mean=MEAN, std=STD, device="cpu", **arguments
    )
    rivals = {f"Pillow, {rival.num_workers} workers": partial(drain, rival)}
    rounds = 11 if batch == 8 else 5
    (ratio,) = in_alternate_rounds(benchmark, partial(drain, ours), rivals, rounds).values()
    record(benchmark, "Preloaded images, with flips", case, count)
    assert ratio >= least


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
