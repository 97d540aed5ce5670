"""Trains the reference policy with one more speed-up at each rung of a ladder."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fastpipe.batches.tensors import move_blocking
from fastpipe.cameras import MultiCameraPipeline
from fastpipe.convert import to_zarr
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.loaders.chunked import ChunkLoader
from fastpipe.loaders.preloaded import PreloadedLoader
from fastpipe.loaders.wrappers.cycling import cycle
from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
from fastpipe.reference import IMAGENET_MEAN, IMAGENET_STD, DiTPolicy, TrainingStep
from fastpipe.selfcheck.timing.naive import NaiveDataset, best_worker_count, loader_with_workers
from fastpipe.selfcheck.workloads import TimedRound


@dataclass(frozen=True)
class Rung:
    label: str = "DataLoader, batch 2, 8 workers"
    loader: str = "naive"
    prefetch: bool = False
    camera_pipeline: bool = False
    batch_size: int = 2
    fused: bool = False
    bf16: bool | None = None  # None uses it on a GPU that has it
    frozen: bool = False
    cached: bool = False
    compile: bool = False


def ladder(larger_batch: int) -> list[Rung]:
    """Compiling comes last, since it takes minutes for each rung that has it."""
    changes: list[dict[str, Any]] = [
        {"label": "DataLoader, best worker count", "loader": "tuned"},
        {"label": "ChunkLoader", "loader": "chunks"},
        {"label": "+ GPUPrefetcher", "prefetch": True},
        {"label": "PreloadedLoader in their place", "loader": "preloaded", "prefetch": False},
        {"label": "+ MultiCameraPipeline", "camera_pipeline": True},
        {"label": f"+ batch {larger_batch}", "batch_size": larger_batch},
        {"label": "+ fused AdamW", "fused": True},
        {"label": "+ frozen encoder", "frozen": True},
        {"label": "+ cached features", "cached": True, "camera_pipeline": False},
        {"label": "+ torch.compile", "compile": True},
    ]
    rungs = [Rung()]
    for change in changes:
        rungs.append(replace(rungs[-1], **change))
    return rungs


@contextmanager
def training(
    rung: Rung, store: Path, device: torch.device, steps: int, **policy_sizes: Any
) -> Iterator[TimedRound]:
    """Rounds of `steps` steps on a store from `make_robot_store`."""
    torch.manual_seed(0)
    if rung.compile:
        torch.compiler.reset()  # or a second batch size would compile to dynamic shapes
    policy = DiTPolicy(freeze_encoder=rung.frozen, **policy_sizes).to(device)
    step = TrainingStep(policy, fused=rung.fused, bf16=rung.bf16, compile=rung.compile)
    dataset = ChunkDataset(store, windows={"action": range(policy.horizon)})
    with tempfile.TemporaryDirectory(prefix="features-", dir=store.parent) as folder:
        if rung.cached:
            path = Path(folder, "features.zarr")
            dataset = to_zarr(dataset, path, transform=policy.cache_features, device=device)
        with closing(cycle(_loader(rung, store, dataset, device))) as batches:

            def take_steps() -> int:
                samples = 0
                for batch in islice(batches, steps):
                    loss = step(move_blocking(batch, device))
                    samples += len(batch["state"])
                if not math.isfinite(loss.item()):  # waits for the device
                    raise FloatingPointError("the loss is not finite")
                return samples

            yield take_steps


def _loader(rung: Rung, store: Path, dataset: ChunkDataset, device: torch.device) -> Iterable[Any]:
    """No rung shuffles, so that all read the same samples."""
    loader: Iterable[Any]
    if rung.loader == "chunks":
        loader = ChunkLoader(dataset, rung.batch_size, drop_last=True)
    elif rung.loader == "preloaded":
        loader = PreloadedLoader(dataset, rung.batch_size, drop_last=True, device=device)
    else:
        naive = NaiveDataset(dataset)
        workers = 8 if rung.loader == "naive" else best_worker_count(naive, rung.batch_size, False)
        loader = loader_with_workers(naive, rung.batch_size, False, workers)
    if rung.prefetch:
        loader = GPUPrefetcher(loader, device)
    if rung.camera_pipeline:  # it only normalises, which the policy does on the other rungs
        loader = MultiCameraPipeline(
            loader, "cam*", mean=IMAGENET_MEAN, std=IMAGENET_STD, stack="images", device=device
        )
    return loader
