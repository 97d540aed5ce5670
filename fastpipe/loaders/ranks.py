"""How the ranks of a process group compare their loaders.

It all goes through the group's key-value store. A collective would make each rank wait for the
others, could pair with one of the user's, and under NCCL would need a GPU to have been chosen.
Here the first rank to come leaves a record, and a later one that disagrees with it raises.
"""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from fastpipe.errors import warn

_ALONE_SECONDS = 5.0


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_size() -> int:
    return dist.get_world_size() if has_process_group() else 1


def group_rank() -> int:
    return dist.get_rank() if has_process_group() else 0


def group_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def next_key(event: str) -> str:
    """The n-th event with this description has the same key on every rank."""
    return f"fastpipe/{event}/{group_store().add(_counter(event, dist.get_rank()), 1)}"


class EpochComparison:
    """Compares a loader's n-th epoch with the other ranks' n-th.

    An epoch that is run again does not count. So one rank may make passes of its own, as long as
    `set_epoch` brings it back.
    """

    def __init__(self) -> None:
        self._latest = -1

    def require_same(self, owner: str, epoch: int, facts: Mapping[str, Any]) -> None:
        """Raises if another rank has other facts. `owner` describes the loader."""
        if epoch <= self._latest:
            return
        store, key, rank = group_store(), next_key(f"pass of {owner}"), dist.get_rank()
        own = json.dumps([rank, {"epoch": epoch, **facts}])
        first_rank, first = json.loads(store.compare_set(key, "", own))
        if store.add(f"{key}/ranks", 1) == dist.get_world_size():
            store.delete_key(key)
            store.delete_key(f"{key}/ranks")
        for name, value in json.loads(own)[1].items():
            if value != first.get(name):
                raise ValueError(
                    f"The ranks disagree about {owner}, so they would repeat some samples and miss "
                    f"others. Its {name} is {value} on rank {rank}, and {first.get(name)} on rank "
                    f"{first_rank}. {_FIXES.get(name, 'Make that the same on every rank.')} "
                    "A loader that one rank alone makes or reads takes world_size=1."
                )
        self._latest = epoch


def require_different(owner: str, shares: Sequence[object], fix: str) -> None:
    """Raises if another rank's loader has one of `shares`, which each stand for its samples."""
    key, rank = next_key(f"share of {owner}"), dist.get_rank()
    for share in shares:
        other = int(group_store().compare_set(f"{key}/{share}", "", str(rank)))
        if other != rank:
            raise ValueError(f"Ranks {other} and {rank} get the same samples from {owner}. {fix}")


class Attendance:
    """Notices a loader that takes one rank's share while no other rank takes the rest."""

    def __init__(self, owner: str) -> None:
        self._owner, self._since, self._is_settled = owner, time.monotonic(), False
        group_store().add(_counter(owner, "all"), 1)
        group_store().add(_counter(owner, dist.get_rank()), 1)

    def warn_if_alone(self) -> None:
        """Only a warning, since the others may be late, and nobody waits to find out."""
        if self._is_settled or time.monotonic() - self._since < _ALONE_SECONDS:
            return
        self._is_settled, rank = True, dist.get_rank()
        made = {group_store().add(_counter(self._owner, who), 0) for who in ("all", rank)}
        if len(made) == 1:
            warn(
                f"Only rank {rank} has made {self._owner}, and it reads only its own share of "
                "them. If this rank should read them all, pass world_size=1."
            )


def _counter(event: str, rank: int | str) -> str:
    return f"fastpipe/{event}/count of {rank}"


_FIXES = {
    "seed": "Pass the same seed on every rank, or none.",
    "epoch": "Every pass starts a new epoch: call set_epoch(epoch) on every rank before each.",
    "position": "Load the state on every rank.",
    "order": 'Pass the same shuffle on every rank, and with "chunks" the same memory and workers.',
    "sampler's order": (
        "Seed the sampler alike on every rank, and set it to the same epoch. If it draws numbers "
        "after its first batch, give it a generator of its own."
    ),
}
