"""What every loader and every wrapper is.

Stages work ahead of the user, yet a checkpoint must count delivered batches only. So each batch
travels with a `Mark`, and only the outermost stage, on handing the batch over, reports that mark
back down the chain.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from fastpipe.device import Allocate

_StageT = TypeVar("_StageT", bound="Stage")


def apply_transform(transform: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, so that a StopIteration of its own cannot pass for the end of the epoch."""
    try:
        return transform(*arguments)
    except StopIteration as error:
        raise RuntimeError("a transform raised StopIteration") from error


class Mark(NamedTuple):
    """Where a batch stands. An unbroken run and a resumed one give a batch the same mark."""

    epoch: int
    rank: int
    batch: int  # batches before this one in the epoch
    progress: Any = None  # what the innermost stage needs in order to resume after this batch


class Pass(Protocol):
    """One trip through the data. A generator will do."""

    def __next__(self) -> tuple[Mark, Any]: ...

    def close(self) -> None:
        """Stop all work promptly. May be called again."""


class Stage(ABC):
    """A loader, or a wrapper of one. Not a DataLoader, since frameworks rebuild those."""

    @abstractmethod
    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        """Fix the epoch now, and return its marked batches without counting them as delivered.

        A stage that fills host tensors takes them from `allocate`, when given.
        """

    @abstractmethod
    def record_delivery(self, mark: Mark) -> None:
        """The batch with this mark has reached the user."""

    @abstractmethod
    def keeping_position(self) -> AbstractContextManager[None]:
        """Passes made inside this context leave the epoch and the position as they were."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain JSON values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        """Make the next pass yield the rest of the saved epoch."""

    @abstractmethod
    def __len__(self) -> int:
        """The batches that this rank yields in a full epoch."""

    def __iter__(self) -> "StageIterator":
        iterator = StageIterator(self)
        self._end_on_close(iterator)
        return iterator

    def close(self) -> None:
        """End every pass under way and stop its threads. A new pass may follow."""
        for reference in _UNDER_WAY.keyrefs():
            running = reference()
            if running is not None and _UNDER_WAY[running]() is self:
                running.close()

    def _end_on_close(self, running: Any) -> None:
        _UNDER_WAY[running] = weakref.ref(self)

    def __enter__(self: _StageT) -> _StageT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class StageIterator(Iterator[Any]):
    """Opens its pass at the first `next()`: Lightning calls `set_epoch` after `iter()`."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._pass: Pass | None = None
        self._closed = False

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        try:
            current = self._pass
            if current is None:
                current = self._pass = self.stage.open_pass()
            mark, batch = next(current)
        except BaseException:
            self.close()
            raise
        self.stage.record_delivery(mark)
        return batch

    def __len__(self) -> int:
        return len(self.stage)

    def close(self) -> None:
        """Stop this pass and its threads."""
        self._closed = True
        current, self._pass = self._pass, None
        if current is not None:
            current.close()

    def __del__(self) -> None:
        self.close()


# Passes and iterators, each with its stage. Kept outside the stages, so that those stay picklable.
_UNDER_WAY: "weakref.WeakKeyDictionary[Any, weakref.ref[Stage]]" = weakref.WeakKeyDictionary()
