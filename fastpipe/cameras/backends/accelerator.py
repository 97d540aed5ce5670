"""The torch backend's work on an accelerator: batched operations, none of which waits for it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fastpipe.cameras.backends.resizing import resample, resize
from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.device.transfer import Transfer

_PIECE_BYTES = 256 * 2**20  # of frames as floats; bounds the memory that a large batch needs


def transform(
    job: CameraJob, pixels: torch.Tensor, output: torch.Tensor, transfer: Transfer
) -> None:
    """Fill `output`, (B, T, C, H, W), from `pixels`, (B * T, H, W, C), on the same device."""
    steps = job.frames.steps
    largest = max(map(math.prod, (pixels.shape[1:3], job.geometry.size, job.geometry.crop)))
    count = max(1, _PIECE_BYTES // (4 * 3 * largest * steps))
    for start in range(0, job.frames.samples, count):
        part = slice(start * steps, (start + count) * steps)
        piece = pixels[part] if pixels.dtype == torch.uint8 else pixels[part].float()
        planes = resize(piece, job.geometry.size).permute(0, 3, 1, 2)
        planes = _arrange(job.geometry, planes, part, transfer)
        place = output[start : start + count]
        place.copy_(_paint(job, planes, part, transfer).view(place.shape))


def _arrange(
    geometry: Geometry, planes: torch.Tensor, part: slice, transfer: Transfer
) -> torch.Tensor:
    if geometry.resamples:
        rows, columns = transfer.move([each[part] for each in geometry.grid])
        return resample(planes.float(), rows + columns, geometry)
    if geometry.crops:
        planes = _crop(geometry, planes, geometry.corner[part], transfer)
    for chosen, axis in zip(geometry.reflections[:, part], (3, 2, None), strict=True):
        if chosen.any():
            reflected = planes.transpose(2, 3) if axis is None else planes.flip(axis)
            planes = torch.where(transfer.move(chosen).view(-1, 1, 1, 1), reflected, planes)
    return planes


def _crop(
    geometry: Geometry, planes: torch.Tensor, corner: NDArray[np.int64], transfer: Transfer
) -> torch.Tensor:
    if margin := geometry.settings.padding:
        planes = functional.pad(planes, [margin] * 4)
    windows = planes.unfold(2, geometry.crop[0], 1).unfold(3, geometry.crop[1], 1)
    frame, top, left = transfer.move(np.vstack([np.arange(len(corner)), corner.T]))
    return windows[frame, :, top, left]


def _paint(job: CameraJob, planes: torch.Tensor, part: slice, transfer: Transfer) -> torch.Tensor:
    """Channel by channel, since a GPU's matrix product may round to TF32."""
    colours = job.normalised
    matrix, black, white = transfer.move((colours.matrix[part], colours.black, colours.white))
    values = planes.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
    offset = black
    if colours.pivot is not None:
        weighted = transfer.move(colours.pivot[part]) * values.sum(2)[:, None]
        offset = black + weighted.sum(2, keepdim=True)
    result = torch.addcmul(offset, values[:, :1], matrix[:, :, :1])
    for channel in range(1, values.shape[1]):
        result.addcmul_(values[:, channel, None], matrix[:, :, channel, None])
    return result.clamp_(black, white) if job.jittered else result
