"""The one rule for the seed of a loader or a wrapper."""

import torch
import torch.distributed as dist

from fastpipe.support.arguments import whole_number


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Seed:
    """The number that the user gave, or else one drawn from torch's generator.

    Args:
        world_size: the one that the loader was told, if any.
    """

    def __init__(
        self, given: int | None, world_size: int | None, generator: torch.Generator | None = None
    ) -> None:
        self.is_given = given is not None
        self._awaits_group = False
        if given is not None:
            self.value = int(whole_number(given, "seed", least=None))
        elif (world_size or 1) > 1 and not has_process_group():
            self.value = 0  # such ranks cannot tell each other what they drew
        else:
            self.value = int(torch.randint(2**48, (), generator=generator, device="cpu"))
            self._awaits_group = world_size != 1

    def agree(self, owner: str) -> int:
        """The seed. One that was drawn becomes rank 0's, once there is a process group.

        `owner` describes the loader, in the same words on every rank.
        """
        if self._awaits_group and has_process_group():
            self.value, self._awaits_group = _from_rank_zero(self.value, owner), False
        return self.value


def _from_rank_zero(seed: int, owner: str) -> int:
    """Uses the group's key-value store, since a broadcast would make rank 0 wait for the others.

    Under NCCL, a broadcast would also need each rank to have chosen its GPU.
    """
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    key = f"fastpipe/{owner}/{store.add(f'fastpipe/{owner}/count of rank {rank}', 1)}"
    if rank == 0:
        store.set(key, str(seed))
    try:
        return int(store.get(key))
    except RuntimeError as error:
        raise RuntimeError(
            f"Rank {rank} waited in vain for rank 0's seed for {owner}. Make it on every rank, or "
            "pass a number as seed=. A loader that is this rank's alone takes world_size=1."
        ) from error
