"""How many cores this process may really use."""

import math
import os
import re
import sys
from collections.abc import Iterator

from fastpipe.support.cgroups import cpu_quota


def usable_cores() -> int:
    """This rank's share of the cores, under CPU affinity and a container's quota."""
    allowed = _affinity(0)
    ranks, shared = next((found for found in _launchers() if found[0] > 1), (1, allowed))
    return max(1, math.ceil(min(allowed, shared // ranks, cpu_quota() / ranks)))


def ranks_on_machine() -> int:
    return next((ranks for ranks, _ in _launchers() if ranks > 1), 1)


def _launchers() -> Iterator[tuple[int, int]]:
    """What each launcher says of this machine's ranks: how many, and how many cores they share.

    A launcher may bind each rank to some of those, so a rank's own affinity does not tell.
    """
    on_machine = os.cpu_count() or 1
    if ranks := _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE"):  # torchrun; DeepSpeed
        yield ranks, max(_affinity(0), _affinity(os.getppid()))
        return
    in_job = _number("SLURM_CPUS_ON_NODE") or on_machine
    yield _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), in_job
    tasks = _slurm_tasks()
    yield tasks, tasks * _number("SLURM_CPUS_PER_TASK") or in_job
    yield _unannounced_ranks(), _affinity(0)


def _slurm_tasks() -> int:
    if "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ:
        return 1  # a batch script that did not call srun is one process
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    listed = next(filter(None, map(os.environ.get, names)), "")
    node, tasks = _number("SLURM_NODEID"), "1"
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):  # as in "4(x2),3"  # noqa: B007
        node -= int(nodes or 1)
        if node < 0:
            break
    return int(tasks)


def _unannounced_ranks() -> int:
    """Lightning's launcher and torch's `spawn` tell only the world's size. A rank has one GPU."""
    world = _number("WORLD_SIZE") if "LOCAL_RANK" in os.environ else 0
    torch = sys.modules.get("torch")
    if not world and torch and torch.distributed.is_available():
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 0
    if world < 2:
        return 1
    gpus = torch.cuda.device_count() if torch else 0
    return max(min(world, gpus or world), _number("LOCAL_RANK") + 1)


def _number(*names: str) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _affinity(process: int) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    try:
        return len(os.sched_getaffinity(process))
    except OSError:  # the parent has gone
        return 1
