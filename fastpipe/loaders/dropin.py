"""What the arguments of a line copied from DataLoader mean to our loaders."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torch.utils.data import BatchSampler, DistributedSampler, default_collate

from fastpipe.loaders.samplers import fixes_its_epoch
from fastpipe.loaders.seeds import Seed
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
_FOR_ORDER = ("sampler", "batch_sampler", "draw_ahead", "generator")
DATALOADER_ARGUMENTS = (*_WITHOUT_EFFECT, *_FOR_ORDER, "collate_fn")

Shuffle = bool | Literal["chunks"] | None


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
        self._given_seed = seed
        self.distributed_sampler: DistributedSampler[Any] | None = None  # stands for its settings
        self.batches: Iterable[Any] | None = None  # from any other sampler: followed as it is
        self.draws_ahead = True  # whether the order may be asked for long before it is needed
        self.rank, self.world_size = rank, world_size
        if self.rank is not None:
            self.rank = whole_number(self.rank, "rank")
        if self.world_size is not None:
            self.world_size = whole_number(self.world_size, "world_size", least=1)
            if self.rank is not None and self.rank >= self.world_size:
                raise ValueError(f"rank={self.rank} must be below world_size={self.world_size}")

    @property
    def seed(self) -> int:
        return self._seed.value

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed.restore(value)

    @property
    def pads_ranks(self) -> bool:
        return self.distributed_sampler is None or not self.distributed_sampler.drop_last

    @property
    def sampler(self) -> Any:
        """The user's own, or None."""
        if self.distributed_sampler is not None:
            return self.distributed_sampler
        return getattr(self.batches, "sampler", self.batches)

    @property
    def shares_sampler(self) -> bool:
        """Whether every rank runs the same sampler, and takes some of its batches."""
        return self.batches is not None and (self.world_size or 1) > 1

    @property
    def owner(self) -> str:
        return f"a loader of {self._size} samples in batches of {self.batch_size}"

    def announce_seed(self) -> None:
        self._seed.announce(self.owner)

    def agree_on_seed(self) -> int:
        return self._seed.agree(self.owner)

    def seed_to_resume(self, state: Any) -> int:
        """A state brings its seed unless one was given. In 0.1.0, `generator=` beat a given 0."""
        facts = state.get("fingerprint") if isinstance(state, Mapping) else None
        saved = facts.get("seed") if isinstance(facts, Mapping) else None
        may_differ = not self._seed.is_given or saved == self._generator_seed
        return saved if may_differ and isinstance(saved, int) else self.seed

    def adopt(self, arguments: dict[str, Any], dataset_size: int) -> None:
        """Take in DataLoader's own arguments, and draw the seed."""
        if arguments.get("collate_fn") not in (None, default_collate):
            raise TypeError(
                "collate_fn is not supported, since batches are never built sample by sample. "
                "Pass transform=, which maps a whole batch to a batch; or use "
                "fastpipe.DataLoader, which takes any collate_fn."
            )
        generator = arguments.get("generator")
        self._generator_seed = None if generator is None else generator.initial_seed()
        self._seed, self._size = Seed(self._given_seed, self.world_size, generator), dataset_size
        sampler, batch_sampler = arguments.get("sampler"), arguments.get("batch_sampler")
        if sampler is None and batch_sampler is None:
            return
        if self.shuffle:
            raise ValueError("A sampler chooses the order: leave out shuffle, or the sampler")
        shards = hasattr(getattr(batch_sampler, "sampler", sampler), "num_replicas")
        if shards and (self.rank, self.world_size) != (None, None):
            raise ValueError(
                "This sampler chooses each rank's share: leave out rank and world_size"
            )
        if self.rank is not None and self.world_size is None:
            raise ValueError(
                "With a sampler, rank= needs world_size=, which shares its batches out"
            )
        if batch_sampler is not None:
            if sampler is not None or self.batch_size != 1 or self.drop_last:
                raise ValueError("With batch_sampler, leave out sampler, batch_size and drop_last")
            self.batches = batch_sampler
            self.batch_size = getattr(batch_sampler, "batch_size", None) or 1
        elif sampler is not None and _only_shuffles(sampler, dataset_size):
            self.distributed_sampler = sampler
            self.shuffle, self._seed = True, Seed(sampler.seed, None)
            self.rank, self.world_size = sampler.rank, sampler.num_replicas
        else:
            assert sampler is not None
            self.batches = BatchSampler(sampler, self.batch_size, self.drop_last)
        if self.batches is not None:
            wish = arguments.get("draw_ahead")
            self.draws_ahead = fixes_its_epoch(self.batches) if wish is None else bool(wish)
        if self.batches is not None and not self.even and self.world_size is None:
            raise ValueError(
                "A sampler chooses each rank's share, so even=False would do nothing: pass "
                "world_size=, and the loader shares the sampler's batches out"
            )


def _only_shuffles(sampler: Any, dataset_size: int) -> bool:
    """An unshuffled one is followed exactly: evaluation code counts on its interleaving."""
    is_plain = type(sampler) is DistributedSampler
    return is_plain and bool(sampler.shuffle) and len(sampler.dataset) == dataset_size
