"""The machine, the versions and the switches that a run's speed depends on."""

import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import fastpipe
from fastpipe.device.choice import accelerator
from fastpipe.diagnosis.measure.measurements import BatchValue, Setting, Setup
from fastpipe.support.cpus import usable_cores

# Exact names, never prefixes: reports get shared, and a prefix might one day match a secret.
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "MKL_NUM_THREADS",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCHDYNAMO_DISABLE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_COMPILE_DISABLE",
    "TORCH_DISTRIBUTED_DEBUG",
    "WORLD_SIZE",
)
_LIBRARIES = ("torch", "numpy", "zarr", "torchvision", "lightning", "accelerate", "transformers")
_FLAGS: dict[str, Any] = {
    "anomaly_detection": torch.is_anomaly_enabled,
    "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "default_dtype": lambda: str(torch.get_default_dtype()),
    "threads": torch.get_num_threads,
    "float32_matmul_precision": torch.get_float32_matmul_precision,
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
}


def describe_setup(
    batch: list[BatchValue],
    loader: dict[str, Setting],
    model: nn.Module | None,
    device: torch.device,
) -> Setup:
    environment: dict[str, Setting] = {
        name: os.environ[name] for name in _VARIABLES if name in os.environ
    }
    return Setup(batch, loader, _model(model), _machine(device), _versions(), _flags(), environment)


class AutocastListener(TorchFunctionMode):
    """Records the autocast dtype, which can be seen only while the step runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        self.dtype: Setting = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.is_autocast_enabled(self._kind):
            self.dtype = str(torch.get_autocast_dtype(self._kind)).removeprefix("torch.")
        return func(*args, **(kwargs or {}))


class CpuMeter:
    """Tells whether other processes have left this one enough cores since it was made."""

    def __init__(self) -> None:
        self._start = self._read()

    def is_crowded(self, threads: int) -> bool:
        wall, idle, ours = (now - then for now, then in zip(self._read(), self._start, strict=True))
        wanted = min(threads, psutil.cpu_count() or 1)
        # The system counts in ticks of some milliseconds, too coarse for a shorter time.
        return wall > 0.1 and (idle + ours) / wall < wanted - 0.5

    @staticmethod
    def _read() -> tuple[float, float, float]:
        times = psutil.cpu_times()
        return time.perf_counter(), times.idle + getattr(times, "iowait", 0), time.process_time()


def other_gpu_processes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    uuid = str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))
    command = ["nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=2).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return count_others(listing, uuid) if uuid or torch.cuda.device_count() == 1 else 0


def count_others(listing: str, uuid: str) -> int:
    """All but one of the GPU's processes: in a container, ours is listed under another number."""
    rows = {line.strip() for line in listing.splitlines() if line.startswith("GPU-")}
    return max(0, sum(uuid in row for row in rows) - 1)


def _model(model: nn.Module | None) -> dict[str, Setting]:
    if model is None:
        return {}
    weights = list(model.parameters())
    return {
        "kind": type(model).__name__,
        "weights": sum(weight.numel() for weight in weights),
        "trained_weights": sum(weight.numel() for weight in weights if weight.requires_grad),
        "dtypes": ", ".join(sorted({str(weight.dtype) for weight in weights})),
        "devices": ", ".join(sorted({str(weight.device) for weight in weights})),
        "training": model.training,
    }


def _machine(device: torch.device) -> dict[str, Setting]:
    machine: dict[str, Setting] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": usable_cores(),
        "accelerator": accelerator(),
    }
    if device.type == "cuda":
        machine["gpu"] = torch.cuda.get_device_name(device)
    return machine


def _versions() -> dict[str, Setting]:
    versions: dict[str, Setting] = {
        "python": platform.python_version(),
        "fastpipe": fastpipe.__version__,
    }
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    if torch.cuda.is_initialized():
        versions["cuda"] = torch.version.cuda
        with suppress(RuntimeError):  # a cuDNN that does not match, which the step may not use
            versions["cudnn"] = torch.backends.cudnn.version()
    return versions


def _flags() -> dict[str, Setting]:
    flags: dict[str, Setting] = {}
    for name, read in _FLAGS.items():
        # PyTorch refuses to read its older TF32 switches once the newer ones have been set.
        with suppress(RuntimeError):
            flags[name] = read()
    return flags
