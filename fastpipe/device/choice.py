"""What `device=None` means."""

import os

import torch

DeviceLike = torch.device | str | int | None
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def parse_device(device: DeviceLike) -> torch.device | None:
    """Check the argument without waking an accelerator. A number is a CUDA device."""
    if device is None:
        return None
    try:
        return torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device={device!r} is not a device: give "cpu", "cuda", "cuda:1", "mps", a '
            "torch.device, or None for this machine's accelerator"
        ) from None


def resolve_device(device: DeviceLike = None) -> torch.device:
    """The device itself, equal to the `.device` of the tensors on it. Call on the user's thread."""
    chosen = parse_device(device) or torch.device(_accelerator())
    if chosen.type == "cuda":
        return _cuda_device(chosen)
    if chosen.type == "cpu":
        return torch.device("cpu")
    try:
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _unavailable(chosen, str(error).splitlines()[0]) from None


def _accelerator() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "xpu" if torch.xpu.is_available() else "cpu"


def _cuda_device(chosen: torch.device) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index: int | None = chosen.index
    if (index or 0) >= count:
        raise _unavailable(chosen, f"PyTorch {torch.__version__} sees {count} CUDA devices")
    if index is None:
        index = torch.cuda.current_device()
        # GPU 0 is current by default, so it counts as the user's choice only if it holds tensors
        # and the local rank's GPU holds none. (A checkpoint often loads onto GPU 0 by accident.)
        rank, in_use = _local_rank() % count, torch.cuda.memory_allocated
        if index == 0 and rank and (in_use(rank) or not in_use(0)):
            index = rank
    return torch.device("cuda", index)


def _local_rank() -> int:
    values = (os.environ.get(name, "") for name in _LOCAL_RANK)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _unavailable(device: torch.device, reason: str) -> ValueError:
    return ValueError(
        f"device={str(device)!r} is not available ({reason}). With device=None, fastpipe uses the "
        "accelerator where there is one, and the CPU otherwise."
    )
