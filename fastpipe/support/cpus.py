"""How many cores this process may really use."""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def usable_cores() -> int:
    """This rank's share of the cores, under CPU affinity and a container's quota."""
    on_machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else on_machine
    ranks = _ranks_on_node()
    # Slurm and MPI may bind each rank to cores of its own. torchrun's ranks inherit one set.
    is_bound = "LOCAL_WORLD_SIZE" not in os.environ and allowed * ranks <= on_machine
    share = allowed if is_bound else allowed // ranks
    return max(1, math.ceil(min(share, _quota() / ranks)))


def _ranks_on_node() -> int:
    for name in _RANKS_ON_NODE:
        if os.environ.get(name, "").isdecimal():
            return max(1, int(os.environ[name]))
    return 1


def _quota() -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((_CGROUPS / file).read_text() for file in files).split()
            if int(quota) > 0:
                return int(quota) / int(period)
        except (OSError, ValueError):  # no such controller, or "max"
            continue
    return math.inf
