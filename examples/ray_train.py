"""The reference policy on Ray Train. A worker that dies starts again from the last checkpoint.

    python examples/ray_train.py [STORE] [--workers 2] [--gpu] [--storage FOLDER]

On several machines, give a store and a storage that they all reach, such as s3:// addresses.
Without a store, it writes a small synthetic one to the current folder.
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch

import fastpipe
from fastpipe.reference import DiTPolicy, TrainingStep, make_robot_store

SMALL = {"encoder_width": 8, "camera_features": 32, "width": 64, "layers": 2, "heads": 2}


def train(settings: dict) -> None:
    dataset = fastpipe.ChunkDataset(settings["store"], windows={"action": range(50)}, pad=True)
    normalize = fastpipe.Normalize(dataset.stats(["state", "action"]), "minmax")
    loader = fastpipe.ChunkLoader(dataset, 16, shuffle=True, transform=normalize)
    loader = ray.train.torch.prepare_data_loader(loader)
    policy = DiTPolicy(**({} if settings["gpu"] else SMALL)).to(ray.train.torch.get_device())
    step = TrainingStep(policy, learning_rate=1e-3)  # which wraps the policy in DDP
    parts, done = {"policy": policy, "optimizer": step.optimizer, "loader": loader}, 0

    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["steps"]

    steps = range(done + 1, settings["steps"] + 1)
    for number, batch in zip(steps, fastpipe.cycle(loader), strict=False):
        loss = step(batch)
        if number % settings["save_every"] == 0 or number == settings["steps"]:
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = None
                if ray.train.get_context().get_world_rank() == 0:  # its state serves every rank
                    saved = {name: part.state_dict() for name, part in parts.items()}
                    torch.save({**saved, "steps": number}, Path(folder, "state.pt"))
                    checkpoint = ray.train.Checkpoint.from_directory(folder)
                ray.train.report({"steps": number, "loss": loss.item()}, checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="a GPU each, and the full-size policy")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--storage", default=str(Path("ray_results").absolute()))
    settings = vars(parser.parse_args())
    if settings["store"] is None:
        store = Path("robot.zarr").absolute()
        settings["store"] = str(make_robot_store(store, 600, image_size=32, episode_frames=60))
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config=settings,
        scaling_config=ray.train.ScalingConfig(
            num_workers=settings["workers"], use_gpu=settings["gpu"]
        ),
        run_config=ray.train.RunConfig(
            storage_path=settings["storage"],
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
    print(f"step {result.metrics['steps']}: loss {result.metrics['loss']:.4f}")
