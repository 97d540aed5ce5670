"""Runs lerobot-train, as it is or through the manual's launcher, and logs what it trains on.

    python -m tests.datasets.lerobot_trainer {lerobot,fastpipe} LOG [lerobot-train's options]

It needs LeRobot's environment, and adds `--policy.type=tiny`, which is quick on a CPU.
"""

import json
import os
import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.processor_act import make_act_pre_post_processors
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.scripts import lerobot_train

_MANUAL = (Path(__file__).parents[2] / "docs/lerobot.md").read_text(encoding="utf-8")
BEFORE, AFTER, LAUNCHER, _ = re.findall(r"```py\n(.*?)```", _MANUAL, re.S)


@PreTrainedConfig.register_subclass("tiny")
@dataclass
class TinyConfig(ACTConfig):
    chunk_size: int = 50
    n_action_steps: int = 50
    frames: int = 1
    drop_n_last_frames: int = 0

    @property
    def observation_delta_indices(self):
        return list(range(1 - self.frames, 1)) if self.frames > 1 else None


class TinyPolicy(PreTrainedPolicy):
    """One layer on a few pixels of each camera. Its dropout shows any draw that a loader makes."""

    config_class, name = TinyConfig, "tiny"
    reset = predict_action_chunk = select_action = None

    def __init__(self, config, **_):
        super().__init__(config)
        inputs = len(config.image_features) * config.frames * 3 * 8 * 8
        self.layer = torch.nn.Linear(inputs, config.chunk_size * config.action_feature.shape[0])

    def get_optim_params(self):
        return self.parameters()

    def forward(self, batch):
        cameras = [batch[name][..., :8, :8].flatten(1) for name in self.config.image_features]
        actions = self.layer(torch.nn.functional.dropout(torch.cat(cameras, 1), 0.1, self.training))
        return (actions - batch["action"].flatten(1)).square().mean(), {}


make_tiny_pre_post_processors = make_act_pre_post_processors


def checksums(batch):
    return {
        name: [str(it.dtype), it.shape, zlib.crc32(it.contiguous().numpy())]
        if torch.is_tensor(it)
        else list(it)
        for name, it in batch.items()
    }


def main(loader, log):
    """A line of the log is a batch. Those of the evaluation have no loss."""
    prepare, update, lines = (
        lerobot_train._preprocess_dataset_batch,
        lerobot_train.update_policy,
        [],
    )

    def prepare_and_log(batch, *others):
        lines.append({"index": batch["index"].tolist()})
        if os.environ.get("LOG_CHECKSUMS"):
            lines[-1]["checksums"] = checksums(batch)
        return prepare(batch, *others)

    def update_and_log(metrics, *others, **named):
        result = update(metrics, *others, **named)
        lines[-1]["loss"] = metrics.loss.val
        if not os.environ.get("LOG_CHECKSUMS"):
            parts = metrics.dataloading_s, metrics.preprocessing_s, metrics.update_s
            lines[-1]["seconds"] = [part.val for part in parts]
        return result

    lerobot_train._preprocess_dataset_batch = prepare_and_log
    lerobot_train.update_policy = update_and_log
    if loader == "fastpipe":
        exec(LAUNCHER, {"__name__": "__main__"})
    else:
        lerobot_train.main()
    Path(f"{log}.{os.environ.get('RANK', 0)}").write_text(json.dumps(lines))


if __name__ == "__main__":
    main(sys.argv.pop(1), sys.argv.pop(1))
