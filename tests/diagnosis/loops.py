"""A small training loop."""

import torch
from torch import nn

import fastpipe

BRIEF = 0.03


def batches(count=6, size=4):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(size, 8, generator=generator), torch.randn(size, 2, generator=generator))
        for _ in range(count)
    ]


class Training:
    def __init__(self, model=None, **optimizer_options):
        torch.manual_seed(0)
        self.model = model or nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 2)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **optimizer_options)

    def __call__(self, batch):
        inputs, targets = batch
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(inputs), targets).backward()
        self.optimizer.step()

    def diagnose(self, loader, step=None, **options):
        options = {"model": self.model, "optimizer": self.optimizer, "seconds": BRIEF, **options}
        return fastpipe.diagnose(loader, step or self, **options)


def diagnose(loader, step, **options):
    return fastpipe.diagnose(loader, step, **{"seconds": BRIEF, **options})
