"""Explains what goes wrong when data on a GPU meets DataLoader's workers or its pinning."""

import sys
from types import FrameType

import torch
from torch.utils.data import get_worker_info

_FRAMES_SEARCHED = 12  # room for a few Subsets and other wrappers


def refuse_workers_and_pinning(device: torch.device) -> None:
    if device.type == "cpu":
        return
    if get_worker_info() is not None:
        cause = "worker processes cannot use it (num_workers)"
    elif _called_by_pinning_loader():
        cause = "only host memory can be pinned (pin_memory)"
    else:
        return
    raise RuntimeError(
        f"this PreloadedDataset is on {device} already, and {cause}. Replace DataLoader with "
        "fastpipe.PreloadedLoader, which is also far faster, or give the DataLoader "
        "num_workers=0 and pin_memory=False."
    )


def _called_by_pinning_loader() -> bool:
    """A dataset is told nothing of its loader, and so has to look up the stack."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_name == "_next_data":
            return bool(getattr(frame.f_locals.get("self"), "_pin_memory", False))
        frame = frame.f_back
    return False
