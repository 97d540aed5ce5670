"""`Stage`, the base class of every loader and wrapper, and the iterator that the user gets.

Stages read ahead of the user, yet a checkpoint must count delivered batches only. So each batch
travels with a `Mark`, its position. When the iterator hands the batch over, it records that
position in the `Cursor` that a loader shares with its wrappers.
"""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from fastpipe.device import Allocate
from fastpipe.loaders import frameworks
from fastpipe.loaders.cursor import Cursor
from fastpipe.support.arguments import whole_number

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
    # On an epoch's last batch: the samples in all the ranks' batches, if repeats follow them, or 0.
    remainder: int | None = None
    compare_ranks: Callable[[], None] | None = None  # to be called once the user takes the batch
    source: tuple[int, ...] = ()  # the loader that each weighted Mix chose, from the outside in


class Pass(Protocol):
    """One trip through the data. A generator will do."""

    def __next__(self) -> tuple[Mark, Any]: ...

    def close(self) -> None:
        """Stop all work promptly. May be called again."""


class Stage(ABC):
    """A loader, or a wrapper of one. Not a DataLoader, since frameworks rebuild those."""

    cursor: Cursor
    _given_world_size: int | None = None  # the loader's, which a wrapper's seed follows
    _can_skip = True  # whether an epoch's number is enough to give its order again
    _marks_its_end = True  # whether its last batch has a `remainder`
    _has_run = False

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
        # What Ray's prepare_data_loader returns holds one batch that the user has not had yet.
        return StageIterator(self, is_ahead=frameworks.caller_module().startswith("ray.train."))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.cursor.set_epoch(epoch)

    def skip(self: _StageT, batches: int) -> _StageT:
        """Make the next pass leave out its epoch's first batches, for a run that saved no state."""
        if whole_number(batches, "batches") and not self._can_skip:
            raise ValueError(
                "This loader cannot give an earlier run's order from the epoch's number alone. "
                "Resume it with state_dict() and load_state_dict(), or use shuffle=True and seed=."
            )
        self.cursor.skip(batches)
        return self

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
            is_rebuilding = name == "multiprocessing_context"
            if is_rebuilding and frameworks.caller_module() == "accelerate.data_loader":
                raise TypeError(
                    f"A {type(self).__name__} cannot be rebuilt as a DataLoader, as Accelerate's "
                    "skip_first_batches does: its order and transforms would be lost. Call "
                    "loader.skip(batches) instead. In a Hugging Face Trainer, add the method `def "
                    "get_resumed_dataloader(self, loader, batches): return loader.skip(batches)`."
                )
            if name == "worker_init_fn" and frameworks.caller_module().startswith("ray.train."):
                raise TypeError(
                    "prepare_data_loader would rebuild the DataLoader without its wrapper. Give "
                    "it sampler=DistributedSampler(dataset), or use fastpipe.DataLoader."
                )
            return object.__getattribute__(self, name)


class StageIterator(Iterator[Any]):
    """Opens its pass at the first `next()`: Lightning calls `set_epoch` after `iter()`.

    Threads may share it. A forked child may not go on with it.
    """

    def __init__(self, stage: Stage, is_ahead: bool = False) -> None:
        self.stage, self.cursor = stage, stage.cursor
        self._is_ahead = is_ahead
        self._held: Mark | None = None  # by a consumer that is one batch ahead of the user
        self._accelerated: frameworks.AcceleratedPass | None = None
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
                if self._held is not None:
                    self.cursor.record(self._held.progress)
                mark, batch = next(self._pass or self._open_pass())
                if mark.compare_ranks is not None and not self.cursor.is_kept:
                    mark.compare_ranks()
            except BaseException as error:
                is_open = self._pass is not None and not self._closed
                if is_open and isinstance(error, StopIteration):
                    self.cursor.end_epoch(self._epoch)
                self.close()
                raise
            if self._is_ahead:
                self._held = mark
            else:
                self.cursor.record(mark.progress)
            if mark.remainder is not None and (told := self._accelerated) is not None:
                told.end_of_dataloader, told.remainder = True, mark.remainder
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

    def _open_pass(self) -> Pass:
        stage, self._epoch = self.stage, self.cursor.upcoming.epoch
        current = self._pass = stage.open_pass()
        if frameworks.accelerate_processes() and stage._marks_its_end:
            self._accelerated = frameworks.AcceleratedPass()
            if not stage._has_run and stage._given_world_size != 1:
                frameworks.warn_of_hurried_scheduler()
        stage._has_run = True
        return current

    def _drop_pass(self) -> None:
        told, self._accelerated, self._held = self._accelerated, None, None
        if told is not None:
            told.close()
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
