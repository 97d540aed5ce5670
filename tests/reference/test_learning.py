"""The policy can learn the markers only if frames and actions stay together all the way."""

import torch
import zarr

from fastpipe import ChunkDataset, ChunkLoader, MultiCameraPipeline, to_zarr
from fastpipe.reference import IMAGENET_MEAN, IMAGENET_STD, DiTPolicy, make_robot_store, train
from tests.reference.small import CAMERAS

SIZES = {"horizon": 4, "encoder_width": 8, "camera_features": 16, "width": 64, "layers": 1}
MEMORY = "3MiB"  # a third of the data, so that it streams


def held_out_error(dataset, actions, **arguments):
    """The error in the markers' places, against the stored `actions`."""
    training, validation = dataset.split(0.1)
    torch.manual_seed(0)
    policy = DiTPolicy(**SIZES | arguments)
    _, normalize = train(
        policy, training, steps=200, learning_rate=4e-3, memory=MEMORY, device="cpu"
    )
    loader = ChunkLoader(validation, len(validation), transform=normalize)
    (batch,) = MultiCameraPipeline(
        loader, CAMERAS, mean=IMAGENET_MEAN, std=IMAGENET_STD, stack="images", device="cpu"
    )
    predicted = normalize.inverse({"action": policy.eval().sample(batch)})["action"][:, 0, :8]
    true = actions[-len(validation) :, :8]
    return (predicted - true).square().mean().item()


def blank(batch):
    return batch | {name: torch.zeros_like(batch[name]) for name in CAMERAS}


def test_the_policy_learns_from_the_cameras(tmp_path, monkeypatch):
    store = make_robot_store(tmp_path / "robot.zarr", 3000, image_size=16, episode_frames=30)
    dataset = ChunkDataset(store, windows={"action": range(4)}, pad=True)
    monkeypatch.setattr("fastpipe.convert.columns.CHUNK_BYTES", 2**14)
    # Read by zarr-python: against the pipeline's own actions, a mix-up could go unseen.
    actions = torch.from_numpy(zarr.open_array(str(store / "data" / "action"), mode="r")[:])
    sighted = held_out_error(to_zarr(dataset, tmp_path / "copy.zarr"), actions)
    # Equal frames leave an encoder nothing to learn, and BatchNorm no variance to divide by.
    blanked = to_zarr(dataset, tmp_path / "blank.zarr", transform=blank)
    blind = held_out_error(blanked, actions, freeze_encoder=True, encoder_width=1)
    assert sighted < blind / 5
