"""What `fastpipe selfcheck` runs.

A check takes a device and returns one line on what it saw. It raises `Skipped` if it cannot run
here, and anything else if it fails.
"""

from typing import Any, NamedTuple

import torch


class Observed(NamedTuple):
    """What came of a check or a workload."""

    outcome: str  # "passed", "FAILED", "skipped" or "timed"
    detail: str
    samples_per_second: float | None = None
    data: dict[str, Any] | None = None  # for the saved report alone


class Skipped(Exception):
    """The check cannot run on this machine. The message says why."""


def require_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise Skipped("needs a CUDA device")


def expect(condition: object, failure: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(failure)
