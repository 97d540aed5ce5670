"""Training loops that are built to have one known bottleneck, for testing `diagnose`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

_HOST = torch.device("cpu")


@dataclass
class PlantedLoop:
    loader: Any
    step: Any
    arguments: dict[str, Any] = field(default_factory=dict)  # for diagnose


class CostlySamples(Dataset[tuple[torch.Tensor, int]]):
    """Random samples that take `sleep` seconds to load."""

    def __init__(self, shape: tuple[int, ...], length: int = 100_000, sleep: float = 0) -> None:
        self.values = torch.randn(64, *shape)
        self.length, self.sleep = length, sleep

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.sleep:
            time.sleep(self.sleep)
        return self.values[index % 64], index % 10


def layers(width: int, depth: int) -> nn.Module:
    blocks = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Linear(width, 10))


def train(
    loader: Any, model: Any, optimizer_class: Any = torch.optim.SGD, device: torch.device = _HOST
) -> PlantedLoop:
    model.to(device)
    optimizer = optimizer_class([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def step(batch: tuple[torch.Tensor, torch.Tensor]) -> float:
        inputs, labels = batch if device == _HOST else (part.to(device) for part in batch)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return PlantedLoop(loader, step, {"model": model, "optimizer": optimizer})


def ready_batches(size: int, *shape: int, count: int = 8) -> list[tuple[torch.Tensor, ...]]:
    return [(torch.randn(size, *shape), torch.randint(10, (size,))) for _ in range(count)]


def slow_dataset(device: torch.device) -> PlantedLoop:
    loader = DataLoader(CostlySamples((32,), sleep=0.001), batch_size=8)
    return train(loader, layers(32, 6), device=device)


def slow_dataset_behind_workers(device: torch.device) -> PlantedLoop:
    loader = DataLoader(CostlySamples((32,), sleep=0.005), batch_size=8, num_workers=2)
    return train(loader, layers(32, 12), device=device)


def tiny_model(device: torch.device) -> PlantedLoop:
    """Starting its operations takes longer than running them."""
    loader = DataLoader(CostlySamples((8,)), batch_size=4)
    return train(loader, layers(8, 6), torch.optim.Adam, device)


def large_matrix_products(device: torch.device) -> PlantedLoop:
    if device == _HOST:
        return train(ready_batches(512, 1024), layers(1024, 1))
    model = nn.Sequential(nn.Linear(16, 4096), layers(4096, 4))  # narrow input: a short copy
    return train(ready_batches(4096, 16), model, device=device)


def large_batches(device: torch.device) -> PlantedLoop:
    """256 MiB from pageable memory, for a model that takes little more than their mean."""
    pool = nn.AdaptiveAvgPool2d((1, 10))
    loader = ready_batches(1024, 1, 64, 1024, count=2)
    return train(loader, nn.Sequential(pool, nn.Flatten(), layers(10, 0)), device=device)


def compiled_kernels(device: torch.device) -> PlantedLoop:
    """Nearly all of its time is in kernels that the compiler wrote."""
    norms = [part for _ in range(8) for part in (nn.LayerNorm(2048), nn.GELU())]
    model = nn.Sequential(nn.Linear(4, 2048), *norms, layers(2048, 0))
    return train(ready_batches(16_384, 4), torch.compile(model), device=device)


Plant = Callable[[torch.device], PlantedLoop]
PLANTED: dict[Plant, str] = {
    slow_dataset: "loader",
    slow_dataset_behind_workers: "loader",
    tiny_model: "launch",
    large_matrix_products: "compute",
}
PLANTED_ON_CUDA: dict[Plant, str] = {large_batches: "copy", compiled_kernels: "compute"}
