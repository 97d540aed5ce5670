"""Rate, CPU time and peak memory of a loader, with its worker processes."""

import contextlib
import gc
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import psutil

_SAMPLING_SECONDS = 0.05
_WORKER_SAMPLING_SECONDS = 1.0  # reading a worker's unique memory (USS) is slow


@dataclass(frozen=True)
class Result:
    samples_per_second: float
    cpu_seconds_per_sample: float
    peak_bytes: int  # above the level before the loader was made
    epochs: float


class MemoryWatch:
    """Follows the growth of this process, plus what its workers do not share with it."""

    def __init__(self) -> None:
        self._process, self._done = psutil.Process(), threading.Event()
        self._before = self._process.memory_info().rss
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.peak_bytes = 0

    def __enter__(self) -> "MemoryWatch":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        in_workers, workers_due, is_last = 0, 0.0, False
        while not is_last:
            is_last = self._done.wait(_SAMPLING_SECONDS)
            if is_last or time.monotonic() >= workers_due:
                in_workers = int(_over_workers(lambda worker: worker.memory_full_info().uss))
                workers_due = time.monotonic() + _WORKER_SAMPLING_SECONDS
            own = self._process.memory_info().rss - self._before
            self.peak_bytes = max(self.peak_bytes, own + in_workers)


def measure(
    make_loader: Callable[[], Any],
    seconds: float,
    report: Callable[[float], Any],
    epochs: Literal["all", "one", "first", "later"] = "all",
) -> Result:
    """Run for about `seconds`. `report` is told the share of that time gone.

    `epochs="first"` makes a new loader for each epoch, so that nothing is cached. "one" stops
    after one epoch, for a cache that outlives its loader. "later" leaves the first epoch untimed.
    Timing starts once every worker has given a batch, and covers equally many from each.
    """
    gc.collect()
    with MemoryWatch() as memory:
        loader = make_loader()
        workers = getattr(loader, "num_workers", 0)
        batches = _endless(loader, make_loader if epochs == "first" else None)
        for _ in range(len(loader) if epochs == "later" else workers):
            next(batches)
        began, cpu_before = time.perf_counter(), _cpu_seconds()
        samples = count = 0
        elapsed = 0.0
        most = max(1, len(loader) - workers) if epochs == "one" else math.inf
        while (elapsed < seconds and count < most) or count % max(1, workers):
            samples += next(batches)
            count += 1
            elapsed = time.perf_counter() - began
            report(min(1.0, elapsed / seconds))
        cpu = _cpu_seconds() - cpu_before
    return Result(samples / elapsed, cpu / samples, memory.peak_bytes, count / len(loader))


def _endless(loader: Any, make_next: Callable[[], Any] | None) -> Iterator[int]:
    """Takes batches for ever, and yields their sizes."""
    while True:
        left = len(loader.dataset)
        for _ in loader:
            yield min(left, loader.batch_size)
            left -= loader.batch_size
        if make_next is not None:
            loader.close()
            loader = make_next()


def _cpu_seconds() -> float:
    return time.process_time() + _over_workers(lambda worker: sum(worker.cpu_times()[:2]))


def _over_workers(read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or may not be read
            total += read(worker)
    return total
