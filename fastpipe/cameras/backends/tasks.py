"""Spreads a batch's work on the CPU over threads."""

import math
from collections.abc import Callable

from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.support.parallel import map_concurrently

Task = Callable[[], None]
_TASKS_PER_THREAD = 4  # so that the threads end a batch at about the same time
_LEAST_TASK_PIXELS = 2**17  # less is not worth a thread


def split_samples(job: CameraJob, cameras: int, threads: int) -> list[range]:
    """A job's samples, cut into one range for each task."""
    samples = range(job.frames.samples)
    even = len(samples) * cameras / (threads * _TASKS_PER_THREAD)
    least = _LEAST_TASK_PIXELS / (math.prod(job.frames.sizes[0]) * job.frames.steps)
    count = math.ceil(max(even, least))
    return [samples[start : start + count] for start in samples[::count]]


def run_tasks(tasks: list[Task], threads: int) -> None:
    """If several fail, the error raised is that of the first in the list."""
    map_concurrently(lambda task: task(), tasks, most=threads)
