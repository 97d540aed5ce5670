"""The torch backend's work on an accelerator: batched operations, none of which waits for it."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fastpipe.cameras.jobs import CameraJob
from fastpipe.cameras.resizing import resize
from fastpipe.device.transfer import Transfer

_PIECE_BYTES = 256 * 2**20  # of frames as floats; bounds the memory that a large batch needs


def transform(
    job: CameraJob, pixels: torch.Tensor, output: torch.Tensor, transfer: Transfer
) -> None:
    """Fill `output`, (B, T, C, H, W), from `pixels`, (B * T, H, W, C), on the same device."""
    steps = job.frames.steps
    largest = max(math.prod(pixels.shape[1:3]), math.prod(job.size))
    count = max(1, _PIECE_BYTES // (4 * 3 * largest * steps))
    for start in range(0, job.frames.samples, count):
        part = slice(start * steps, (start + count) * steps)
        piece = pixels[part] if pixels.dtype == torch.uint8 else pixels[part].float()
        planes = _crop(job, resize(piece, job.size).permute(0, 3, 1, 2), job.corner[part], transfer)
        if job.flip[part].any():
            flip = transfer.move(job.flip[part]).view(-1, 1, 1, 1)
            planes = torch.where(flip, planes.flip(3), planes)
        place = output[start : start + count]
        place.copy_(_paint(job, planes, part, transfer).view(place.shape))


def _crop(
    job: CameraJob, planes: torch.Tensor, corner: NDArray[np.int64], transfer: Transfer
) -> torch.Tensor:
    if not job.crops:
        return planes
    if margin := job.settings.padding:
        planes = functional.pad(planes, [margin] * 4)
    windows = planes.unfold(2, job.crop[0], 1).unfold(3, job.crop[1], 1)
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
