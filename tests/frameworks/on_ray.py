"""Two workers of Ray Train write down their batches. One is killed in the second epoch."""

import json
import os
import signal
import sys
import tempfile
from itertools import islice
from pathlib import Path

import pytest
import ray.train.torch
import torch

import fastpipe
from tests.loaders.stages import make_stage, numbers


def doubled(batch):
    return {**batch, "double": batch["number"] * 2}


def plain(batch):
    return {name: value.tolist() for name, value in batch.items()}


def train(settings):
    rank, folder = ray.train.get_context().get_world_rank(), Path(settings["folder"])
    with pytest.raises(TypeError, match="DistributedSampler"):
        unsharded = fastpipe.GPUPrefetcher(torch.utils.data.DataLoader(range(8)))
        ray.train.torch.prepare_data_loader(unsharded)

    own, inside = (make_stage("kept", settings["store"], 8, True) for _ in range(2))
    wrapped = fastpipe.GPUPrefetcher(ray.train.torch.prepare_data_loader(inside))
    assert numbers(islice(fastpipe.cycle(wrapped), 10)) == numbers(own) + numbers(own)

    loader = make_stage("whole stack", settings["store"], 8, True, transform=doubled)
    prepared, first_epoch = ray.train.torch.prepare_data_loader(loader), 0
    assert (len(prepared), len(prepared.dataset)) == (5, 75)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            state = json.loads(Path(saved, "loader.json").read_text())
        prepared.load_state_dict(state)
        first_epoch = state["epoch"]
    for epoch in range(first_epoch, 3):
        prepared.sampler.set_epoch(epoch)
        for batch in prepared:
            with open(folder / f"{rank}.jsonl", "a") as log:
                print(json.dumps(plain(batch)), file=log)
            state = loader.state_dict()
            if (epoch, state["batches"]) == (1, 2):
                with tempfile.TemporaryDirectory() as saved:
                    Path(saved, "loader.json").write_text(json.dumps(state))
                    ray.train.report({}, ray.train.Checkpoint.from_directory(saved))
                assert ray.train.get_all_reported_checkpoints()
                torch.distributed.barrier()
                if rank == 1:
                    (folder / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.barrier()


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"store": sys.argv[1], "folder": os.getcwd()},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=os.getcwd(), failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()
