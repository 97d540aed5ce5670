"""Trains a DiTPolicy on the CPU, on one GPU, or on each rank of a process group."""

import math
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.device import DeviceLike, resolve_device
from fastpipe.loaders.chunked import ChunkLoader
from fastpipe.loaders.wrappers.cycling import cycle
from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
from fastpipe.normalize import Normalize
from fastpipe.reference.checkpoint import load_checkpoint, save_checkpoint
from fastpipe.reference.features import cached_features
from fastpipe.reference.policy import DiTPolicy
from fastpipe.reference.step import TrainingStep
from fastpipe.support.arguments import whole_number
from fastpipe.support.progress import progress_bar

_STEPS_PER_READING = 20  # reading a loss waits for the device, so it is done rarely


class Training(NamedTuple):
    losses: list[float]  # of this rank, for each step that this call took
    normalize: Normalize  # the policy takes and gives values in these units


def train(
    policy: DiTPolicy,
    dataset: ChunkDataset,
    *,
    steps: int,
    batch_size: int = 32,
    learning_rate: float = 1e-4,
    seed: int = 0,
    memory: int | str | None = None,
    device: DeviceLike = None,
    bf16: bool | None = None,
    compile: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1000,
) -> Training:
    """Train until `steps` steps are done in all, resuming from `checkpoint` if that file exists.

    Args:
        dataset: With the policy's cameras, `state`, and `action` under a window of its horizon.
        batch_size: For each rank.
        bf16: None uses it on a GPU that has it.
        cache_dir: Keep a frozen encoder's features in this folder, and train on those.
    """
    steps, seed = whole_number(steps, "steps"), whole_number(seed, "seed")
    checkpoint_every = whole_number(checkpoint_every, "checkpoint_every", least=1)
    if cache_dir is not None and not policy.frozen_encoder:
        raise ValueError("Cached features need a frozen encoder: pass freeze_encoder=True")
    file = None if checkpoint is None else Path(checkpoint).expanduser()
    saved = load_checkpoint(file) if file and file.exists() else None

    device = resolve_device(device)
    policy.to(device).train()
    step = TrainingStep(policy, learning_rate=learning_rate, bf16=bf16, compile=compile)
    if saved:
        _restore(saved, policy, step.optimizer, learning_rate)
        normalize = Normalize.from_state_dict(saved["normalize"])
    else:
        normalize = Normalize(dataset.stats(["state", "action"]), mode="minmax")
    if cache_dir is not None:
        dataset = cached_features(policy, dataset, Path(cache_dir).expanduser(), device)

    chunks = ChunkLoader(dataset, batch_size, True, drop_last=True, seed=seed, memory=memory)
    if not len(chunks):
        raise ValueError(f"{len(dataset)} samples do not fill batch_size={batch_size} on each rank")
    loader = GPUPrefetcher(chunks, device, transform=normalize)
    if saved:
        loader.load_state_dict(saved["loader"])
    done = saved["steps"] if saved else 0

    reseed = _seeder(device)
    losses: list[float] = []
    unread: list[torch.Tensor] = []
    bar = progress_bar(max(0, steps - done), "Training", "steps")
    bar.disable = bar.disable or chunks.rank > 0
    with loader, closing(cycle(loader)) as batches, bar:
        for number, batch in zip(range(done + 1, steps + 1), batches, strict=False):
            # Noise then depends on the step alone, so a resumed run equals an unbroken one.
            reseed(hash((seed, number, chunks.rank)))
            unread.append(step(batch))
            is_milestone = number % checkpoint_every == 0 or number == steps
            if is_milestone or len(unread) == _STEPS_PER_READING:
                losses += torch.stack(unread).tolist()
                # The last update can spoil the weights, which must not replace a good checkpoint.
                if not math.isfinite(losses[-1]) or (is_milestone and not _is_finite(policy)):
                    raise ValueError(
                        f"The loss or the weights are not finite at step {number}. Lower the "
                        "learning rate, and check the data for NaN and for blank cameras."
                    )
                unread.clear()
                bar.set_postfix(loss=losses[-1], refresh=False)
            bar.update()
            if is_milestone and file and chunks.rank == 0:
                contents = {
                    "steps": number,
                    "policy": policy.state_dict(),
                    "optimizer": step.optimizer.state_dict(),
                    "loader": loader.state_dict(),
                    "normalize": normalize.state_dict(),
                }
                save_checkpoint(file, contents)
    return Training(losses, normalize)


def _seeder(device: torch.device) -> Callable[[int], object]:
    """Seeds this device alone. `torch.manual_seed` seeds all kinds, too slowly for every step."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].manual_seed
    return torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed


def _is_finite(policy: DiTPolicy) -> bool:
    return bool(torch.stack([it.isfinite().all() for it in policy.state_dict().values()]).all())


def _restore(
    saved: dict[str, Any], policy: DiTPolicy, optimizer: torch.optim.Optimizer, learning_rate: float
) -> None:
    try:
        optimizer.load_state_dict(saved["optimizer"])
        policy.load_state_dict(saved["policy"])
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            "The checkpoint is of a policy with other sizes, or another freeze_encoder. Resume "
            "with the same settings, or choose another checkpoint file."
        ) from error
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
