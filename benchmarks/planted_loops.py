"""Loops with a planted bottleneck, on the CPU: those of `fastpipe selfcheck`, and more."""

from functools import wraps

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fastpipe.selfcheck.workloads.planted import (
    PLANTED,
    CostlySamples,
    PlantedLoop,
    layers,
    ready_batches,
    train,
)


class BusySamples(CostlySamples):
    """Each takes 40,000 turns of a Python loop to load."""

    def __getitem__(self, index):
        for _ in range(40_000):
            pass
        return super().__getitem__(index)


def on_the_cpu(plant):
    return wraps(plant)(lambda folder: plant(torch.device("cpu")))


def lightning_batch_of_two(folder):
    """Loading is about a tenth of the time, and Lightning's profiler would blame the optimiser."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

        def forward(self, inputs):
            return self.encoder(inputs).mean(1)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

    module = Module()
    loader = DataLoader(BusySamples((4, 16)), batch_size=2)
    module.plain_step = train(loader, module, torch.optim.AdamW).step  # for timing it by hand
    return PlantedLoop(loader, module, {"device": "cpu"})


def slow_repository(folder):
    """The same model as `fast_repository`, behind a dataset that works hard for each sample."""
    return train(DataLoader(BusySamples((512,)), batch_size=256), layers(512, 3))


def fast_repository(folder):
    return train(ready_batches(256, 512), layers(512, 3))


def slow_dataset_behind_a_deep_queue(folder):
    dataset = CostlySamples((32,), sleep=0.008)
    loader = DataLoader(dataset, batch_size=8, num_workers=4, prefetch_factor=8)
    return train(loader, layers(32, 12))


def slow_dataset_hidden_by_workers(folder):
    """Loading a batch takes about as long as a step, and two workers do it meanwhile."""
    loader = DataLoader(CostlySamples((1, 512), sleep=0.01), batch_size=2, num_workers=2)
    pool = nn.AdaptiveAvgPool2d((1, 10))
    model = nn.Sequential(nn.ReplicationPad2d((0, 0, 0, 255)), layers(512, 4), pool, nn.Flatten())
    return train(loader, model)


def workers_share_the_cores(folder):
    """Hidden too, but their large batches cost CPU time that the step could have used."""
    loader = DataLoader(CostlySamples((64, 512), sleep=0.003), batch_size=8, num_workers=2)
    return train(loader, nn.Sequential(layers(512, 4), nn.AdaptiveAvgPool2d((1, 10)), nn.Flatten()))


def workers_restart_every_epoch(folder):
    loader = DataLoader(CostlySamples((32,), length=32), batch_size=8, num_workers=2)
    return train(loader, layers(32, 6))


def collating_sample_by_sample(folder):
    dataset = TensorDataset(torch.randn(16_384, 8), torch.randint(10, (16_384,)))
    return train(DataLoader(dataset, batch_size=1024, shuffle=True), layers(8, 1))


def zarr_row_by_row(folder):
    import zarr

    class Rows(Dataset):
        def __init__(self):
            path = str(folder / "rows.zarr")
            self.rows = zarr.open(path, mode="w", shape=(4096, 256), chunks=(512, 256), dtype="f4")
            self.rows[:] = np.random.default_rng(0).random((4096, 256))

        def __len__(self):
            return self.rows.shape[0]

        def __getitem__(self, index):
            return self.rows[index], index % 10

    return train(DataLoader(Rows(), batch_size=8, shuffle=True), layers(256, 2))


def convolutions(folder):
    blocks = [part for _ in range(3) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return train(DataLoader(CostlySamples((32, 32, 32)), batch_size=16), model)


def frozen_encoder(folder):
    model = nn.Sequential(layers(1024, 3).requires_grad_(False), nn.Linear(10, 10))
    return train(ready_batches(256, 1024), model)


def python_loop_over_time(folder):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(16, 16)

        def forward(self, inputs):
            state = None
            for moment in inputs.unbind(1):
                state = self.cell(moment, state)
            return state

    return train(DataLoader(CostlySamples((40, 16)), batch_size=8), Recurrent())


VERDICTS = {
    **{on_the_cpu(plant): verdict for plant, verdict in PLANTED.items()},
    lightning_batch_of_two: "launch",
    python_loop_over_time: "launch",
    slow_repository: "loader",
    slow_dataset_behind_a_deep_queue: "loader",
    workers_restart_every_epoch: "loader",
    collating_sample_by_sample: "loader",
    zarr_row_by_row: "loader",
    fast_repository: "compute",
    slow_dataset_hidden_by_workers: "compute",
    workers_share_the_cores: "compute",
    convolutions: "compute",
    frozen_encoder: "compute",
}
