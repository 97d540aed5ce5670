"""Workloads for the two wrappers: `GPUPrefetcher`, and `MultiCameraPipeline` on four cameras."""

import io
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.batches.tensors import move_blocking
from fastpipe.cameras import MultiCameraPipeline
from fastpipe.device import synchronize
from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
from fastpipe.reference import IMAGENET_MEAN, IMAGENET_STD
from fastpipe.reference.scene import CAMERAS
from fastpipe.selfcheck.workloads import TimedRound, hold_back
from fastpipe.support.extras import require

BATCH, SIDE, CROP, JITTER = 32, 128, 116, 0.2
# Each kind of frame's height and width.
FRAME_KINDS = {
    "raw 128x128": (SIDE, SIDE),
    "JPEG 128x128": (SIDE, SIDE),
    "JPEG 640x480": (480, 640),
}


@contextmanager
def overlap(prefetch: bool, device: torch.device, batches: int) -> Iterator[TimedRound]:
    """Loading and the step each take about 5 ms without the GIL, as decoding and kernels do."""
    frames = torch.zeros(BATCH, len(CAMERAS), SIDE, SIDE, 3, dtype=torch.uint8)

    def load() -> Iterator[torch.Tensor]:
        for _ in range(batches):
            time.sleep(0.005)
            yield frames

    def run() -> int:
        for batch in GPUPrefetcher(load(), device) if prefetch else load():
            on_device = move_blocking(batch, device)
            if device.type == "cuda":
                hold_back(device, 5)
            else:
                time.sleep(0.005)
            on_device[0, 0, 0, 0, 0].item()  # as reading a loss does
        return batches * BATCH

    yield run


def recording(kind: str, views: Iterable[NDArray[np.uint8]], samples: int) -> dict[str, Any]:
    """A column for each camera, whose frames are drawn from `views` and stored as `kind` says."""
    frames: list[Any] = [as_jpeg(view, quality=85) if "JPEG" in kind else view for view in views]
    random, columns = np.random.default_rng(0), {}
    for name in CAMERAS:
        rows = [frames[number] for number in random.integers(0, len(frames), samples)]
        columns[name] = rows if "JPEG" in kind else np.stack(rows)
    return {**columns, "action": random.random((samples, 14), np.float32)}


def in_batches(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {name: rows[start : start + BATCH] for name, rows in columns.items()}
        for start in range(0, len(columns["action"]), BATCH)
    ]


def augmented(loader: Iterable[Any], backend: str, device: torch.device) -> MultiCameraPipeline:
    """With resizing, crop, jitter and normalisation."""
    return MultiCameraPipeline(
        loader,
        CAMERAS,
        resize=SIDE,
        crop=CROP,
        jitter=JITTER,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        backend=backend,
        device=device,
    )


@contextmanager
def camera_epochs(
    columns: dict[str, Any], backend: str, works_on: torch.device, device: torch.device
) -> Iterator[TimedRound]:
    """The pipeline runs on `works_on`. If that is not `device`, a prefetcher copies its batches."""
    pipeline = augmented(in_batches(columns), backend, works_on)
    with pipeline if works_on == device else GPUPrefetcher(pipeline, device) as loader:

        def run() -> int:
            samples = sum(len(batch[CAMERAS[0]]) for batch in loader)
            synchronize(device)
            return samples

        yield run


def as_jpeg(frame: NDArray[np.uint8], **options: int) -> bytes:
    pillow = require("PIL.Image", extra="images", purpose="Making JPEG frames")
    pillow.fromarray(frame).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()
