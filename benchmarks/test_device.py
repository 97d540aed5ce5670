"""Preloading and prefetching.

These run on the accelerator if there is one. The images are grey, 28x28, with labels, and each
passes through Pillow as in torchvision's MNIST. There are 20,000 of them, or 60,000 with
`--full-size`. For the prefetcher's own cost, the batches are ready and the step is empty, so both
threads' work shows.
"""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workload import check_targets, drain, race, record, seconds
from fastpipe import GPUPrefetcher, PreloadedDataset, PreloadedLoader
from fastpipe.device import resolve_device, synchronize
from fastpipe.selfcheck.timing.naive import loader_with_workers
from fastpipe.selfcheck.workloads.small_images import (
    SMALL_IMAGE_LOADERS,
    Digits,
    convnet_epochs,
    epoch,
)
from fastpipe.selfcheck.workloads.wrappers import overlap
from fastpipe.support.cpus import usable_cores

IMAGES = 60_000
DEVICE = resolve_device()


class PillowDigits(Digits):
    """By way of Pillow, as in torchvision's MNIST."""

    def image(self, index):
        return torch.from_numpy(np.array(Image.fromarray(self.images[index].numpy())))


def measure(benchmark, group, label, run, rounds=3, **more):
    """`run` may return its number of samples."""
    samples = benchmark.pedantic(run, rounds=rounds)
    record(benchmark, f"{group}, on {DEVICE.type}", label, samples, **more)


@pytest.fixture(scope="module")
def digits(full_size):
    return PillowDigits(IMAGES if full_size else IMAGES // 3)


@pytest.fixture(scope="module")
def preloaded(digits):
    return PreloadedDataset(digits, DEVICE)


def tensor_dataset(preloaded):
    (everything,) = PreloadedLoader(preloaded, IMAGES)
    return TensorDataset(*(tensor.cpu() for tensor in everything))


LOADERS = {
    "DataLoader, per-sample transforms": lambda raw, ready: DataLoader(raw, 32, True),
    "the same, a worker per core": lambda raw, ready: loader_with_workers(
        raw, 32, True, usable_cores()
    ),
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
    measure(benchmark, "Small images, batch 32", label, lambda: epoch(loader, DEVICE), rounds)


@pytest.mark.parametrize("trains", [False, True])
def test_epochs_of_one_batch(benchmark, trains):
    x, y = torch.randn(150, 4, device=DEVICE), torch.randint(3, (150,), device=DEVICE)
    layers = torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = PreloadedLoader((x, y), len(x), True)

    def by_hand():
        order = torch.randperm(len(x), device=DEVICE)
        return [(x[order], y[order])]

    def run(batches):
        for _ in range(256):
            for inputs, labels in batches():
                if trains:
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                    optimizer.step()
        synchronize(DEVICE)

    contenders = {
        "randperm and indexing by hand": lambda: 256 * len(x) / seconds(lambda: run(by_hand)),
        "PreloadedLoader": lambda: 256 * len(x) / seconds(lambda: run(lambda: loader)),
    }
    title = f"Epochs of one batch of 150, {'training a tiny model' if trains else 'loading alone'}"
    rounds, (theirs, ours) = dict.fromkeys(contenders, 15), contenders
    rates = race(benchmark, f"{title}, on {DEVICE.type}", contenders, rounds, [ours])
    check_targets(rates, {(ours, theirs): 1 / 5})


@pytest.mark.parametrize("label", SMALL_IMAGE_LOADERS)
def test_convnet_epoch(benchmark, full_size, label):
    count = IMAGES if full_size or DEVICE.type == "cuda" else 2048
    with convnet_epochs(label, PillowDigits(count), DEVICE) as run:
        measure(benchmark, f"A ConvNet's epoch of {count:,} images", label, run)


@pytest.mark.parametrize("label", ["serially", "prefetched"])
def test_overlap(benchmark, label):
    with overlap(label == "prefetched", DEVICE, batches=50) as run:
        measure(benchmark, "50 batches, 5 ms to load and 5 ms a step", label, run)


@pytest.mark.parametrize("tensors", [2, 10])
def test_cost_per_batch(benchmark, tensors):
    """With nothing to hide it behind, the prefetcher's whole cost shows: both threads' work."""
    batches = [{key: torch.zeros(32, 8) for key in range(tensors)} for _ in range(3000)]

    def run():
        drain(GPUPrefetcher(batches, DEVICE))
        synchronize(DEVICE)

    measure(
        benchmark,
        "The prefetcher's own cost",
        f"{tensors} tensors a batch",
        run,
        rounds=5,
        alone=True,
    )
    each = benchmark.stats.stats.median / len(batches)
    benchmark.extra_info["columns"] = {"Per batch": f"{each * 1e6:.0f} µs"}
