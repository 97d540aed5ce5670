"""A folder of images.

Every loader reads the files where they lie, from the page cache, and gives shuffled batches of 64
normalised float32 images on the CPU. The DataLoader makes the Pillow calls of torchvision's
transforms. It, SPDL and DALI each have their best count of workers or threads. With `decoded_dir`,
`memory` holds a third of the pixels, and the epoch that fills the folder is not timed.

The photographs are synthetic, with the spectrum of natural scenes and ImageNet's mix of sizes. They
are JPEG files of 77 kB on average, and get a random resized crop to 224 and a flip. The tiles are
uncompressed, and get both flips and a rotation, which is bilinear only in fastpipe.
"""

import os
import subprocess
import sys
import warnings
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from benchmarks.peers import contender
from benchmarks.workload import check_targets, race
from fastpipe.support.cpus import usable_cores

CLASSES, PHOTOGRAPHS, TILES, TILE = 10, 2048, 8192, 96
# (width, height), and how many in 20 have it.
SIZES = {(500, 375): 8, (500, 333): 4, (375, 500): 3, (333, 500): 1, (300, 225): 1, (640, 480): 2}
SIZES |= {(1024, 768): 1}
BEST, ALONE = "DataLoader, best worker count", "DataLoader, no workers"
SPDL, DALI = "SPDL", "DALI on the CPU"
IN_PLACE, DECODED = "ImageFiles", "ImageFiles with resize and decoded_dir"


def scenery(side=2048):
    """Amplitude falls with frequency, and colour varies less finely than brightness."""
    random = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 2 / side
    planes = []
    for slope, spread in [(1.42, 55), (1.6, 15), (1.6, 15)]:
        plane = np.fft.irfft2(np.fft.rfft2(random.normal(size=(side, side))) / frequency**slope)
        planes.append(128 + spread * (plane - plane.mean()) / plane.std())
    pixels = np.stack(planes, -1).clip(0, 255).astype(np.uint8)
    return Image.frombytes("YCbCr", (side, side), pixels.tobytes()).convert("RGB")


def write_folder(root, sizes, suffix, **options):
    if not (done := root.with_suffix(".done")).exists():
        whole, random = scenery(), np.random.default_rng(1)
        for number, (width, height) in enumerate(sizes):
            left, top = random.integers(whole.width - width), random.integers(whole.height - height)
            (folder := root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
            image = whole.crop((left, top, left + width, top + height))
            image.save(folder / f"{number}{suffix}", **options)
        done.touch()
    return str(root)


@pytest.fixture(scope="module")
def scale(full_size):
    return 25 if full_size else 1


def absent_rivals():
    """By label, what each lacks."""
    absent = {} if find_spec("nvidia.dali") else {DALI: "it is not installed"}
    code = "import spdl.io.utils as it; it.get_ffmpeg_versions()"
    if not find_spec("spdl"):
        absent[SPDL] = "it is not installed"
    elif subprocess.run([sys.executable, "-c", code], capture_output=True).returncode:
        absent[SPDL] = "its decoder did not find FFmpeg's shared libraries"
    return absent


def run(benchmark, title, loaders):
    with ExitStack() as stack:
        contenders = {
            label: stack.enter_context(contender("image_files", settings))
            for label, settings in loaders.items()
        }
        return race(benchmark, title, contenders, dict.fromkeys(contenders, 3), (IN_PLACE, DECODED))


def test_photographs(benchmark, store_folder, tmp_path, scale):
    count, cores = PHOTOGRAPHS * scale, usable_cores()
    mix = [size for size, share in SIZES.items() for _ in range(share)]
    sizes = [mix[at] for at in np.random.default_rng(2).integers(len(mix), size=count)]
    folder = write_folder(store_folder / f"photographs-{count}", sizes, ".jpg", quality=90)
    stored = sum(entry.stat().st_size for at in os.scandir(folder) for entry in os.scandir(at))
    assert stored / count == pytest.approx(77_000, rel=0.05)
    absent, everyone = absent_rivals(), {BEST: "pillow", SPDL: "spdl", DALI: "dali"}
    rivals = {label: name for label, name in everyone.items() if label not in absent}
    counts = [cores, 2 * cores]
    loaders = {
        it: {"name": name, "folder": folder, "counts": counts} for it, name in rivals.items()
    }
    loaders[IN_PLACE] = {"name": "fastpipe", "folder": folder}
    decoded = {"resize": 256, "memory": count * 256**2, "decoded_dir": str(tmp_path)}
    loaders[DECODED] = loaders[IN_PLACE] | decoded
    rates = run(benchmark, "JPEG photographs of mixed sizes", loaders)
    if note := " ".join(f"{label} was not run: {why}." for label, why in absent.items()):
        benchmark.extra_info["rows"][0]["note"] = note
        warnings.warn(note, stacklevel=1)
    targets = {(IN_PLACE, rival): 1 for rival in rivals}
    check_targets(rates, targets | {(IN_PLACE, BEST): 1.7, (DECODED, BEST): 5})


def test_tiles(benchmark, store_folder, tmp_path, scale):
    count, cores = TILES * scale, usable_cores()
    folder = write_folder(store_folder / f"tiles-{count}", [(TILE, TILE)] * count, ".tif")
    tiles = {"folder": folder, "are_tiles": True}
    decoded = {"resize": TILE, "memory": count * TILE**2, "decoded_dir": str(tmp_path)}
    loaders = {
        BEST: tiles | {"name": "pillow", "counts": [cores, 2 * cores]},
        ALONE: tiles | {"name": "pillow", "counts": [0]},
        DECODED: tiles | {"name": "fastpipe"} | decoded,
    }
    rates = run(benchmark, "96x96 TIFF tiles", loaders)
    check_targets(rates, {(DECODED, BEST): 6, (DECODED, ALONE): 10})
