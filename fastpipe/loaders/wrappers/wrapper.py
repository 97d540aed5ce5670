"""The base class of every stage that wraps a loader."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from fastpipe.device import Allocate
from fastpipe.loaders.frameworks import show_to_ray
from fastpipe.loaders.stage import Pass, Stage
from fastpipe.loaders.wrappers.foreign import ForeignLoader


class Wrapper(Stage):
    """Yields the batches of any iterable, and forwards what training code asks of a loader.

    A subclass overrides `open_pass`, and takes its batches from `self.inner.open_pass`.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader: Any = loader
        self.inner: Stage = loader if isinstance(loader, Stage) else ForeignLoader(loader)
        self.cursor, self._given_world_size = self.inner.cursor, self.inner._given_world_size
        self._can_skip, self._marks_its_end = self.inner._can_skip, self.inner._marks_its_end
        show_to_ray(self)

    @property
    def dataset(self) -> Any:
        """The wrapped loader's dataset."""
        return self.loader.dataset

    @property
    def batch_size(self) -> Any:
        """The wrapped loader's batch size."""
        return self.loader.batch_size

    @property
    def sampler(self) -> Any:
        """The wrapped loader's sampler."""
        inner: Any = self.inner
        return inner.sampler

    @property
    def batch_sampler(self) -> Any:
        """The wrapped loader's batch sampler, or None."""
        return getattr(self.inner, "batch_sampler", None)

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        return self.inner.open_pass(allocate)

    def keeping_position(self) -> AbstractContextManager[None]:
        return self.inner.keeping_position()

    def set_epoch(self, epoch: int) -> None:
        self.inner.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        self.inner.load_state_dict(state, strict=strict)

    def __len__(self) -> int:
        return len(self.inner)

    def close(self) -> None:
        self.inner.close()


def layers_of(loader: Any) -> list[Any]:
    """The loader and all that it wraps, outermost first. The last is the source of the batches.

    Of a Mix, that is the source of its first loader.
    """
    if isinstance(loader, Wrapper | ForeignLoader):
        return [loader, *layers_of(loader.loader)]
    parts = reversed(getattr(loader, "loaders", ())) if isinstance(loader, Stage) else ()
    return [loader, *(layer for part in parts for layer in layers_of(part))]
