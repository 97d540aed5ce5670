"""Trains the reference policy. On N GPUs: torchrun --nproc-per-node N -m fastpipe.reference"""

import argparse
import os
import statistics
import time
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.device import resolve_device
from fastpipe.loaders.ranks import has_process_group
from fastpipe.reference.policy import DiTPolicy
from fastpipe.reference.scene import CAMERAS
from fastpipe.reference.trainer import train

_SMALL: dict[str, Any] = {"encoder_width": 8, "width": 64, "layers": 2, "heads": 2}
_SUMMARISED_STEPS = 10


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        _run(options)
    except (OSError, ValueError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped.\n")
    finally:
        if has_process_group():
            distributed.destroy_process_group()


def _run(options: argparse.Namespace) -> None:
    device = resolve_device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            # The other ranks wait while rank 0 caches the features.
            timeout=timedelta(days=1) if options.cache_dir else None,
        )
    dataset = ChunkDataset(
        options.store,
        [*options.cameras, "state", "action"],
        windows={"action": range(options.horizon)},
        pad=True,
    )
    sample = dataset[0]
    torch.manual_seed(options.seed)
    policy = DiTPolicy(
        cameras=options.cameras,
        state_size=sample["state"].numel(),
        action_size=sample["action"][0].numel(),
        horizon=options.horizon,
        encoder_weights=options.encoder_weights,
        freeze_encoder=options.freeze_encoder or options.cache_dir is not None,
        **(_SMALL if options.small else {}),
    )
    began = time.perf_counter()
    losses, _ = train(
        policy,
        dataset,
        steps=options.steps,
        batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        seed=options.seed,
        memory=options.memory,
        device=device,
        bf16=options.bf16,
        compile=options.compile,
        cache_dir=options.cache_dir,
        checkpoint=options.checkpoint,
        checkpoint_every=options.checkpoint_every,
    )
    if os.environ.get("RANK", "0") == "0":
        print(_summary(losses, time.perf_counter() - began, device))


def _summary(losses: list[float], seconds: float, device: torch.device) -> str:
    if not losses:
        return "No step is left to take. Raise --steps to train further."
    count = max(1, min(_SUMMARISED_STEPS, len(losses) // 2))
    first, last = statistics.fmean(losses[:count]), statistics.fmean(losses[-count:])
    return f"{len(losses)} steps on {device} in {seconds:.1f} s; loss {first:.4f} to {last:.4f}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fastpipe.reference", description=__doc__)
    add = parser.add_argument
    add("store", help="a Zarr store with the cameras, state and action, as make_robot_store writes")
    add("--cameras", nargs="+", default=CAMERAS, metavar="NAME", help="default: cam0 to cam3")
    add("--horizon", type=int, default=50, help="actions predicted at once (default: 50)")
    add("--small", action="store_true", help="a policy small enough for a CPU")
    add("--steps", type=int, default=1000, help="in all, with those resumed (default: 1000)")
    add("--batch-size", type=int, default=32, help="for each rank (default: 32)")
    add("--learning-rate", type=float, default=1e-4, help="default: 1e-4")
    add("--seed", type=int, default=0, help="default: 0")
    add("--memory", help="the loader's cap on decoded data, such as 8GiB")
    add("--device", help="default: the accelerator, else the CPU")
    add("--bf16", action=argparse.BooleanOptionalAction, help="default: on a GPU that has it")
    add("--compile", action="store_true", help="torch.compile, with CUDA graphs on a GPU")
    add("--encoder-weights", metavar="WEIGHTS", help='"imagenet", or a ResNet18 weight file')
    add("--freeze-encoder", action="store_true", help="do not train the ResNet18")
    add("--cache-dir", metavar="FOLDER", help="freeze it, and compute its features once")
    add("--checkpoint", metavar="FILE", help="saved as training goes; resumed if it exists")
    add("--checkpoint-every", type=int, default=1000, metavar="STEPS", help="default: 1000")
    return parser


if __name__ == "__main__":
    main()
