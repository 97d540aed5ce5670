"""Checks that each backend of the camera pipeline gives the right pixels."""

from contextlib import suppress
from typing import Any

import torch

from fastpipe.cameras.backends.dali_graph import import_dali
from fastpipe.cameras.pipeline import MultiCameraPipeline
from fastpipe.selfcheck.checks import Skipped, expect
from fastpipe.selfcheck.workloads.wrappers import as_jpeg

_BATCHES, _SAMPLES, _SIDE = 6, 4, 48
# In levels. A GPU's JPEG decoder rounds differently, and jitter magnifies that; another crop,
# another batch or unwritten memory is off by far more.
_TOLERANCE = 12


def check_backend(device: torch.device, backend: str) -> str:
    if backend == "dali":
        require_dali(device)
    noise = torch.rand(_BATCHES * _SAMPLES, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    smooth = torch.nn.functional.interpolate(noise * 255, _SIDE, mode="bilinear").byte()
    batches: list[dict[str, Any]] = []
    for planes in smooth.cpu().split(_SAMPLES):
        frames = planes.permute(0, 2, 3, 1).contiguous()
        window = torch.stack([planes, planes], 1).to(device)
        batches.append({"raw": frames, "window": window})
        with suppress(ImportError):  # without Pillow, only raw frames are checked
            batches[-1]["jpeg"] = [as_jpeg(it, quality=100, subsampling=0) for it in frames.numpy()]

    def run(on: torch.device, by: str, **arguments: Any) -> list[dict[str, torch.Tensor]]:
        return list(MultiCameraPipeline(batches, "*", backend=by, device=on, seed=0, **arguments))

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
    augment["resize"] = None  # so each region is cut from its original
    _compare(run(device, backend, **augment), run(host, "torch", **augment), device)
    kinds = "raw and JPEG" if "jpeg" in batches[0] else "raw"
    return f"the {backend} backend on {device} gave the right pixels for {kinds} frames"


def require_dali(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise Skipped(f"DALI does not run on {device.type}")
    try:
        import_dali()
    except ImportError as error:
        raise Skipped(str(error)) from error


def _compare(
    results: list[dict[str, torch.Tensor]],
    wanted: list[dict[str, torch.Tensor]],
    device: torch.device,
) -> None:
    for number, (result, right) in enumerate(zip(results, wanted, strict=True)):
        for camera, images in result.items():
            expect(images.device.type == device.type, f"{camera} frames are on {images.device}")
            gap = 255 * float((images.cpu().float() - right[camera].cpu().float()).abs().max())
            expect(gap <= _TOLERANCE, f"{camera} frames of batch {number} are {gap:.0f} levels off")
