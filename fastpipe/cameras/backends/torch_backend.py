"""Batched torch operations, on any device. None of them waits for an accelerator."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fastpipe.cameras.backends.decoding import decode_into
from fastpipe.cameras.backends.resizing import resize
from fastpipe.cameras.backends.tasks import Task, run_tasks, split_samples
from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.device import Allocate
from fastpipe.device.transfer import Transfer

# The most bytes of float frames to work on at once. A CPU is fastest when they fit in its cache.
_CPU_BYTES = 2 * 2**20
_ACCELERATOR_BYTES = 256 * 2**20


class TorchBackend:
    """See `Backend`. Encoded frames are decoded on CPU threads, into memory from `empty_host`."""

    def __init__(self, transfer: Transfer, threads: int, empty_host: Allocate) -> None:
        self._transfer = transfer
        self._threads = threads
        self._empty_host = empty_host

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        sources = []
        tasks: list[Task] = []
        for number, job in enumerate(jobs):
            pixels = job.frames.pixels
            if pixels is None:
                shape = len(job.frames.encoded), *job.geometry.size, 3
                pixels = self._empty_host(shape, torch.uint8)
                for samples in split_samples(job, self._threads, later=len(jobs) - 1 - number):
                    frames = job.frames.of_samples(samples)
                    place = pixels.numpy()[frames.start : frames.stop]
                    tasks.append(
                        partial(decode_into, job.frames, job.geometry.regions, frames, place)
                    )
            sources.append(pixels)
        run_tasks(tasks, self._threads)
        for job, pixels, output in zip(jobs, sources, outputs, strict=True):
            _transform(job, self._transfer.move(pixels), output, self._transfer)


def _transform(
    job: CameraJob, pixels: torch.Tensor, output: torch.Tensor, transfer: Transfer
) -> None:
    """Fill `output`, (B, [T,] C, H, W), from `pixels`, (B * T, H, W, C), on the same device."""
    steps = job.frames.steps
    regions = None if job.frames.encoded else job.geometry.regions  # decoding has applied them
    largest = max(map(math.prod, (pixels.shape[1:3], job.geometry.size, job.geometry.crop)))
    most_bytes = _CPU_BYTES if output.is_cpu else _ACCELERATOR_BYTES
    count = max(1, most_bytes // (4 * max(3, job.channels) * largest * steps))
    for start in range(0, job.frames.samples, count):
        part = slice(start * steps, (start + count) * steps)
        frames = pixels[part] if pixels.dtype == torch.uint8 else pixels[part].float()
        if regions is not None:
            frames = resize(frames, regions[part], job.geometry.size, transfer)
        planes = _apply_geometry(job.geometry, frames.permute(0, 3, 1, 2), part, transfer)
        place = output[start : start + count]
        place.copy_(_apply_colours(job, planes, part, transfer).view(place.shape))


def _apply_geometry(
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


def resample(planes: torch.Tensor, grid: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    outside = "zeros" if geometry.reaches_outside else "border"
    return functional.grid_sample(planes, grid.permute(0, 2, 3, 1), "bilinear", outside, False)


def _crop(
    geometry: Geometry, planes: torch.Tensor, corner: NDArray[np.int64], transfer: Transfer
) -> torch.Tensor:
    if margin := geometry.settings.padding:
        planes = functional.pad(planes, [margin] * 4)
    windows = planes.unfold(2, geometry.crop[0], 1).unfold(3, geometry.crop[1], 1)
    frame, top, left = transfer.move(np.vstack([np.arange(len(corner)), corner.T]))
    return windows[frame, :, top, left]


def _apply_colours(
    job: CameraJob, planes: torch.Tensor, part: slice, transfer: Transfer
) -> torch.Tensor:
    """Channel by channel, since a GPU's matrix product may round to TF32."""
    black, white, gain = transfer.move(job.scale)
    values = planes.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
    if job.mixing is None:
        return torch.mul(values, gain).add_(black)
    colours, offset = job.mixing, black
    matrix = transfer.move(colours.matrix[part])
    if colours.pivot is not None:
        weighted = transfer.move(colours.pivot[part]) * values.sum(2)[:, None]
        offset = black + weighted.sum(2, keepdim=True)
    # A CPU vectorises only those operations that broadcast at most one number over the pixels.
    result: torch.Tensor = (values[:, :1] * matrix[:, :, :1]).add_(offset)
    for channel in range(1, values.shape[1]):
        result.addcmul_(values[:, channel, None], matrix[:, :, channel, None])
    return result.clamp_min_(black).clamp_max_(white) if job.jittered else result
