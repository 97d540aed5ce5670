"""Geometry and colour for 8-bit frames on a CPU, where the pixel kernel is not built.

numpy takes half of torch's time for this. Each call stays on the thread that makes it, since a
library's own threads would spin while they wait for cores that are busy with decoding.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastpipe.cameras.backends.torch_backend import resample
from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.device import Allocate

# Pixels in one call. For more, BLAS and torch would use threads.
_MOST_MIXED, _MOST_RESAMPLED = 2**15, 2**13


def transform(
    job: CameraJob,
    stored: NDArray[np.uint8],
    part: slice,
    output: NDArray[np.float32],
    empty_host: Allocate,
) -> None:
    """Fill `output`, (B, T, C, H, W), from `stored`, which is the job's `part` of the frames."""
    apply_geometry = _resample if job.geometry.resamples else _crop_and_reflect
    planes = apply_geometry(job.geometry, stored.transpose(0, 3, 1, 2), part)
    lead, (black, white, gain) = output.shape[:2], job.scale
    result = output.reshape(*lead, job.channels, -1)  # a view, since each plane is contiguous
    values = empty_host((*lead, planes.shape[1], result.shape[3]), torch.float32).numpy()
    values[...] = planes.reshape(values.shape)
    if job.mixing is None:
        values *= gain
        np.add(values, black, out=result)
        return
    matrix, pivot = job.mixing.part(part)
    matrix = matrix.reshape(*lead, job.channels, -1)
    for start in range(0, values.shape[3], _MOST_MIXED):
        pixels = np.s_[..., start : start + _MOST_MIXED]
        np.matmul(matrix, values[pixels], out=result[pixels])
    contrast = 0 if pivot is None else pivot.reshape(matrix.shape) @ values.sum(3, keepdims=True)
    result += black + contrast
    result.clip(black, white, out=result)


def _resample(geometry: Geometry, planes: NDArray[Any], part: slice) -> NDArray[Any]:
    rows, columns = geometry.grid
    grid, planes = torch.from_numpy(rows[part] + columns[part]), np.ascontiguousarray(planes)
    count = max(1, _MOST_RESAMPLED // math.prod(geometry.crop))
    pieces = zip(
        torch.from_numpy(planes.astype(np.float32)).split(count), grid.split(count), strict=True
    )
    return np.concatenate([resample(*piece, geometry).numpy() for piece in pieces])


def _crop_and_reflect(geometry: Geometry, planes: NDArray[Any], part: slice) -> NDArray[Any]:
    if margin := geometry.settings.padding:
        planes = np.pad(planes, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
    top, left = geometry.corner[part].T
    windows = sliding_window_view(planes, geometry.crop, (2, 3))
    planes = np.ascontiguousarray(windows[np.arange(len(planes)), :, top, left])
    for chosen, axis in zip(geometry.reflections[:, part], (3, 2, None), strict=True):
        if chosen.any():
            some = planes[chosen]
            planes[chosen] = some.swapaxes(2, 3) if axis is None else np.flip(some, axis)
    return planes
