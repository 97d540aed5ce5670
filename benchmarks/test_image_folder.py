"""A folder of images.

Small JPEG files are read as they are, by a DataLoader, and then from the store that `to_zarr`
writes. All batches are shuffled, and hold 64 uint8 images.
"""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate

from benchmarks.workload import drain
from fastpipe import ChunkDataset, ChunkLoader, PreloadedLoader, to_zarr
from fastpipe.reference.scene import Scene
from fastpipe.selfcheck.timing.naive import best_worker_count, loader_with_workers

SIDE, BATCH, CLASSES = 96, 64, 10
FILES, FULL_FILES = 5000, 200_000
STREAMED_SHARE = 2**31 / (FULL_FILES * SIDE * SIDE * 3)  # what the default memory holds of those


class ImageFolder(Dataset):
    """One folder for each class, as in torchvision."""

    def __init__(self, root):
        self.files = [(str(file), int(file.parent.name)) for file in sorted(root.glob("*/*.jpg"))]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file, label = self.files[index]
        with Image.open(file) as image:
            return torch.from_numpy(np.array(image.convert("RGB"))), label


@pytest.fixture(scope="module")
def images(store_folder, full_size):
    count = FULL_FILES if full_size else FILES
    root = store_folder / f"images-{count}"
    if not (root / "done").exists():
        scene = Scene(count, (SIDE, SIDE), episode_frames=200, seed=0)
        for label in range(CLASSES):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            for index in range(label, count, CLASSES):
                (frame,) = scene.render(label % 4, index, index + 1)
                Image.fromarray(frame).save(root / f"{label}/{index}.jpg", quality=90)
        (root / "done").touch()
    return ImageFolder(root)


@pytest.fixture(scope="module")
def written(images, store_folder):
    path = store_folder / f"images-{len(images)}.zarr"
    dataset = ChunkDataset(path) if path.exists() else to_zarr(images, path, num_workers=2)
    expected = default_collate([images[index] for index in range(BATCH)])
    torch.testing.assert_close(next(iter(ChunkLoader(dataset, BATCH))), expected)
    return dataset


@pytest.fixture
def time_epochs(benchmark, images):
    def run(label, epoch, rounds, warm=False):
        benchmark.group = "A folder of 96x96 JPEG files"
        benchmark.extra_info.update(label=label, samples=len(images))
        benchmark.pedantic(epoch, rounds=rounds, warmup_rounds=int(warm))

    return run


def test_no_workers(time_epochs, images):
    loader = loader_with_workers(images, BATCH, True, workers=0)
    time_epochs("DataLoader, no workers", lambda: drain(loader), rounds=3)


def test_best_worker_count(time_epochs, images):
    loader = loader_with_workers(images, BATCH, True, best_worker_count(images, BATCH, True))
    time_epochs("DataLoader, best worker count", lambda: drain(loader), rounds=3)


def test_writing(time_epochs, images, tmp_path):
    time_epochs("to_zarr itself, once, no workers", lambda: to_zarr(images, tmp_path / "out"), 1)


def test_streamed(time_epochs, written):
    memory = int(STREAMED_SHARE * len(written) * SIDE * SIDE * 3)
    loader = ChunkLoader(written, BATCH, shuffle=True, memory=memory)
    label = f"ChunkLoader, memory for {STREAMED_SHARE:.0%} of the data"
    time_epochs(label, lambda: drain(loader), rounds=5)


def test_first_epoch(time_epochs, written, full_size):
    def epoch():
        drain(ChunkLoader(written, BATCH, shuffle=True, memory="8GiB"))

    time_epochs("ChunkLoader, data fits: first epoch", epoch, rounds=1 if full_size else 5)


def test_later_epochs(time_epochs, written):
    loader = ChunkLoader(written, BATCH, shuffle=True, memory="8GiB")
    time_epochs("ChunkLoader, data fits: later epochs", lambda: drain(loader), 5, warm=True)


def test_preloaded(time_epochs, written):
    loader = PreloadedLoader(written, BATCH, shuffle=True)
    time_epochs("PreloadedLoader", lambda: drain(loader), rounds=5)
