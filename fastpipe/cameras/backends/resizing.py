"""Bilinear resizing, with antialiasing, and bilinear sampling, as Pillow and DALI do them."""

import torch
from torch.nn import functional

from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.settings import FrameSize


def resize(pixels: torch.Tensor, size: FrameSize) -> torch.Tensor:
    """(N, H, W, C) to (N, *size, C). Only the CPU has a kernel for uint8; the rest give float32."""
    if pixels.shape[1:3] == size:
        return pixels
    if pixels.dtype != torch.uint8 or not pixels.is_cpu:
        pixels = pixels.float()
    planes = pixels.permute(0, 3, 1, 2)
    return functional.interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def resample(planes: torch.Tensor, grid: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Float (N, C, H, W) at the points of `grid`, which is the sum of parts of `geometry.grid`."""
    outside = "zeros" if geometry.reaches_outside else "border"
    return functional.grid_sample(planes, grid.permute(0, 2, 3, 1), "bilinear", outside, False)
