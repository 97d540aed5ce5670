"""The camera pipeline's checks."""

import torch

from fastpipe.cameras.backends.dali_graph import import_dali
from fastpipe.selfcheck.camera_backend import check_backend
from fastpipe.selfcheck.checks import Skipped


def torch_backend(device: torch.device) -> str:
    return check_backend(device, "torch")


def dali_backend(device: torch.device) -> str:
    require_dali(device)
    return check_backend(device, "dali")


def require_dali(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise Skipped(f"DALI does not run on {device.type}")
    try:
        import_dali()
    except ImportError as error:
        raise Skipped(str(error)) from error
