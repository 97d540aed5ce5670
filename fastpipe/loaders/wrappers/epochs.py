"""How training code tells a foreign loader its epoch: through the loader's samplers."""

from collections.abc import Iterator
from typing import Any


def is_accelerates(loader: Any) -> bool:
    """Such a loader counts its own epochs, and tells Accelerate which batch is the last."""
    return hasattr(loader, "gradient_state") and hasattr(loader, "iteration")


def epoch_sampler(loader: Any) -> Any:
    """The loader's sampler that takes `set_epoch` from outside, or None."""
    if is_accelerates(loader):
        return None
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (
        getattr(loader, "sampler", None),
        getattr(batch_sampler, "sampler", None),
        batch_sampler,
    )
    return next((sampler for sampler in samplers if hasattr(sampler, "set_epoch")), None)


def sampler_epoch(loader: Any) -> int | None:
    """That sampler's epoch, if it shows it, as DistributedSampler does."""
    epoch = getattr(epoch_sampler(loader), "epoch", None)
    return epoch if isinstance(epoch, int) else None


class SamplerView:
    """A sampler, or its absence, with some attributes added or replaced."""

    def __init__(self, real: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._real

    def __len__(self) -> int:
        return len(self._real)

    def __bool__(self) -> bool:
        return True
