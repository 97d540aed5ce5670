"""Brings frames to one size, as their `Regions` say: bilinear and antialiased, as in Pillow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fastpipe.cameras.plan.regions import Regions
from fastpipe.cameras.plan.settings import FrameSize
from fastpipe.device.transfer import Transfer
from fastpipe.native import pixels as kernel


def resize(
    pixels: torch.Tensor, regions: Regions, size: FrameSize, transfer: Transfer
) -> torch.Tensor:
    """(N, H, W, C) to (N, *size, C). Only uint8 on a CPU stays so; the rest gives float32."""
    if pixels.is_cpu and pixels.dtype == torch.uint8:
        return torch.from_numpy(resize_levels(pixels.numpy(), regions, size))
    if pixels.is_cpu or (regions == regions[0]).all():
        result = pixels.new_empty((len(pixels), *size, pixels.shape[3]), dtype=torch.float32)
        _interpolate(pixels.float(), regions, result)
        return result
    return resize_by_products(pixels, transfer.move(regions.astype(np.float32)), size)


def resize_levels(
    pixels: NDArray[np.uint8], regions: Regions, size: FrameSize
) -> NDArray[np.uint8]:
    """`resize` for 8-bit frames on the host. Frames with their channels first stay that way."""
    count, height, width, channels = pixels.shape
    if kernel is not None and channels > 1 and pixels.strides[2] == 1:
        planes = np.moveaxis(pixels, 3, 1).reshape(-1, height, width, 1)
        planes = resize_levels(planes, regions.repeat(channels, 0), size)
        return np.moveaxis(planes.reshape(count, channels, *size), 1, 3)
    result = np.empty((count, *size, channels), np.uint8)
    resize_into(pixels, regions, result)
    return result


def resize_into(pixels: NDArray[np.uint8], regions: Regions, result: NDArray[np.uint8]) -> None:
    if kernel is None:
        _interpolate(torch.from_numpy(pixels), regions, result)
    else:
        kernel.resize(np.ascontiguousarray(pixels), regions, result)


def _interpolate(pixels: torch.Tensor, regions: Regions, result: Any) -> None:
    """`result` is a tensor or an array. torch would start threads for a copy into a tensor."""
    if regions[:, 2, 1].min() == 1:  # torch would repeat the first row of so narrow a result
        on_device = pixels.new_tensor(regions, dtype=torch.float32)
        floats = resize_by_products(pixels, on_device, result.shape[1:3])
        result[...] = floats if pixels.is_floating_point() else floats.round_()
        return
    count = len(regions) if (regions == regions[0]).all() else 1
    for first in range(0, len(regions), count):
        (top, left), (height, width), scaled, (down, across) = regions[first].tolist()
        part = pixels[first : first + count, top : top + height, left : left + width]
        planes = functional.interpolate(part.movedim(3, 1), scaled, mode="bilinear", antialias=True)
        below, beside = result.shape[1] - down - scaled[0], result.shape[2] - across - scaled[1]
        if any(margins := (across, beside, down, below)):  # a negative one cuts
            planes = functional.pad(planes, margins)
        result[first : first + count] = planes.movedim(1, 3)


def resize_by_products(
    pixels: torch.Tensor, regions: torch.Tensor, size: Sequence[int]
) -> torch.Tensor:
    """For an accelerator, where two matrix products cost less than a call for each frame."""
    down, across = (
        _weights(regions[:, :, axis], pixels.shape[1 + axis], size[axis]) for axis in (0, 1)
    )
    planes = pixels.movedim(3, 1).float()
    return (down[:, None] @ planes @ across.mT[:, None]).movedim(1, 3)


def _weights(regions: torch.Tensor, stored: int, length: int) -> torch.Tensor:
    """(N, length, stored): each stored pixel's share in each pixel of the result, on one axis."""
    corner, extent, scaled, offset = regions.T[..., None, None]
    wanted = torch.arange(length, device=regions.device)[:, None] + 0.5 - offset
    given = torch.arange(stored, device=regions.device) + 0.5 - corner
    step = extent / scaled
    weights = (1 - (given - wanted * step).abs_() / step.clamp_min(1)).clamp_min_(0)
    weights *= (given > 0) & (given < extent) & (wanted > 0) & (wanted < scaled)
    return functional.normalize(weights, p=1, dim=2)
