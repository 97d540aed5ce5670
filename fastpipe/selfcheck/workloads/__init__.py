"""What `fastpipe selfcheck --report` times, and the benchmarks with it.

A workload is a context manager that sets everything up, and yields a function. Each call of that
does one round of the work, waits for the device, and returns the number of samples.
"""

from collections.abc import Callable

import torch

TimedRound = Callable[[], int]
_CYCLES_PER_MILLISECOND = 1_500_000  # roughly; no check depends on it


def hold_back(device: torch.device, milliseconds: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for about this long."""
    with torch.cuda.device(device):
        torch.cuda._sleep(milliseconds * _CYCLES_PER_MILLISECOND)
