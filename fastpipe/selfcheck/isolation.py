"""Runs trials in another process, so that a crash, a hang or a CUDA error ends only one."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil

_T = TypeVar("_T")


class Isolated:
    """A child process that runs functions. It starts at the first call, and again after `close`."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._process: psutil.Process | None = None

    def call(self, seconds: float, function: Callable[..., _T], *arguments: Any) -> _T:
        """Raises the function's error, `futures.TimeoutError` or `futures.BrokenExecutor`."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process = psutil.Process(self._pool.submit(_prepare).result())
        return self._pool.submit(function, *arguments).result(seconds)

    def close(self) -> None:
        """End the process, and any workers that it has started."""
        if self._process is not None:
            with suppress(psutil.NoSuchProcess):
                for process in [*self._process.children(recursive=True), self._process]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._pool = self._process = None


def _prepare() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this one
    # A DataLoader's workers should use the platform's default start method, not our "spawn".
    multiprocessing.set_start_method(None, force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return os.getpid()


def _end_with_parent() -> None:
    """Exit if the parent is killed, or this process would hold the GPU's memory for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
