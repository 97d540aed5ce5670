"""One rank of the torchrun test: two epochs on every stage, then under each framework."""

import json
import sys
from pathlib import Path

import accelerate
import lightning
import torch

from tests.loaders.stages import STAGES, make_stage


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


def main(store, folder):
    loaders = {kind: make_stage(kind, store, 8, True) for kind in STAGES}  # before the group exists
    assert len(loaders["kept"]) == 10
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    result = {kind: train(model, loader, torch.Tensor.backward) for kind, loader in loaders.items()}
    result["weights"] = [parameter.tolist() for parameter in model.parameters()]

    accelerator = accelerate.Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    prepared = accelerator.prepare(torch.nn.Linear(1, 1), make_stage("streamed", store, 8, True))
    result["accelerate"] = train(*prepared, accelerator.backward)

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
