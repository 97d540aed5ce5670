"""Samplers, through which training code and frameworks name the epoch."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset


class SamplerEpoch:
    """The epoch of the user's sampler, which we set with `set_epoch` and read from `.epoch`.

    Args:
        samplers: whatever may have a `set_epoch`. All of those are set, and the first is read.
    """

    def __init__(self, *samplers: Any) -> None:
        self.samplers = list({id(it): it for it in samplers if hasattr(it, "set_epoch")}.values())
        self._last_set: int | None = None  # stands in for a missing `.epoch`
        self._last_seen: int | None = 0

    @property
    def current(self) -> int | None:
        """None where there is no sampler, or its epoch cannot be known."""
        epoch: Any = getattr(self.samplers[0], "epoch", self._last_set) if self.samplers else None
        return int(epoch) if hasattr(epoch, "__index__") and epoch >= 0 else None

    def set(self, epoch: int) -> None:
        for sampler in self.samplers:
            sampler.set_epoch(epoch)
        self._last_set = epoch
        self.poll()

    def poll(self) -> int | None:
        """The new epoch, if other code has changed it since the last `poll` or `set`."""
        before, self._last_seen = self._last_seen, self.current
        return None if self._last_seen == before else self._last_seen


def sampler_epoch_of(loader: Any) -> SamplerEpoch:
    """For a loader that is not ours. With no sampler to set, its dataset or itself may serve."""
    if is_accelerates(loader):
        return SamplerEpoch()
    found = SamplerEpoch(*samplers_of(loader))
    if found.samplers or is_stateful(loader):
        return found
    stream = getattr(loader, "dataset", None)
    has_own_order = isinstance(stream, IterableDataset) and not hasattr(loader, "set_epoch")
    return SamplerEpoch(stream if has_own_order else loader)


def samplers_of(loader: Any) -> list[Any]:
    """Its sampler and batch sampler, and those inside a batch sampler that shards another."""
    outer = getattr(loader, "batch_sampler", None)
    holders = loader, outer, getattr(outer, "batch_sampler", None)
    return [*(getattr(holder, "sampler", None) for holder in holders), outer]


def is_accelerates(loader: Any) -> bool:
    """Whether Accelerate has prepared it. It then counts epochs and flags its last batch itself."""
    return hasattr(loader, "gradient_state") and hasattr(loader, "iteration")


def is_stateful(loader: Any) -> bool:
    # Accelerate's loaders have these methods even where they do not work.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and bool(getattr(loader, "use_stateful_dataloader", True))


def fixes_its_epoch(batches: Any) -> bool:
    """Whether a sampler chooses a whole epoch as it starts, so that reading ahead changes nothing.

    One that yields as it goes may follow the training, or share the model's random numbers.
    """
    sampler = batches.sampler if type(batches) is BatchSampler else batches
    method = getattr(type(sampler), "__iter__", None)
    is_torchs = getattr(method, "__module__", "").startswith("torch.utils.data")
    if is_torchs and not isinstance(sampler, BatchSampler):
        return True
    if inspect.isgeneratorfunction(method) or hasattr(sampler, "__next__"):
        return False
    if not inspect.isfunction(method):
        return True
    # It must return `iter(indices)`, and nothing that it names may yield those one by one.
    code = method.__code__
    if "iter" not in code.co_names or any(
        inspect.iscode(it) and it.co_flags & inspect.CO_GENERATOR for it in code.co_consts
    ):
        return False
    named = (inspect.getattr_static(sampler, name, None) for name in code.co_names)
    return not any(
        inspect.isgeneratorfunction(it) or (_may_be_sampler(it) and not fixes_its_epoch(it))
        for it in named
    )


def _may_be_sampler(value: Any) -> bool:
    """Tensors, tables and datasets can be iterated too, but they can also be indexed."""
    return isinstance(value, Iterable) and not hasattr(value, "__getitem__")


def takes_every_sample(sampler: Any) -> bool:
    """Whether it is one of torch's or torchdata's that go through a whole dataset on each rank."""
    is_plain = _is_torchs(type(sampler), "RandomSampler", "SequentialSampler")
    has_no_repeats = is_plain and not getattr(sampler, "replacement", False)
    return has_no_repeats and len(sampler) == len(sampler.data_source)


def draws_its_order(sampler: Any) -> bool:
    """Whether it is of a kind whose order comes from a generator, and not from the epoch."""
    names = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
    is_random = any(_is_torchs(kind, *names) for kind in type(sampler).__mro__)
    return is_random and not hasattr(sampler, "set_epoch")


def _is_torchs(kind: type, *names: str) -> bool:
    return kind.__name__ in names and kind.__module__.split(".")[0] in ("torch", "torchdata")


class SamplerView:
    """A proxy for the user's sampler, or for None, with some attributes added or replaced.

    `_numbers` and `_count`, where given, answer `iter` and `len`.
    """

    _real: Any
    _numbers: Callable[[], Iterator[Any]] | None = None
    _count: Callable[[], int] | None = None

    def __init__(self, real: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or vars(self).get("_real") is None:
            raise AttributeError(f"This loader's sampler has no attribute {name!r}")
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)
        setattr(self._real, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._numbers() if self._numbers else self._real

    def __len__(self) -> int:
        return self._count() if self._count else len(self._real)

    def __bool__(self) -> bool:
        return True


class ShardingView(SamplerView, DistributedSampler[Any]):
    """A loader's `sampler`. Its class tells Ray Train not to shard the loader again."""
