"""Spreads a batch's work on the CPU over threads."""

import math
from collections.abc import Callable

from fastpipe.cameras.plan.jobs import CameraJob
from fastpipe.support.parallel import map_concurrently

Task = Callable[[], None]
_LEAST_TASK_PIXELS = 2**17  # less is not worth a thread
MOST_TASK_PIXELS = 2**21  # more would not stay in the CPU's cache after decoding


def split_samples(
    job: CameraJob, threads: int, later: int, most: int = MOST_TASK_PIXELS
) -> list[range]:
    """A job's samples, cut into one range for each task. `later` more jobs follow it.

    Tasks have up to `most` pixels, and grow smaller towards the end, so that the threads end a
    batch at about the same time.
    """
    samples, pixels = range(job.frames.samples), job.pixels / job.frames.samples
    if pixels * len(samples) <= _LEAST_TASK_PIXELS:
        return [samples]
    tasks, start = [], 0
    while start < len(samples):
        share = (len(samples) * (1 + later) - start) / (2 * threads)
        count = math.ceil(max(min(share, most / pixels), _LEAST_TASK_PIXELS / pixels))
        tasks.append(samples[start : start + count])
        start += count
    return tasks


def run_tasks(tasks: list[Task], threads: int) -> None:
    """If several fail, the error raised is that of the first in the list."""
    map_concurrently(lambda task: task(), tasks, most=threads)
