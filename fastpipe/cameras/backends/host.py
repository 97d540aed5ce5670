"""The torch backend's work on a CPU, a few samples at a time.

Not in torch, where each operation spreads over all cores by itself. Here every thread of a pool
keeps its own frames in its own cache from decoding to the result. 8-bit frames go through pixels.c
where that is built, and all others through numpy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastpipe.cameras.backends.decoding import decode_into
from fastpipe.cameras.backends.resizing import resample, resize
from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.native import pixels as kernel

Floats = NDArray[np.float32]
_CACHE_BYTES = 640 * 1024  # of floats at once; with the result, about a core's cache
_BLOCK_PIXELS = 28_000  # in one matrix product; on more, BLAS would start threads of its own
_REFLECTIONS: list[Callable[[Floats], Floats]] = [
    lambda values: values[..., ::-1],
    lambda values: values[..., ::-1, :],
    lambda values: values.swapaxes(2, 3),
]


def transform(job: CameraJob, pixels: torch.Tensor | None, samples: range, output: Floats) -> None:
    """Fill these samples of `output`, (B, T, C, H, W). `pixels` is None for encoded frames."""
    steps, geometry = job.frames.steps, job.geometry
    frames = range(samples.start * steps, samples.stop * steps)
    if pixels is None:
        stored = np.empty((len(frames), *geometry.size, 3), np.uint8)
        decode_into(job.frames, frames, stored)
    else:
        stored = resize(pixels[frames.start : frames.stop], geometry.size).numpy()
    fill = _in_c if kernel and stored.dtype == np.uint8 else _in_numpy
    fill(job, stored, samples, output)


def _in_c(job: CameraJob, stored: NDArray[Any], samples: range, output: Floats) -> None:
    steps, geometry = job.frames.steps, job.geometry
    part = slice(samples.start * steps, samples.stop * steps)
    matrix, pivot, black, white = job.normalised
    limits = (black, white) if job.jittered else (black - np.inf, white + np.inf)
    kernel.transform(
        stored,
        np.ascontiguousarray(geometry.matrix[part]),
        np.ascontiguousarray(matrix[part]),
        b"" if pivot is None else np.ascontiguousarray(pivot[part]),
        np.array([black, *limits]),
        output[samples.start : samples.stop],
        geometry.resamples,
        not geometry.reaches_outside,
    )


def _in_numpy(job: CameraJob, stored: NDArray[Any], samples: range, output: Floats) -> None:
    steps, geometry = job.frames.steps, job.geometry
    frames = range(samples.start * steps, samples.stop * steps)
    output = output.reshape(*output.shape[:3], -1)  # a view: only samples may lie apart
    planes: NDArray[np.generic] = stored.transpose(0, 3, 1, 2)
    if geometry.crops and not geometry.resamples:
        planes = _crop(geometry, planes, geometry.corner[frames.start : frames.stop])

    count = max(1, _CACHE_BYTES // (4 * planes[0].size * steps))
    scratch = np.empty((count * steps, *planes.shape[1:]), np.float32)
    for start in samples[::count]:
        stop = min(start + count, samples.stop)
        part = slice(start * steps, stop * steps)
        values = scratch[: part.stop - part.start]
        values[...] = planes[part.start - frames.start : part.stop - frames.start]
        values = (_resample if geometry.resamples else _reflect)(geometry, values, part)
        _paint(job, values.reshape(*values.shape[:2], -1), part, output[start:stop])


def _crop(
    geometry: Geometry, planes: NDArray[np.generic], corner: NDArray[np.int64]
) -> NDArray[np.generic]:
    if margin := geometry.settings.padding:
        count, channels, height, width = planes.shape
        shape = count, channels, height + 2 * margin, width + 2 * margin
        planes, inside = np.zeros_like(planes, shape=shape), planes
        planes[:, :, margin:-margin, margin:-margin] = inside
    windows = sliding_window_view(planes, geometry.crop, axis=(2, 3))
    crops: NDArray[np.generic] = windows[np.arange(len(corner)), :, corner[:, 0], corner[:, 1]]
    return crops


def _reflect(geometry: Geometry, values: Floats, part: slice) -> Floats:
    for chosen, reflect in zip(geometry.reflections[:, part], _REFLECTIONS, strict=True):
        if chosen.any():
            values[chosen] = reflect(values[chosen])
    return values


def _resample(geometry: Geometry, values: Floats, part: slice) -> Floats:
    rows, columns = geometry.grid
    grid = torch.from_numpy(rows[part] + columns[part])
    return resample(torch.from_numpy(values), grid, geometry).numpy()


def _paint(job: CameraJob, values: Floats, part: slice, output: Floats) -> None:
    matrix, pivot, black, white = job.normalised
    offset = black
    if pivot is not None:
        offset = black + pivot[part] @ np.einsum("ncp->nc", values)[:, :, None]
        offset = offset.reshape(*output.shape[:3], 1)
    matrix = matrix[part].reshape(*output.shape[:3], -1)
    values = values.reshape(*output.shape[:2], *values.shape[1:])
    product = np.multiply if values.shape[2] == 1 else np.matmul
    for start in range(0, output.shape[3], _BLOCK_PIXELS):
        block = output[..., start : start + _BLOCK_PIXELS]
        product(matrix, values[..., start : start + _BLOCK_PIXELS], out=block)
        block += offset
        if job.jittered:
            block.clip(black, white, out=block)
