"""An endless loader."""

from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from fastpipe.loaders.cursor import Cursor
from fastpipe.loaders.samplers import sampler_epoch_of
from fastpipe.loaders.wrappers.wrapper import layers_of

_Batch = TypeVar("_Batch")


def cycle(loader: Iterable[_Batch]) -> Generator[_Batch, None, None]:
    """Yield the loader's batches for ever, and start a new epoch whenever one ends.

    `itertools.cycle` keeps every batch alive and replays the first epoch. This keeps none, and
    each epoch has its own shuffle and augmentation, also under a `DistributedSampler`.
    """
    innermost = layers_of(loader)[-1]
    if isinstance(innermost, Iterator) and not isinstance(innermost, DataLoader):  # Ray's is both
        raise TypeError(
            f"cycle needs a loader that can start again, and a {type(innermost).__name__} can be "
            "read only once: pass the loader itself, not a generator or iter(loader)"
        )
    return _epochs(loader)


def _epochs(loader: Iterable[_Batch]) -> Generator[_Batch, None, None]:
    own = getattr(loader, "cursor", None)  # which Ray's wrapper of a stage has too
    cursor = own if isinstance(own, Cursor) else Cursor(sampler_epoch_of(loader))
    empty_passes = 0
    while empty_passes < 2:  # one pass may be empty because it resumed at the epoch's end
        empty_passes += 1
        start = cursor.upcoming
        if start.epoch not in (0, cursor.sampler.current) and not start.batches:
            told: Any = loader if cursor is own else cursor
            told.set_epoch(start.epoch)  # as a loop over epochs would tell the sampler
        if cursor is not own:
            cursor.begin_pass()
        for batch in loader:
            empty_passes = 0
            yield batch
        if cursor is not own:
            cursor.end_epoch(start.epoch)
    raise ValueError("cycle cannot go on, since the loader yields no batches")
