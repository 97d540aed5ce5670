"""The one rule for the seed of a loader or a wrapper."""

import time

import torch
import torch.distributed as dist

from fastpipe.errors import warn
from fastpipe.loaders.ranks import group_store, has_process_group, next_key
from fastpipe.support.arguments import whole_number

_PATIENCE_SECONDS = 20.0  # after this, rank 0 is taken not to be making the loader at all
_POLL_SECONDS = 0.02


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
        self._key: str | None = None  # in the group's store, while rank 0's seed is yet to be read
        if given is not None:
            self.value = int(whole_number(given, "seed", least=None))
        elif (world_size or 1) > 1 and not has_process_group():
            self.value = 0  # such ranks cannot tell each other what they drew
        else:
            self.value = int(torch.randint(2**48, (), generator=generator, device="cpu"))
            self._awaits_group = world_size != 1

    def announce(self, owner: str) -> None:
        """Pair with the other ranks' seeds, if there is a group by now. It waits for nobody.

        `owner` describes the loader, in the same words on every rank.
        """
        if self._awaits_group and has_process_group():
            self._awaits_group, self._key = False, next_key(f"seed of {owner}")
            if dist.get_rank() == 0 and self.value != self.agree(owner):
                warn(
                    f"Rank 0 made {owner} long after another rank began to read it, so the seed is "
                    "that rank's. Pass seed= for an order that is the same in every run."
                )

    def agree(self, owner: str) -> int:
        """The seed. One that was drawn becomes rank 0's, once there is a process group."""
        self.announce(owner)
        if self._key is not None and has_process_group():
            store, deadline = group_store(), time.monotonic() + _PATIENCE_SECONDS
            while dist.get_rank() and not store.check([self._key]) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            self.restore(int(store.compare_set(self._key, "", str(self.value))))
        return self.value

    def restore(self, value: int) -> None:
        """Take a saved state's seed."""
        self.value, self._key = value, None
