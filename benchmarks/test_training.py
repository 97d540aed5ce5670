"""The real DiT step, up a ladder of changes. Each rung keeps those below it."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks.baselines import best_worker_count, loader_with_workers
from benchmarks.workload import FULL_FRAMES, robot_store, unpadded_dataset
from fastpipe import (
    GPUPrefetcher,
    MultiCameraPipeline,
    PreloadedLoader,
    ZarrChunkLoader,
    cycle,
    to_zarr,
)
from fastpipe.cli.timing.naive import NaiveDataset
from fastpipe.device import move_blocking, resolve_device
from fastpipe.reference import IMAGENET_MEAN, IMAGENET_STD, DiTPolicy, TrainingStep

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ON_CUDA = torch.cuda.is_available()
FIRST_BATCH, LARGER_BATCH = 2, 64 if ON_CUDA else 8
WARM_UP_STEPS = 10 if ON_CUDA else 2
ROUNDS = 7
FRAMES = 1000


@dataclass(frozen=True)
class Setup:
    loader: str = "naive"
    prefetch: bool = False
    camera_pipeline: bool = False
    batch_size: int = FIRST_BATCH
    fused: bool = False
    compile: bool = False
    frozen: bool = False
    cached: bool = False

    @property
    def changes_learning(self):
        changes = {"batch size": self.batch_size != FIRST_BATCH, "frozen encoder": self.frozen}
        return ", ".join(name for name, applies in changes.items() if applies) or "no"


CHANGES = {
    "start": ("DataLoader, batch 2, 8 workers", {}),
    "tuned": ("DataLoader, best worker count", {"loader": "tuned"}),
    "chunks": ("ZarrChunkLoader", {"loader": "chunks"}),
    "prefetch": ("+ GPUPrefetcher", {"prefetch": True}),
    "preload": ("PreloadedLoader in their place", {"loader": "preloaded", "prefetch": False}),
    "cameras": ("+ MultiCameraPipeline", {"camera_pipeline": True}),
    "batch": (f"+ batch {LARGER_BATCH}", {"batch_size": LARGER_BATCH}),
    "fused": ("+ fused AdamW", {"fused": True}),
    "compile": ("+ torch.compile", {"compile": True}),
    "frozen": ("+ frozen encoder", {"frozen": True}),
    "cached": ("+ cached features", {"cached": True, "camera_pipeline": False}),
}


def ladder(names, start):
    rungs = []
    for name in names:
        label, change = CHANGES[name]
        start = replace(start, **change)
        # The id says which rungs compile, so that -k "not compile" leaves them all out.
        rung_id = f"{name}-compiled" if start.compile and name != "compile" else name
        rungs.append(pytest.param(label, start, id=rung_id))
    return rungs


@pytest.mark.parametrize(("label", "setup"), ladder(CHANGES, Setup()))
def test_ladder(benchmark, store, tmp_path, label, setup):
    benchmark.group = "Training the DiT policy: the ladder"
    run(benchmark, store, tmp_path, label, setup)


@pytest.mark.parametrize(
    ("label", "setup"),
    [
        *ladder(["start"], Setup()),
        pytest.param(
            "PreloadedLoader, MultiCameraPipeline, fused AdamW",
            base := Setup("preloaded", camera_pipeline=True, fused=True),
            id="fused",
        ),
        *ladder(["frozen", "cached", "compile"], base),
    ],
)
def test_equal_batch_size(benchmark, store, tmp_path, label, setup):
    benchmark.group = "Training the DiT policy: at batch 2 throughout"
    run(benchmark, store, tmp_path, label, setup)


@pytest.fixture(scope="module")
def store(store_folder, full_size):
    return robot_store(store_folder, "lz4-40", FULL_FRAMES if full_size else FRAMES)


def run(benchmark, store, folder, label, setup):
    device = resolve_device()
    torch.manual_seed(0)
    torch.compiler.reset()  # or a second batch size would compile to dynamic shapes
    policy = DiTPolicy(freeze_encoder=setup.frozen).to(device)
    step = TrainingStep(policy, fused=setup.fused, compile=setup.compile)
    loader = make_loader(setup, store, folder, policy, device)
    steps = 50 if ON_CUDA else max(1, 2 * FIRST_BATCH // setup.batch_size)

    with closing(cycle(loader)) as batches:

        def take_steps(count):
            for _ in range(count):
                loss = step(move_blocking(next(batches), device))
            return loss.item()  # waits for the device

        take_steps(WARM_UP_STEPS)
        loss = benchmark.pedantic(take_steps, (steps,), rounds=ROUNDS)
    assert math.isfinite(loss)
    benchmark.extra_info.update(
        label=label,
        samples=steps * setup.batch_size,
        columns={"Changes what is learned": setup.changes_learning},
    )


def make_loader(setup, store, folder, policy, device):
    """Unshuffled on every rung, as at the start."""
    dataset, batch_size = unpadded_dataset(store), setup.batch_size
    if setup.cached:
        path = folder / "features.zarr"
        dataset = to_zarr(dataset, path, transform=policy.cache_features, device=device)
    if setup.loader == "chunks":
        loader = ZarrChunkLoader(dataset, batch_size, drop_last=True)
    elif setup.loader == "preloaded":
        loader = PreloadedLoader(dataset, batch_size, drop_last=True, device=device)
    else:
        naive = NaiveDataset(store, dataset)
        workers = 8 if setup.loader == "naive" else best_worker_count(naive, batch_size, False)
        loader = loader_with_workers(naive, batch_size, False, workers)
    if setup.prefetch:
        loader = GPUPrefetcher(loader, device)
    if setup.camera_pipeline:
        # No augmentation, so that it does the work that the policy did, and no more.
        normalise = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
        loader = MultiCameraPipeline(loader, "cam*", stack="images", device=device, **normalise)
    return loader
