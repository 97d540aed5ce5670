"""The fast path of `backend="torch"` on a CPU: 8-bit frames go through native/pixels.c.

Each thread takes a few samples from decoding to the result, so they stay in its core's cache.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.backends.decoding import decode_into
from fastpipe.cameras.backends.resizing import resize_levels
from fastpipe.cameras.backends.tasks import Task, run_tasks, split_samples
from fastpipe.cameras.backends.torch_backend import TorchBackend
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.device import Allocate
from fastpipe.device.transfer import Transfer
from fastpipe.native import pixels as kernel


class NativeBackend:
    """See `Backend`. Other frames go to `TorchBackend`, as all do where the kernel is not built."""

    def __init__(self, threads: int, empty_host: Allocate) -> None:
        self._threads = threads
        self._empty_host = empty_host
        self._fallback = TorchBackend(Transfer(torch.device("cpu")), threads, empty_host)

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        tasks: list[Task] = []
        casts = []  # the kernel writes float32 only
        for number, (job, output) in enumerate(zip(jobs, outputs, strict=True)):
            if kernel is None or job.frames.dtype != torch.uint8:
                self._fallback.run([job], [output])
                continue
            floats = output
            if output.dtype != torch.float32:
                floats = self._empty_host(output.shape, torch.float32)
                casts.append((output, floats))
            pixels = None if job.frames.pixels is None else job.frames.pixels.numpy(force=True)
            _ = job.geometry.matrix  # cached now, or every thread would compute it
            windows = floats.numpy() if floats.ndim == 5 else floats.numpy()[:, None]
            for samples in split_samples(job, self._threads, later=len(jobs) - 1 - number):
                tasks.append(partial(_transform, job, pixels, samples, windows))
        run_tasks(tasks, self._threads)
        for output, floats in casts:
            output.copy_(floats)


def _transform(
    job: CameraJob, pixels: NDArray[np.uint8] | None, samples: range, output: NDArray[np.float32]
) -> None:
    """Fill these samples of `output`, (B, T, C, H, W). `pixels` is None for encoded frames."""
    geometry, frames = job.geometry, job.frames.of_samples(samples)
    part = slice(frames.start, frames.stop)
    if pixels is None:
        stored = np.empty((len(frames), *geometry.size, 3), np.uint8)
        decode_into(job.frames, geometry.regions, frames, stored)
    elif geometry.regions is None:
        stored = pixels[part]
    else:
        stored = resize_levels(pixels[part], geometry.regions[part], geometry.size)
    matrix, pivot = job.mixing.part(part) if job.mixing else (None, None)
    kernel.transform(
        stored,
        geometry.matrix[part],
        b"" if matrix is None else matrix,
        b"" if pivot is None else pivot,
        job.scale,
        output[samples.start : samples.stop],
        geometry.resamples,
        not geometry.reaches_outside,
    )
