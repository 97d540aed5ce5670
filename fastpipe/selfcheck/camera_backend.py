"""A check of one backend on the user's own machine, for `fastpipe selfcheck`."""

import io
from typing import Any

import numpy as np
import torch

from fastpipe.cameras.pipeline import MultiCameraPipeline

_BATCHES, _SAMPLES, _SIDE = 6, 4, 48
# In levels. A GPU's JPEG decoder rounds differently, and jitter magnifies that; another crop,
# another batch or unwritten memory is off by far more.
_TOLERANCE = 12


def check_backend(device: torch.device, backend: str) -> str:
    """Raise AssertionError if the pixels are wrong, or ImportError if DALI is wanted and absent."""
    noise = torch.rand(_BATCHES * _SAMPLES, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    smooth = torch.nn.functional.interpolate(noise * 255, _SIDE, mode="bilinear").byte()
    batches: list[dict[str, Any]] = []
    for planes in smooth.cpu().split(_SAMPLES):
        frames = planes.permute(0, 2, 3, 1).contiguous()
        window = torch.stack([planes, planes], 1).to(device)
        batches.append({"raw": frames, "window": window, **_as_jpeg(frames)})

    def run(on: torch.device, by: str, **arguments: Any) -> list[dict[str, torch.Tensor]]:
        return list(MultiCameraPipeline(batches, "*", backend=by, device=on, **arguments))

    host = torch.device("cpu")
    plain = [
        dict.fromkeys(batch, batch["raw"].permute(0, 3, 1, 2) / 255)
        | {"window": batch["window"] / 255}
        for batch in batches
    ]
    _compare(run(device, backend), plain, device)
    augment: dict[str, Any] = {"resize": 40, "crop": 32, "flip": True}
    augment["jitter"] = (0.2, 0.2, 0.2, 0.05)
    _compare(run(device, backend, **augment), run(host, "torch", **augment), device)
    augment |= {"resized_crop": (0.4, 1), "vflip": True, "rot90": True, "rotate": 30}
    for batch in batches:
        batch["mask"] = batch["raw"][..., 0] > 127
    augment["follow"] = {"mask": "raw"}
    _compare(run(device, backend, **augment), run(host, "torch", **augment), device)
    kinds = "raw and JPEG" if "jpeg" in batches[0] else "raw"
    return f"the {backend} backend on {device} gave the right pixels for {kinds} frames"


def _as_jpeg(frames: torch.Tensor) -> dict[str, list[bytes]]:
    try:
        from PIL import Image
    except ImportError:
        return {}
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(np.asarray(frame)).save(file, "JPEG", quality=100, subsampling=0)
    return {"jpeg": [file.getvalue() for file in files]}


def _compare(
    results: list[dict[str, torch.Tensor]],
    wanted: list[dict[str, torch.Tensor]],
    device: torch.device,
) -> None:
    for number, (result, right) in enumerate(zip(results, wanted, strict=True)):
        for camera, images in result.items():
            if images.device.type != device.type:
                raise AssertionError(f"{camera} frames arrived on {images.device}, not {device}")
            gap = 255 * float((images.cpu().float() - right[camera].cpu().float()).abs().max())
            if not gap <= _TOLERANCE:
                raise AssertionError(f"{camera} frames of batch {number} are {gap:.0f} levels off")
