"""Masks and depth maps, which take a camera's geometry and keep their own values."""

import math
from typing import Any

import numpy as np
import torch

from fastpipe.batches.tensors import as_bits, as_tensor
from fastpipe.cameras.plan.geometry import Doubles
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.cameras.plan.regions import fitted_regions
from fastpipe.device.transfer import Transfer

# Coordinates are in fixed point, so that every device picks the same pixels.
_FRACTION_BITS = 16
_NUDGE = 2  # so that rounding never moves a point on a pixel's edge into the pixel before


def follow(name: str, value: Any, layout: str, job: CameraJob, transfer: Transfer) -> torch.Tensor:
    """`value` with the job's geometry, by nearest neighbour, and zero outside its frames."""
    value = as_tensor(value)
    axis = _height_axis(name, value, layout, job)
    frames, (height, width) = job.frames, value.shape[axis : axis + 2]
    per_frame = job.settings.per_frame and frames.steps > 1
    lead = frames.lead if per_frame else frames.lead[:1]
    if value.shape[: len(lead)] != lead or axis < len(lead):
        raise ValueError(
            f"{name!r} has shape {tuple(value.shape)}, but follows camera {frames.camera!r}, "
            f"which draws for each of {lead}. It needs those as its first axes."
        )
    rows, columns, first, end = (
        np.rint(part[:: 1 if per_frame else frames.steps] * 2**_FRACTION_BITS).astype(np.int64)
        for part in _sources(job, height, width)
    )
    value, rows, columns, first, end = transfer.move((value, rows + _NUDGE, columns, first, end))
    points = (rows + columns).flatten(2)
    outside = ((points < first) | (points >= end)).any(1)[:, None, :, None]
    x, y = (points >> _FRACTION_BITS).unbind(1)
    index = (y * width + x)[:, None, :, None].masked_fill_(outside, 0)

    before, after = value.shape[:axis], value.shape[axis + 2 :]
    pixels = as_bits(value).reshape(math.prod(lead), -1, height * width, math.prod(after))
    taken = pixels.gather(2, index.expand(-1, pixels.shape[1], -1, pixels.shape[3]))
    taken.masked_fill_(outside, 0)
    return taken.view(*before, *job.geometry.crop, *after).view(value.dtype)


def _sources(job: CameraJob, height: int, width: int) -> tuple[Doubles, ...]:
    """`Geometry.sources` in a map's pixels, and the bounds of what the camera shows, (N, 2, 1)."""
    geometry, sizes = job.geometry, job.frames.sizes
    regions = geometry.regions
    if regions is None:
        regions = fitted_regions(sizes, geometry.size, "stretch")
    corner, extent, scaled, offset = regions[..., ::-1].swapaxes(0, 1)
    to_map = np.divide((height, width), sizes)[:, ::-1]
    zoom = extent / scaled * to_map
    origin = corner * to_map - offset * zoom
    shown = np.clip([offset, offset + scaled], 0, geometry.size[::-1]) * zoom + origin
    return *geometry.sources(zoom, origin), *shown[..., None]


def _height_axis(name: str, value: Any, layout: str, job: CameraJob) -> int:
    """Which axis is the height. The width follows it, and then perhaps the channels."""
    if not isinstance(value, torch.Tensor) or value.ndim < 3 or layout == "encoded":
        found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(
            f"follow names {name!r}, which must hold decoded maps: (B, [T,] H, W), with or "
            f"without an axis of channels before or after H and W; got {found}"
        )
    shape, last = tuple(value.shape), value.ndim - 2
    if layout != "auto":
        return last - (layout == "HWC")
    if last == 1:
        return last
    fitting = [axis for axis in (last, last - 1) if shape[axis : axis + 2] == job.frames.sizes[0]]
    if not fitting and shape[:last] == job.frames.lead:
        return last
    if not fitting:  # it has another resolution; of the two ends, the shorter one is the channels
        ends = {last: shape[-3], last - 1: shape[-1]}
        fitting = [axis for axis, length in ends.items() if length == min(ends.values())]
    if len(fitting) > 1:
        raise ValueError(
            f"{name!r} has shape {shape}, which is ambiguous. Give the axes of one frame with "
            f"layout={{{name!r}: 'HWC'}} or 'CHW'."
        )
    return fitting[0]
