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
    chosen = parse_device(device) or torch.device(accelerator() or "cpu")
    if chosen.type == "cuda":
        return _cuda_device(chosen)
    if chosen.type == "cpu":
        return torch.device("cpu")
    try:
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _unavailable(chosen, str(error).splitlines()[0]) from None


def accelerator() -> str | None:
    """The kind of device that this machine has, found without initialising it."""
    backends = {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}
    return next((name for name, backend in backends.items() if backend.is_available()), None)


def _cuda_device(chosen: torch.device) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index: int | None = chosen.index
    if (index or 0) >= count:
        raise _unavailable(chosen, f"PyTorch {torch.__version__} sees {count} CUDA devices")
    if index is None:
        index = torch.cuda.current_device()
        # GPU 0 is current by default, so a rank takes its own GPU, unless its tensors are all
        # elsewhere. (A checkpoint often loads onto GPU 0 as well, by accident.)
        if index == 0 and (rank := _local_rank()) is not None:
            choices = (rank % count, *range(count))
            index = next((gpu for gpu in choices if torch.cuda.memory_allocated(gpu)), choices[0])
    return torch.device("cuda", index)


def _local_rank() -> int | None:
    """`torch.multiprocessing.spawn` sets no variable, so the rank in the group stands in."""
    for name in _LOCAL_RANK:
        if (value := os.environ.get(name, "")).isdecimal():
            return int(value)
    is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_grouped else None


def _unavailable(device: torch.device, reason: str) -> ValueError:
    return ValueError(
        f"device={str(device)!r} is not available ({reason}). With device=None, fastpipe uses the "
        "accelerator where there is one, and the CPU otherwise."
    )
