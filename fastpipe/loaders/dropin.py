"""What the arguments of a line copied from DataLoader mean to our loaders."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import BatchSampler, DistributedSampler, default_collate

from fastpipe.loaders.samplers import ignores_ranks
from fastpipe.support.arguments import whole_number

# These tune worker processes, and we have none.
_WITHOUT_EFFECT = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "pin_memory",
    "pin_memory_device",
    "in_order",
)
DATALOADER_ARGUMENTS = (*_WITHOUT_EFFECT, "sampler", "batch_sampler", "generator", "collate_fn")

Shuffle = bool | Literal["chunks"] | None


class _DefaultSeed(int):
    """Zero, but told apart from a zero that the user wrote, which `generator=` must not replace."""


DEFAULT_SEED = _DefaultSeed(0)


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def from_rank_zero(value: Any) -> Any:
    """Every rank of the process group must call this, in the same order."""
    shared = [value]
    torch.distributed.broadcast_object_list(shared)
    return shared[0]


class OrderSettings:
    """Every argument that bears on which samples a rank gets, and when."""

    def __init__(
        self,
        batch_size: int,
        shuffle: Shuffle,
        drop_last: bool,
        seed: int | None,
        rank: int | None,
        world_size: int | None,
        even: bool = True,
    ) -> None:
        self.batch_size = whole_number(batch_size, "batch_size", least=1)
        self.by_chunks = isinstance(shuffle, str)
        if self.by_chunks and shuffle != "chunks":
            raise ValueError(f'shuffle must be True, False or "chunks"; got {shuffle!r}')
        self.shuffle, self.drop_last, self.even = bool(shuffle), bool(drop_last), bool(even)
        self.seed = 0 if seed is None else int(whole_number(seed, "seed", least=None))
        self.seed_from = "default" if seed is DEFAULT_SEED else "torch" if seed is None else "user"
        self.needs_agreement = seed is None
        self.generator_seed: int | None = None
        self.distributed_sampler: DistributedSampler[Any] | None = None  # stands for its settings
        self.batches: Iterable[Any] | None = None  # from any other sampler: followed as it is
        self.rank, self.world_size = rank, world_size
        if self.rank is not None:
            self.rank = whole_number(self.rank, "rank")
        if self.world_size is not None:
            self.world_size = whole_number(self.world_size, "world_size", least=1)
            if self.rank is not None and self.rank >= self.world_size:
                raise ValueError(f"rank={self.rank} must be below world_size={self.world_size}")

    @property
    def pads_ranks(self) -> bool:
        return self.distributed_sampler is None or not self.distributed_sampler.drop_last

    @property
    def sampler(self) -> Any:
        """The user's own, or None."""
        if self.distributed_sampler is not None:
            return self.distributed_sampler
        return getattr(self.batches, "sampler", self.batches)

    def trap_on_many_ranks(self) -> str | None:
        if ignores_ranks(self.sampler):
            return (
                f"A {type(self.sampler).__name__} does not share samples out among ranks, and "
                "nothing here will do it, so equally seeded ranks get the same batches. Use "
                "shuffle=True or weights=, or a sampler that shards."
            )
        if self.seed_from == "generator" and self.batches is None:
            return (
                "The order is seeded from generator=, which must be the same on every rank, or "
                "samples are lost. Pass seed= instead."
            )
        if self.needs_agreement and self.shuffle:
            return (
                "With seed=None and no process group, the ranks cannot agree on an order, and "
                "samples are lost unless torch is seeded alike on all. Pass a number as seed=."
            )
        return None

    def agree_on_seed(self) -> int:
        """The seed. One that was drawn becomes rank 0's, once there is a process group."""
        if self.needs_agreement and self.world_size != 1 and has_process_group():
            self.seed, self.needs_agreement = from_rank_zero(self.seed), False
        return self.seed

    def seed_to_resume(self, state: Any) -> int:
        """A state may bring a seed that was drawn, or that `generator=` gave in place of a 0."""
        facts = state.get("fingerprint") if isinstance(state, Mapping) else None
        saved = facts.get("seed") if isinstance(facts, Mapping) else None
        may_differ = self.seed_from == "torch" or saved == self.generator_seed
        return saved if may_differ and isinstance(saved, int) else self.seed

    def adopt(self, arguments: dict[str, Any], dataset_size: int) -> None:
        """Take in DataLoader's own arguments."""
        if arguments.get("collate_fn") not in (None, default_collate):
            raise TypeError(
                "collate_fn is not supported, since batches are never built sample by sample. "
                "Pass transform=, which maps a whole batch to a batch; or use "
                "fastpipe.DataLoader, which takes any collate_fn."
            )
        generator = arguments.get("generator")
        if generator is not None:
            self.generator_seed = generator.initial_seed()
        if self.seed_from == "torch" and (self.world_size or 1) > 1 and not has_process_group():
            # Ranks that cannot talk still agree, if seeded alike, whatever each has drawn since.
            self.seed = (generator or torch.default_generator).initial_seed()
        elif self.seed_from == "torch":
            self.seed = int(torch.randint(2**48, (), generator=generator, device="cpu"))
        elif self.seed_from == "default" and self.generator_seed is not None:
            self.seed, self.seed_from = self.generator_seed, "generator"
        sampler, batch_sampler = arguments.get("sampler"), arguments.get("batch_sampler")
        if sampler is None and batch_sampler is None:
            return
        if self.shuffle or self.rank is not None or self.world_size is not None:
            raise ValueError(
                "A sampler chooses the order and each rank's share: leave out shuffle, rank and "
                "world_size, or leave out the sampler"
            )
        if batch_sampler is not None:
            if sampler is not None or self.batch_size != 1 or self.drop_last:
                raise ValueError("With batch_sampler, leave out sampler, batch_size and drop_last")
            self.batches = batch_sampler
            self.batch_size = getattr(batch_sampler, "batch_size", None) or 1
        elif sampler is not None and _only_shuffles(sampler, dataset_size):
            self.distributed_sampler = sampler
            self.shuffle, self.seed, self.seed_from = True, sampler.seed, "user"
            self.needs_agreement = False
            self.rank, self.world_size = sampler.rank, sampler.num_replicas
        else:
            assert sampler is not None
            self.batches = BatchSampler(sampler, self.batch_size, self.drop_last)
        if self.batches is not None and not self.even:
            raise ValueError(
                "A sampler chooses each rank's share, so even=False would do nothing: leave out "
                "the sampler, and the loader shares the samples out itself"
            )


def _only_shuffles(sampler: Any, dataset_size: int) -> bool:
    """An unshuffled one is followed exactly: evaluation code counts on its interleaving."""
    is_plain = type(sampler) is DistributedSampler
    return is_plain and bool(sampler.shuffle) and len(sampler.dataset) == dataset_size
