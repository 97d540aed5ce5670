"""How much a device can still hold."""

from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
# A container's limit and statistics, and the statistic that cannot be reclaimed, in v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors can take. A device that cannot say counts as the host."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    free = int(psutil.virtual_memory().available)
    for limit, statistics, held in _CGROUP_FILES:
        try:
            used = dict(line.split() for line in (_CGROUPS / statistics).read_text().splitlines())
            return max(0, min(free, int((_CGROUPS / limit).read_text()) - int(used[held])))
        except (OSError, ValueError, KeyError):  # no such controller, or "max"
            continue
    return free
