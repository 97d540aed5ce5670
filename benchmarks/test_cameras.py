"""Four cameras, batch 32, with crop, jitter and normalisation, to float batches on the CPU."""

import ctypes
import io
import itertools
import platform
import time
from contextlib import closing
from functools import cache, partial

import numpy as np
import psutil
import pytest
import torch
import zarr
from PIL import Image, ImageEnhance
from torch.utils.data import DataLoader, Dataset

import fastpipe
from benchmarks.workload import in_alternate_rounds, record, seconds
from fastpipe.support.cpus import usable_cores

CAMERAS = ["cam0", "cam1", "cam2", "cam3"]
BATCH, SIDE, CROP, JITTER = 32, 128, 116, 0.2
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# A sample costs the DataLoader a whole chunk of each camera, so raw frames are stored two ways.
LONG_CHUNKS = "raw 128x128 in chunks of 100"
KINDS = ["raw 128x128", "JPEG 128x128", "JPEG 640x480"]
WORKERS = sorted({usable_cores() // 4, usable_cores(), usable_cores() * 3 // 2})

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@cache
def recording(kind, count):
    """Frames cut from a photograph, with sensor noise, so that they cost what real ones do."""
    from matplotlib.cbook import get_sample_data

    photograph = Image.open(get_sample_data("grace_hopper.jpg"))
    size = (640, 480) if "640" in kind else (SIDE, SIDE)
    random, frames = np.random.default_rng(0), []
    for left, top in random.integers(0, (100, 300), (64, 2)).tolist():
        view = photograph.resize(size, box=(left, top, left + 400, top + 300))
        noise = random.integers(-3, 4, (*view.size[::-1], 3))
        frame = (np.array(view) + noise).clip(0, 255).astype(np.uint8)
        if "JPEG" in kind:
            Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=85)
            frame = file.getvalue()
        frames.append(frame)
    columns = {name: [frames[i] for i in random.integers(0, 64, count)] for name in CAMERAS}
    columns = {name: rows if "JPEG" in kind else np.stack(rows) for name, rows in columns.items()}
    return {**columns, "action": random.random((count, 14), np.float32)}


def samples_for(kind, full_size):
    return (192 if "640" in kind or kind == LONG_CHUNKS else 384) * (8 if full_size else 1)


def in_batches(columns):
    return [
        {name: rows[start : start + BATCH] for name, rows in columns.items()}
        for start in range(0, len(columns["action"]), BATCH)
    ]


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
        planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        planes -= 255 * MEAN[:, None, None]
        planes *= 1 / (255 * STD[:, None, None])
        return torch.from_numpy(planes)


def pipeline(loader, kind, backend):
    if backend == "dali":
        pytest.importorskip("nvidia.dali")
    resize = SIDE if "640" in kind else None
    arguments = {"resize": resize, "crop": CROP, "jitter": JITTER, "mean": MEAN, "std": STD}
    return fastpipe.MultiCameraPipeline(loader, CAMERAS, backend=backend, device="cpu", **arguments)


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


def measure(benchmark, group, samples, way, rivals=()):
    """A way, like each rival, is a label and an epoch."""
    label, epoch = way
    runs = {name: partial(check, rival) for name, rival in rivals}
    in_alternate_rounds(benchmark, partial(check, epoch), runs, rounds=5 if rivals else 3)
    record(benchmark, group, label, samples)


@pytest.fixture(scope="module")
def best_pillow(store):
    """The DataLoader with the quickest number of workers."""

    def loader(columns, draft, workers):
        dataset = PillowDataset(columns, draft)
        return DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0)

    @cache
    def best_workers(*data):
        def trial(workers):
            epoch = loader(*inputs(*data), workers).__iter__
            return min(seconds(partial(check, epoch)) for _ in range(2))

        return min(WORKERS, key=trial)

    def inputs(kind, samples, from_zarr, draft):
        if from_zarr:
            return dict(zarr.open_group(store(kind, samples), mode="r").arrays()), draft
        return recording(kind, samples), draft

    def make(kind, samples, from_zarr, draft):
        workers = best_workers(kind, samples, from_zarr, draft)
        label = f"Pillow{' with draft()' * draft}, {workers} workers"
        return label, loader(*inputs(kind, samples, from_zarr, draft), workers).__iter__

    return make


def cases(*more):
    ways = ["pillow", "pillow draft", "torch", "dali", *more]
    return [(kind, way) for kind in KINDS for way in ways if "draft" not in way or "640" in kind]


@pytest.mark.parametrize(("kind", "way"), cases("bare dali"))
def test_transform_alone(benchmark, full_size, best_pillow, kind, way):
    group, samples = f"Four cameras in memory, {kind}", samples_for(kind, full_size)
    batches = in_batches(recording(kind, samples))
    rivals = []
    if "pillow" in way:
        chosen = best_pillow(kind, samples, False, "draft" in way)
    elif way == "bare dali":
        chosen = "bare DALI", bare_dali(batches, kind)
    else:
        chosen = f"MultiCameraPipeline, {way}", pipeline(batches, kind, way).__iter__
        if way == "dali":
            rivals = [("bare DALI", bare_dali(batches, kind))]
        else:
            drafts = [False, True] if "640" in kind else [False]
            rivals = [best_pillow(kind, samples, False, draft) for draft in drafts]
    measure(benchmark, group, samples, chosen, rivals)


@pytest.mark.parametrize(
    ("kind", "way"),
    cases("torch first") + [(LONG_CHUNKS, way) for way in ("pillow", "torch", "torch first")],
)
def test_from_zarr(benchmark, full_size, store, best_pillow, kind, way):
    group, samples = f"Four cameras from Zarr, {kind}", samples_for(kind, full_size)

    def make():
        loader = fastpipe.ZarrChunkLoader(store(kind, samples), BATCH, shuffle=True)
        return pipeline(loader, kind, way.split()[0])

    if "pillow" in way:
        chosen = best_pillow(kind, samples, True, "draft" in way)
    elif "first" in way:  # opens the store and decodes every chunk each time
        chosen = "MultiCameraPipeline, torch, first epoch", lambda: iter(make())
    else:
        chosen = f"MultiCameraPipeline, {way}, later epochs", make().__iter__
    paired = way == "torch first" and "raw" in kind
    rivals = [best_pillow(kind, samples, True, False)] if paired else []
    measure(benchmark, group, samples, chosen, rivals)


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc_trim")
@pytest.mark.parametrize("backend", ["torch", "dali"])
def test_memory_over_1000_batches(benchmark, backend):
    kind, resident, in_use = "JPEG 128x128", [], []
    source = itertools.cycle(in_batches(recording(kind, 256)))

    def consume():
        with closing(iter(pipeline(source, kind, backend))) as batches:
            for number, _ in enumerate(itertools.islice(batches, 1101)):
                resident.append(resident_mib())
                if number in (100, 1100):
                    time.sleep(2)  # lets the work ahead fill up, which is not growth
                    ctypes.CDLL(None).malloc_trim(0)  # nor is free memory that glibc keeps
                    in_use.append(resident_mib())

    benchmark.pedantic(consume, rounds=1)
    growth, swing = in_use[1] - in_use[0], max(resident[200:]) - min(resident[200:])
    columns = {"Growth in use": f"{growth:+.0f} MiB", "Resident swings by": f"{swing:.0f} MiB"}
    record(benchmark, "Four cameras, memory over 1,000 batches", backend, columns=columns)
    assert growth < 32  # one leaked frame in each batch would be more
