"""Behaviour cloning from a replay-buffer store: four cameras and a state in, 16 actions out.

    python examples/robot_policy.py [STORE]

Without a store, it writes a small synthetic one to the current folder.
"""

import argparse

import torch
from torch import nn

import fastpipe
from fastpipe.reference import make_robot_store

HORIZON = 16


class Policy(nn.Module):
    def __init__(self, cameras: int, state_size: int, action_size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 5, 2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, 2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
        )
        self.head = nn.Sequential(
            nn.Linear(cameras * 256 + state_size, 256),
            nn.ReLU(),
            nn.Linear(256, HORIZON * action_size),
            nn.Unflatten(1, (HORIZON, action_size)),
        )

    def forward(self, images: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        features = self.encoder(images.flatten(0, 1)).reshape(len(images), -1)
        return self.head(torch.cat([features, state], 1))


def loss_of(policy: Policy, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    errors = (policy(batch["images"], batch["state"]) - batch["action"]).square().mean(-1)
    real = ~batch["action_is_pad"]
    return (errors * real).sum() / real.sum()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", nargs="?")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()
store = arguments.store or make_robot_store("robot.zarr", 600, image_size=32, episode_frames=60)

# These lines replace a sampler class, a normaliser, per-sample transforms and two DataLoaders.
dataset = fastpipe.ChunkDataset(store, windows={"action": range(HORIZON)}, pad=True)
train_set, validation_set = dataset.split(0.1, seed=42)
normalize = fastpipe.Normalize(train_set.stats(["state", "action"]), "minmax")
train, validation = (
    fastpipe.MultiCameraPipeline(
        fastpipe.ChunkLoader(part, 32, shuffle=part is train_set, transform=normalize),
        "cam*",
        jitter=0.2,
        stack="images",
        train=part is train_set,
    )
    for part in (train_set, validation_set)
)

policy = Policy(cameras=4, state_size=14, action_size=14).to(train.device)
optimizer = torch.optim.AdamW(policy.parameters(), 1e-3)
for epoch in range(arguments.epochs):
    for batch in train:
        optimizer.zero_grad()
        loss_of(policy, batch).backward()
        optimizer.step()
    with torch.no_grad():
        loss = torch.stack([loss_of(policy, batch) for batch in validation]).mean()
    print(f"epoch {epoch}: validation loss {loss:.4f}")
normalize.save("normalize.json")  # a deployed policy needs normalize.inverse
