"""Samplers, through which training code and frameworks name the epoch."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset


class EpochLine:
    """Tells epochs to what orders a loader's samples, and hears when someone else does.

    Args:
        takers: whatever may have a `set_epoch`. The first that has one is listened to.
        overhear: notice even a call that repeats the epoch, or leaves no trace in `.epoch`.
    """

    def __init__(self, *takers: Any, overhear: bool = True) -> None:
        self.takers = list({id(it): it for it in takers if hasattr(it, "set_epoch")}.values())
        first = self.takers[0] if self.takers else None
        heard = getattr(first, "set_epoch", None)  # loaders may share a sampler
        self._calls = heard if isinstance(heard, _Calls) else _Calls(first, overhear)
        self._known: tuple[int, int | None] = (0, 0)

    @property
    def epoch(self) -> int | None:
        """The epoch that they are set to, if that can be known."""
        epoch: Any = getattr(self._calls.sampler, "epoch", self._calls.epoch)
        return int(epoch) if hasattr(epoch, "__index__") and epoch >= 0 else None

    def tell(self, epoch: int) -> None:
        for taker in self.takers:
            taker.set_epoch(epoch)
            self._calls.epoch = epoch
        self.news()

    def news(self) -> int | None:
        """The epoch that someone else has named since the last look, if any."""
        known, self._known = self._known, (self._calls.count, self.epoch)
        return None if self._known == known else self._known[1]


class _Calls:
    """Stands in for one sampler's `set_epoch`, since `.epoch` cannot show a repeated call."""

    def __init__(self, sampler: Any, overhear: bool) -> None:
        self.sampler, self.count = sampler, 0
        self.epoch: Any = None
        is_ordinary = hasattr(sampler, "__dict__") and "set_epoch" not in vars(sampler)
        self._stands_in = overhear and is_ordinary and hasattr(type(sampler), "set_epoch")
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._stands_in:
            vars(self.sampler).update(set_epoch=self, __reduce_ex__=self._reduce_sampler)

    def _reduce_sampler(self, protocol: int) -> tuple[Any, ...]:
        """Leave this out of the sampler's copies and pickles, or a copy would set the original."""
        reduce: Any = type(self.sampler).__reduce_ex__
        return tuple(
            {k: v for k, v in part.items() if k not in ("set_epoch", "__reduce_ex__")}
            if isinstance(part, dict)
            else part
            for part in reduce(self.sampler, protocol)
        )

    def __call__(self, epoch: Any, *more: Any, **keywords: Any) -> Any:
        result = type(self.sampler).set_epoch(self.sampler, epoch, *more, **keywords)
        self.epoch, self.count = epoch, self.count + 1
        return result


def epoch_line_of(loader: Any) -> EpochLine:
    """The line to a loader that is not ours."""
    if is_accelerates(loader):
        return EpochLine()
    line = EpochLine(*samplers_of(loader))
    if line.takers or is_stateful(loader):
        return line
    stream = getattr(loader, "dataset", None)
    has_own_order = isinstance(stream, IterableDataset) and not hasattr(loader, "set_epoch")
    return EpochLine(stream if has_own_order else loader, overhear=False)


def samplers_of(loader: Any) -> list[Any]:
    """A batch sampler may itself be wrapped, to share it among ranks."""
    outer = getattr(loader, "batch_sampler", None)
    holders = loader, outer, getattr(outer, "batch_sampler", None)
    return [*(getattr(holder, "sampler", None) for holder in holders), outer]


def is_accelerates(loader: Any) -> bool:
    """Such a loader counts its own epochs, and tells Accelerate which batch is the last."""
    return hasattr(loader, "gradient_state") and hasattr(loader, "iteration")


def is_stateful(loader: Any) -> bool:
    # Accelerate's loaders have these methods even where they do not work.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and bool(getattr(loader, "use_stateful_dataloader", True))


def ignores_ranks(sampler: Any) -> bool:
    """Whether it is one of torch's or torchdata's that give every rank all the samples."""
    kind = type(sampler)
    names = "RandomSampler", "SequentialSampler", "WeightedRandomSampler"
    return kind.__name__ in names and kind.__module__.split(".")[0] in ("torch", "torchdata")


class SamplerView:
    """The user's sampler, or its absence, with some attributes added or replaced.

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
