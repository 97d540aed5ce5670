"""Bilinear resizing with antialiasing, as in Pillow and DALI."""

import torch
from torch.nn import functional

from fastpipe.cameras.plan.settings import FrameSize


def resize(pixels: torch.Tensor, size: FrameSize) -> torch.Tensor:
    """(N, H, W, C) to (N, *size, C). Only the CPU has a kernel for uint8; the rest give float32."""
    if pixels.shape[1:3] == size:
        return pixels
    if pixels.dtype != torch.uint8 or not pixels.is_cpu:
        pixels = pixels.float()
    planes = pixels.permute(0, 3, 1, 2)
    return functional.interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
