"""The backend that needs no DALI: it shares a batch's work between threads and the device."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from fastpipe.cameras.backends import accelerator, host
from fastpipe.cameras.backends.decoding import decode_into
from fastpipe.cameras.backends.resizing import resize
from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.device import Allocate
from fastpipe.device.transfer import Transfer

Task = Callable[[], None]
_TASKS_PER_THREAD = 4  # so that the threads end a batch at about the same time
_LEAST_TASK_PIXELS = 2**17  # less is not worth a thread


class HostBackend:
    """See `Backend`. `empty` makes host tensors."""

    def __init__(self, threads: int, empty: Allocate) -> None:
        self._threads = threads
        self._empty = empty

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        floats = [
            each if each.dtype == torch.float32 else self._empty(each.shape, torch.float32)
            for each in outputs
        ]
        tasks: list[Task] = []
        for job, output in zip(jobs, floats, strict=True):
            pixels = None if job.frames.pixels is None else job.frames.pixels.cpu()
            if pixels is not None and pixels.dtype != torch.uint8:
                # Here, since torch has threads of its own for this.
                pixels = resize(pixels.float(), job.geometry.size)
            _ = job.normalised, job.geometry.matrix  # now, or the threads would queue for them
            for samples in _shares(job, len(jobs), self._threads):
                tasks.append(partial(host.transform, job, pixels, samples, output.numpy()))
        _run_all(tasks, self._threads)
        for output, values in zip(outputs, floats, strict=True):
            if values is not output:
                output.copy_(values)


class AcceleratorBackend:
    """See `Backend`. Only decoding stays on the host, into memory from `empty_pinned`."""

    def __init__(self, transfer: Transfer, threads: int, empty_pinned: Allocate) -> None:
        self._transfer = transfer
        self._threads = threads
        self._empty_pinned = empty_pinned

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        sources = []
        tasks: list[Task] = []
        for job in jobs:
            frames, pixels = job.frames, job.frames.pixels
            if pixels is None:
                pixels = self._empty_pinned(
                    (len(frames.encoded), *job.geometry.size, 3), torch.uint8
                )
                for samples in _shares(job, len(jobs), self._threads):
                    start, stop = samples.start * frames.steps, samples.stop * frames.steps
                    place = pixels.numpy()[start:stop]
                    tasks.append(partial(decode_into, frames, range(start, stop), place))
            sources.append(pixels)
        _run_all(tasks, self._threads)
        for job, pixels, output in zip(jobs, sources, outputs, strict=True):
            accelerator.transform(job, self._transfer.move(pixels), output, self._transfer)


def _shares(job: CameraJob, cameras: int, threads: int) -> list[range]:
    """A job's samples, cut into tasks."""
    samples = range(job.frames.samples)
    even = len(samples) * cameras / (threads * _TASKS_PER_THREAD)
    least = _LEAST_TASK_PIXELS / (math.prod(job.frames.sizes[0]) * job.frames.steps)
    count = math.ceil(max(even, least))
    return [samples[start : start + count] for start in samples[::count]]


def _run_all(tasks: list[Task], threads: int) -> None:
    """Raises the error of the first task that has one, whichever failed soonest."""
    waiting, errors = enumerate(tasks), {}

    def work() -> None:
        for number, task in waiting:
            try:
                task()
            except Exception as error:
                errors[number] = error

    # These threads cannot outlive an abandoned pass. This one works too, while they start.
    with ThreadPoolExecutor(threads, "fastpipe-cameras") as pool:
        for _ in range(min(threads, len(tasks)) - 1):
            pool.submit(work)
        work()
    if errors:
        raise errors[min(errors)]
