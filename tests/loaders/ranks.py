"""One rank of the torchrun test: two epochs on every stage, then under each framework."""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from fastpipe import FastpipeWarning, GPUPrefetcher
from tests.loaders.stages import STAGES, make_stage, numbers


def loss_of(model, batch):
    return model(batch["number"].float()[:, None] / 100).square().mean()


def train(model, loader, backward):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            backward(loss_of(model, batch))  # hangs unless the ranks take equal steps
            optimizer.step()
            seen += batch["number"].tolist()
    return seen


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch, _):
        self.seen += batch["number"].tolist()
        return loss_of(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def is_refused(loader):
    """Whichever rank comes second refuses."""
    try:
        list(loader)
    except ValueError as error:
        return "same samples" in str(error)
    return False


def under_accelerate(accelerator, store):
    result = {}
    for shuffle in (False, True):
        loader = accelerator.prepare(make_stage("prefetched", store, 8, shuffle))
        gathered = [accelerator.gather_for_metrics(batch["number"]) for batch in loader]
        result[f"gathered, shuffle={shuffle}"] = torch.cat(gathered).tolist()
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
    prepared = accelerator.prepare(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer))
    with pytest.warns(FastpipeWarning, match="scheduler 2 times"):
        next(iter(make_stage("kept", store, 8, True)))
    del prepared
    accelerator.free_memory()
    return result


def main(store, folder):
    loaders = {kind: make_stage(kind, store, 8, True) for kind in STAGES}  # before the group exists
    assert len(loaders["kept"]) == 10
    torch.manual_seed(int(os.environ["RANK"]))
    early = make_stage("streamed", store, 8, True, seed=None)
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    result = {kind: train(model, loader, torch.Tensor.backward) for kind, loader in loaders.items()}
    result["weights"] = [parameter.tolist() for parameter in model.parameters()]
    result["drawn before the group"] = numbers(early)
    late = make_stage("preloaded", store, 8, True, seed=None)
    if torch.distributed.get_rank() == 0:
        with late.keeping_position():
            next(iter(late))  # must not wait for the other rank
    result["drawn in the group"] = numbers(late)
    drawn = make_stage("cameras", store, 8, True, seed=None).state_dict()
    result["seeds"] = [drawn["fingerprint"]["seed"], drawn["augmentation"][0]["seed"]]
    result["uneven"] = numbers(make_stage("kept", store, 8, False, even=False))

    accelerator = accelerate.Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    prepared = accelerator.prepare(torch.nn.Linear(1, 1), make_stage("streamed", store, 8, True))
    result["accelerate"] = train(*prepared, accelerator.backward)

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    loader = make_stage("prefetched", store, 8, True)
    result["fabric"] = train(fabric.setup(torch.nn.Linear(1, 1)), loader, fabric.backward)

    data = range(8)
    foreign = {
        "bare": DataLoader(data, 2),
        "batched": DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 2, False)),
        "sharded": DataLoader(data, 2, sampler=DistributedSampler(data)),
        "accelerate": accelerator.prepare(DataLoader(data, 2)),
        "fabric": fabric.setup_dataloaders(DataLoader(data, 2)),
    }
    result["refused"] = [name for name, it in foreign.items() if is_refused(GPUPrefetcher(it))]
    result |= under_accelerate(accelerator, store)

    module = Module()
    lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, make_stage("whole stack", store, 8, True))
    result["lightning"] = module.seen
    Path(folder, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
