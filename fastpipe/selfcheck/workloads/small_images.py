"""A small ConvNet on grey 28x28 images, where the loader costs more than a GPU's step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from fastpipe.device import synchronize
from fastpipe.loaders.preloaded import PreloadedLoader
from fastpipe.selfcheck.timing.naive import loader_with_workers
from fastpipe.selfcheck.workloads import TimedRound
from fastpipe.support.cpus import usable_cores

# By label: the batch size, and a DataLoader's workers, or None for preloading.
SMALL_IMAGE_LOADERS = {
    "naive: DataLoader, batch 32": (32, 0),
    "preloaded, batch 32": (32, None),
    "tuned: one worker, batch 256": (256, 1),
    "tuned: a worker per core, batch 256": (256, min(usable_cores(), 16)),
    "preloaded, batch 256": (256, None),
}


class Digits(Dataset[tuple[torch.Tensor, int]]):
    """Does for each sample what ToTensor and Normalize do for MNIST."""

    def __init__(self, count: int) -> None:
        random = torch.Generator().manual_seed(0)
        self.images = torch.randint(256, (count, 28, 28), dtype=torch.uint8, generator=random)
        self.labels = torch.randint(10, (count,), generator=random)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = self.image(index).view(1, 28, 28).to(torch.float32).div(255)
        return pixels.sub_(0.1307).div_(0.3081), int(self.labels[index])

    def image(self, index: int) -> torch.Tensor:
        return self.images[index]


def epoch(loader: Any, device: torch.device, step: Callable[..., None] = lambda *_: None) -> int:
    """Gives each batch to `step`, on the device, and counts the samples."""
    samples, overlaps = 0, device.type == "cuda"
    for images, labels in loader:
        step(images.to(device, non_blocking=overlaps), labels.to(device, non_blocking=overlaps))
        samples += len(labels)
    synchronize(device)
    return samples


@contextmanager
def convnet_epochs(label: str, digits: Digits, device: torch.device) -> Iterator[TimedRound]:
    batch_size, workers = SMALL_IMAGE_LOADERS[label]
    if workers is None:
        loader = PreloadedLoader(digits, batch_size, True, device=device)
    else:
        loader = loader_with_workers(digits, batch_size, True, workers)
    model = nn.Sequential(
        *(nn.Conv2d(1, 10, 5, padding=2), nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(10, 40, 5, padding=1), nn.BatchNorm2d(40), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1440, 300), nn.ReLU(), nn.Linear(300, 300), nn.ReLU()),
        nn.Linear(300, 10),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    epoch([next(iter(loader))] * 3, device, step)
    yield lambda: epoch(loader, device, step)
