"""`Stage`, the base class of every loader and wrapper, and the iterator that the user gets.

Stages read ahead of the user, yet a checkpoint must count delivered batches only. So each batch
travels with a `Mark`, its position. When the iterator hands the batch over, it records that
position in the `Cursor` that a loader shares with its wrappers.
"""

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from fastpipe.device import Allocate
from fastpipe.loaders.cursor import Cursor

_StageT = TypeVar("_StageT", bound="Stage")


def apply_transform(transform: Callable[..., Any], *arguments: Any) -> Any:
    """Call a transform. If it raises StopIteration, that must not look like the epoch's end."""
    try:
        return transform(*arguments)
    except StopIteration as error:
        raise RuntimeError("a transform raised StopIteration") from error


class Mark(NamedTuple):
    """The position of a batch. An unbroken run and a resumed one give a batch the same mark."""

    epoch: int
    rank: int
    batch: int  # batches before this one in the epoch
    progress: Any = None  # the cursor's place just after this batch


class Pass(Protocol):
    """One trip through the data. A generator will do."""

    def __next__(self) -> tuple[Mark, Any]: ...

    def close(self) -> None:
        """Stop all work promptly. May be called again."""


class Stage(ABC):
    """A loader, or a wrapper of one. Not a DataLoader, since frameworks rebuild those."""

    cursor: Cursor
    _given_world_size: int | None = None  # the loader's, which a wrapper's seed follows

    @abstractmethod
    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        """Start the next epoch, and return its batches and marks without recording them.

        A stage that fills host tensors takes them from `allocate`, when given.
        """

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
        return StageIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.cursor.set_epoch(epoch)

    def keeping_position(self) -> AbstractContextManager[None]:
        """Passes made inside this context leave the epoch and the position as they were."""
        return self.cursor.kept()

    def close(self) -> None:
        """End every pass under way and stop its threads. A new pass may follow."""
        for iterator in _iterators(self.cursor):
            iterator.close()

    def _resume_at(self, place: Any) -> None:
        """Move to a loaded position. Loops that are running continue from there too."""
        self.cursor.move_to(place)
        for iterator in _iterators(self.cursor):
            iterator.abandon_pass()

    def __enter__(self: _StageT) -> _StageT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # Accelerate asks for this as it copies a DataLoader's settings into a new one. It asks
            # with a default, so an AttributeError would not stop it.
            asker = name == "multiprocessing_context" and sys._getframe(1).f_globals.get("__name__")
            if asker == "accelerate.data_loader":
                raise TypeError(
                    f"A {type(self).__name__} cannot be rebuilt as a DataLoader, as Accelerate's "
                    "skip_first_batches does: its order and transforms would be lost. Resume with "
                    "accelerator.register_for_checkpointing(loader), or with its state_dict() and "
                    "load_state_dict(). Give a Hugging Face Trainer ignore_data_skip=True as well."
                )
            return object.__getattribute__(self, name)


class StageIterator(Iterator[Any]):
    """Opens its pass at the first `next()`: Lightning calls `set_epoch` after `iter()`.

    Threads may share it. A forked child may not go on with it.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, self.cursor = stage, stage.cursor
        self._pass: Pass | None = None
        self._epoch = 0
        self._closed = False
        self._lock = threading.RLock()  # `close` does not take it, so it can end a wait
        _ITERATORS[self] = None

    def __next__(self) -> Any:
        with self._lock:
            try:
                if self._closed:
                    raise StopIteration
                current = self._pass
                if current is None:
                    self._epoch = self.cursor.upcoming.epoch
                    current = self._pass = self.stage.open_pass()
                mark, batch = next(current)
            except BaseException as error:
                is_open = self._pass is not None and not self._closed
                if is_open and isinstance(error, StopIteration):
                    self.cursor.end_epoch(self._epoch)
                self.close()
                raise
            self.cursor.record(mark.progress)
            return batch

    def __len__(self) -> int:
        return len(self.stage)

    def close(self) -> None:
        """Stop this pass and its threads."""
        self._closed = True
        self._drop_pass()

    def abandon_pass(self) -> None:
        """After a state is loaded, continue from its position.

        If that is the start of an epoch, and a later one or one that the sampler is not set to,
        the iterator ends instead, so that the user's loop over epochs moves on.
        """
        place = self.cursor.upcoming
        awaits_set_epoch = self.cursor.sampler.current not in (None, place.epoch)
        if self._pass is not None and not place.batches:
            self._closed = place.epoch > self._epoch or awaits_set_epoch
        self._drop_pass()

    def leave_to_parent(self) -> None:
        """In a forked child. The pass is never closed, since that would wait for its threads."""
        self._lock = threading.RLock()
        if self._pass is not None:
            self._pass = _InheritedPass(self._pass)

    def _drop_pass(self) -> None:
        current, self._pass = self._pass, None
        if current is not None:
            current.close()

    def __del__(self) -> None:
        self.close()


class _InheritedPass:
    _never_collected: ClassVar[list[Pass]] = []

    def __init__(self, parents: Pass) -> None:
        self._never_collected.append(parents)

    def __next__(self) -> tuple[Mark, Any]:
        raise RuntimeError(
            "This iterator was started before the process forked, and belongs to the parent. "
            "Call iter(loader) again in the child."
        )

    def close(self) -> None:
        pass


# Kept outside the stages, so that those stay picklable. Unlike a WeakSet, it can be listed while
# another thread adds to it.
_ITERATORS: "weakref.WeakKeyDictionary[StageIterator, None]" = weakref.WeakKeyDictionary()


def _iterators(cursor: Cursor | None = None) -> list[StageIterator]:
    alive = (reference() for reference in _ITERATORS.keyrefs())
    return [it for it in alive if it is not None and cursor in (None, it.cursor)]


def _after_fork() -> None:
    for iterator in _iterators():
        iterator.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
