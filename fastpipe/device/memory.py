"""How much a device can still hold."""

import psutil
import torch

from fastpipe.support.cgroups import memory_limits


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors can take. A device that cannot say counts as the host."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    left = (max(0, limit - used) for limit, used in memory_limits())
    return int(min([psutil.virtual_memory().available, *left]))
