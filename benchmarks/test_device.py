"""Preloading and prefetching, on the accelerator if there is one.

The image workload is 60,000 grey 28x28 images with labels. Training uses a tenth of them, unless
`--full-size` is given.
"""

import statistics
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from fastpipe import GPUPrefetcher, PreloadedDataset, PreloadedLoader
from fastpipe.device import move_blocking, resolve_device
from fastpipe.support.cpus import usable_cores

IMAGES = 60_000
DEVICE = resolve_device()


class Digits(Dataset):
    """Does per sample what torchvision's MNIST does with ToTensor and Normalize."""

    def __init__(self):
        random = torch.Generator().manual_seed(0)
        self.images = torch.randint(256, (IMAGES, 28, 28), dtype=torch.uint8, generator=random)
        self.labels = torch.randint(10, (IMAGES,), generator=random)

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        image = Image.fromarray(self.images[index].numpy())
        pixels = torch.from_numpy(np.array(image)).view(1, 28, 28).to(torch.float32).div(255)
        return pixels.sub_(0.1307).div_(0.3081), int(self.labels[index])


def convnet():
    model = nn.Sequential(
        *(nn.Conv2d(1, 10, 5, padding=2), nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(10, 40, 5, padding=1), nn.BatchNorm2d(40), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1440, 300), nn.ReLU(), nn.Linear(300, 300), nn.ReLU()),
        nn.Linear(300, 10),
    )
    assert sum(parameter.numel() for parameter in model.parameters()) == 536_010
    return model.to(DEVICE)


def synchronize():
    if DEVICE.type != "cpu":
        getattr(torch, DEVICE.type).synchronize()


def epoch(loader, step=lambda images, labels: None):
    for images, labels in loader:
        step(images.to(DEVICE, non_blocking=DEVICE.type == "cuda"), labels.to(DEVICE))
    synchronize()


def with_workers(dataset, batch_size, workers):
    pin = DEVICE.type == "cuda"
    return DataLoader(
        dataset, batch_size, True, num_workers=workers, persistent_workers=True, pin_memory=pin
    )


def measure(benchmark, group, label, run, samples=None, rounds=3):
    benchmark.group = f"{group}, on {DEVICE.type}"
    benchmark.extra_info["label"] = label
    if samples:
        benchmark.extra_info["samples"] = samples
    benchmark.pedantic(run, rounds=rounds)


@pytest.fixture(scope="module")
def digits():
    return Digits()


@pytest.fixture(scope="module")
def preloaded(digits):
    return PreloadedDataset(digits, DEVICE)


def tensor_dataset(preloaded):
    (everything,) = PreloadedLoader(preloaded, IMAGES)
    return TensorDataset(*(tensor.cpu() for tensor in everything))


LOADERS = {
    "DataLoader, per-sample transforms": lambda raw, ready: DataLoader(raw, 32, True),
    "the same, a worker per core": lambda raw, ready: with_workers(raw, 32, usable_cores()),
    "DataLoader over a TensorDataset": lambda raw, ready: DataLoader(
        tensor_dataset(ready), 32, True
    ),
    "PreloadedLoader": lambda raw, ready: PreloadedLoader(ready, 32, True),
}


@pytest.mark.parametrize("label", LOADERS)
def test_loading(benchmark, digits, preloaded, label):
    loader = LOADERS[label](digits, preloaded)
    next(iter(loader))
    rounds = 15 if label == "PreloadedLoader" else 3
    measure(benchmark, "Small images, batch 32", label, lambda: epoch(loader), IMAGES, rounds)


@pytest.mark.parametrize("workers", sorted({0, usable_cores()}))
def test_preloading_itself(benchmark, digits, workers):
    def run():
        PreloadedDataset(digits, DEVICE, num_workers=workers)

    measure(benchmark, "Preloading small images", f"num_workers={workers}", run, IMAGES, rounds=1)


TRAINING = {
    "naive: DataLoader, batch 32": lambda raw, ready: DataLoader(raw, 32, True),
    "preloaded, batch 32": lambda raw, ready: PreloadedLoader(ready, 32, True),
    "tuned: one worker, batch 256": lambda raw, ready: with_workers(raw, 256, 1),
    "tuned: a worker per core, batch 256": lambda raw, ready: with_workers(
        raw, 256, usable_cores()
    ),
    "preloaded, batch 256": lambda raw, ready: PreloadedLoader(ready, 256, True),
}


@pytest.mark.parametrize("label", TRAINING)
def test_convnet_epoch(benchmark, digits, preloaded, full_size, label):
    part = range(IMAGES if full_size else IMAGES // 10)
    loader = TRAINING[label](Subset(digits, part), Subset(preloaded, part))
    model = convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(images, labels):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    epoch([next(iter(loader))] * 5, step)
    group = f"A ConvNet's epoch of {len(part):,} images"
    measure(benchmark, group, label, lambda: epoch(loader, step), len(part), 1 if full_size else 3)


def serially(batches):
    return (move_blocking(batch, DEVICE) for batch in batches)


def prefetched(batches):
    return GPUPrefetcher(batches, DEVICE)


@pytest.mark.parametrize("wrap", [serially, prefetched])
def test_overlap(benchmark, wrap):
    """Loading and the step both wait without the GIL, as decoding and kernels do."""
    batch = (torch.zeros(32, 1, 28, 28), torch.zeros(32))

    def slow_loader():
        for _ in range(100):
            time.sleep(0.005)
            yield batch

    def run():
        epoch(wrap(slow_loader()), lambda images, labels: time.sleep(0.005))

    measure(benchmark, "100 batches, 5 ms to load and 5 ms a step", wrap.__name__, run, rounds=5)


@pytest.mark.parametrize("tensors", [2, 10])
def test_cost_per_batch(benchmark, tensors):
    """With nothing to hide it behind, the prefetcher's whole cost shows: both threads' work."""
    batches = [{key: torch.zeros(32, 8) for key in range(tensors)} for _ in range(5000)]
    seconds = []

    def run():
        start = time.perf_counter()
        for _ in prefetched(batches):
            pass
        synchronize()
        seconds.append(time.perf_counter() - start)

    measure(benchmark, "The prefetcher's own cost", f"{tensors} tensors a batch", run, rounds=7)
    each = statistics.median(seconds) / len(batches)
    benchmark.extra_info["columns"] = {"Per batch": f"{each * 1e6:.0f} µs"}
