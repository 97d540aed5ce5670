"""`backend="torch"` on a CPU: 8-bit frames go through the pixel kernel, or else through numpy.

Each thread takes a few samples from decoding to the result, so they stay in its core's cache.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.backends import numpy_transform
from fastpipe.cameras.backends.decoding import decode_into
from fastpipe.cameras.backends.resizing import resize_levels
from fastpipe.cameras.backends.tasks import MOST_TASK_PIXELS, Task, run_tasks, split_samples
from fastpipe.cameras.backends.torch_backend import TorchBackend
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.device import Allocate
from fastpipe.device.transfer import Transfer
from fastpipe.native import pixels as kernel

_MOST_NUMPY_PIXELS = 2**18  # in a task, since numpy passes over them several times as floats


class NativeBackend:
    """See `Backend`. Frames of other types go to `TorchBackend`."""

    def __init__(self, threads: int, empty_host: Allocate) -> None:
        self._threads = threads
        self._empty_host = empty_host
        self._fallback = TorchBackend(Transfer(torch.device("cpu")), threads, empty_host)

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        tasks: list[Task] = []
        casts = []  # tasks write float32 only
        most = _MOST_NUMPY_PIXELS if kernel is None else MOST_TASK_PIXELS
        for number, (job, output) in enumerate(zip(jobs, outputs, strict=True)):
            if job.frames.dtype != torch.uint8:
                self._fallback.run([job], [output])
                continue
            floats = output
            if output.dtype != torch.float32:
                floats = self._empty_host(output.shape, torch.float32)
                casts.append((output, floats))
            pixels = None if job.frames.pixels is None else job.frames.pixels.numpy(force=True)
            _ = job.geometry.matrix  # cached now, or every thread would compute it
            windows = floats.numpy() if floats.ndim == 5 else floats.numpy()[:, None]
            for samples in split_samples(job, self._threads, len(jobs) - 1 - number, most):
                place = windows[samples.start : samples.stop]
                tasks.append(partial(self._transform, job, pixels, samples, place))
        run_tasks(tasks, self._threads)
        for output, floats in casts:
            output.copy_(floats)

    def _transform(
        self,
        job: CameraJob,
        pixels: NDArray[np.uint8] | None,
        samples: range,
        output: NDArray[np.float32],
    ) -> None:
        """Fill `output`, (B, T, C, H, W), with these samples. `pixels` is None if encoded."""
        geometry, frames = job.geometry, job.frames.of_samples(samples)
        part = slice(frames.start, frames.stop)
        if pixels is None:
            stored = np.empty((len(frames), *geometry.size, 3), np.uint8)
            decode_into(job.frames, geometry.regions, frames, stored)
        elif geometry.regions is None:
            stored = pixels[part]
        else:
            stored = resize_levels(pixels[part], geometry.regions[part], geometry.size)
        if kernel is None:
            numpy_transform.transform(job, stored, part, output, self._empty_host)
            return
        mixing = job.mixing.part(part) if job.mixing else (None, None)
        kernel.transform(
            stored,
            geometry.matrix[part],
            *(b"" if each is None else each for each in mixing),
            job.scale,
            output,
            geometry.resamples,
            not geometry.reaches_outside,
        )
