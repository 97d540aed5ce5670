"""One rank of the Hugging Face Trainer, with the subclass that the manual shows."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fastpipe

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text(encoding="utf-8")
(SUBCLASS,) = re.findall(r"^```py\n(class FastTrainer.*?)^```", PAGE, re.M | re.S)
exec(SUBCLASS, namespace := {"fastpipe": fastpipe, "transformers": transformers})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, number, image):
        self.seen.append(number.tolist())
        return {"loss": (self.weight * number / 75).square().mean(), "number": number}


def trainer(kind=namespace["FastTrainer"]):
    arguments = transformers.TrainingArguments(
        "run",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        num_train_epochs=3,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    return kind(Model(), arguments, train_dataset=fastpipe.ChunkDataset(sys.argv[1]))


class WithoutTheHook(namespace["FastTrainer"]):
    get_resumed_dataloader = transformers.Trainer.get_resumed_dataloader


result = {}
for checkpoint in (None, "run/checkpoint-4", "run/checkpoint-6"):
    run = trainer()
    run.train(checkpoint)
    result[str(checkpoint)] = {"seen": run.model.seen, "weight": run.model.weight.item()}
with pytest.raises(TypeError, match="get_resumed_dataloader"):
    trainer(WithoutTheHook).train("run/checkpoint-6")
Path(f"{os.environ['RANK']}.json").write_text(json.dumps(result))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
