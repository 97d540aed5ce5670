"""A Lightning job that carries on from its last checkpoint, mid-epoch too. Needs `lightning`.

    python examples/lightning_resume.py --steps 25
    python examples/lightning_resume.py --steps 60 --devices 2

Without --store, it writes a small synthetic one to the current folder.
"""

import argparse
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import fastpipe
from fastpipe.reference import make_robot_store

# Both are Lightning's: one on finding the checkpoint to resume from, and one on its use of torch.
warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty|.*LeafSpec")


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = torch.nn.Linear(14, 14)

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        state, action = batch
        return torch.nn.functional.mse_loss(self.model(state), action)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--store", type=Path)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--devices", type=int, default=1)
arguments = parser.parse_args()
store = arguments.store or Path("robot.zarr")
if not arguments.store and not store.exists():
    make_robot_store(store, 600, image_size=32)

# The one changed line. It shards itself among ranks, and Lightning checkpoints its position.
loader = fastpipe.ChunkLoader(store, batch_size=16, shuffle=True, keys=("state", "action"))

checkpoint = Path("checkpoints", "last.ckpt")
trainer = lightning.Trainer(
    max_steps=arguments.steps,
    devices=arguments.devices,
    logger=False,
    callbacks=[
        ModelCheckpoint("checkpoints", "last", every_n_train_steps=5, enable_version_counter=False)
    ],
)
trainer.fit(Regressor(), loader, ckpt_path=checkpoint if checkpoint.exists() else None)
position = loader.state_dict()
print(f"step {trainer.global_step}: epoch {position['epoch']}, batch {position['batches']}")
