"""An endless loader."""

from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from fastpipe.loaders.stage import Stage
from fastpipe.loaders.wrappers.epochs import epoch_sampler, sampler_epoch
from fastpipe.loaders.wrappers.wrapper import Wrapper

_Batch = TypeVar("_Batch")


def cycle(loader: Iterable[_Batch]) -> Generator[_Batch, None, None]:
    """Yield the loader's batches for ever, and start a new epoch whenever one ends.

    `itertools.cycle` keeps every batch alive and replays the first epoch. This keeps none, and
    each epoch has its own shuffle and augmentation, also under a `DistributedSampler`.
    """
    innermost = loader
    while isinstance(innermost, Wrapper):
        innermost = innermost.loader
    if isinstance(innermost, Iterator):
        raise TypeError(
            f"cycle needs a loader that can start again, and a {type(innermost).__name__} can be "
            "read only once: pass the loader itself, not a generator or iter(loader)"
        )
    return _epochs(loader, innermost)


def _epochs(loader: Iterable[_Batch], innermost: object) -> Generator[_Batch, None, None]:
    epoch = sampler_epoch(innermost)
    if epoch is not None and isinstance(loader, Wrapper) and not isinstance(innermost, Stage):
        state = loader.state_dict()
        # Saved after an epoch's last batch, before the loop below had moved the sampler on.
        if (state["epoch"], state["batch"]) == (epoch + 1, 0):
            loader.set_epoch(epoch + 1)
    empty_passes = 0
    while empty_passes < 2:  # one can be empty for having been resumed at its very end
        empty_passes += 1
        epoch = sampler_epoch(innermost)
        for batch in loader:
            empty_passes = 0
            yield batch
        if epoch is not None and sampler_epoch(innermost) == epoch:
            epoch_sampler(innermost).set_epoch(epoch + 1)
    raise ValueError("cycle cannot go on, since the loader yields no batches")
