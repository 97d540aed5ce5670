"""Which epoch a loader runs next, and how far the user has got."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastpipe.loaders.samplers import EpochLine
from fastpipe.plan.schedule import Progress
from fastpipe.support.arguments import whole_number
from fastpipe.support.per_process import PerProcess


class Cursor:
    """The rules of epochs, for a loader and all the wrappers around it.

    `upcoming` is where the next pass starts; `reached` is what a checkpoint saves. They differ
    after a `break`. Each is a place: a NamedTuple with `epoch`, `batches` and `sampler_epoch`.

    Each pass is the next epoch, unless `set_epoch`, a loaded state or the user's sampler names
    another. A pass never changes that sampler, which other loaders may share.

    Args:
        start_of: gives the place at which an epoch starts.
    """

    def __init__(self, line: EpochLine, start_of: Callable[[int], Any] = Progress) -> None:
        self.line, self._start_of = line, start_of
        self.follows_sampler = True
        self._upcoming = self._reached = start_of(0)
        self._turn: PerProcess[threading.Lock] = PerProcess()

    @property
    def upcoming(self) -> Any:
        self._follow_sampler()
        return self._upcoming

    @property
    def reached(self) -> Any:
        self._follow_sampler()
        return self._reached

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch")
        # Naming the epoch of a state just loaded keeps its position: Lightning does that.
        if epoch != self.upcoming.epoch:
            self._upcoming = self._start_of(epoch)
        self._reached = self._upcoming
        self.line.tell(epoch)

    def move_to(self, place: Any) -> None:
        self._upcoming = self._reached = place
        if place.sampler_epoch is not None:
            self.line.tell(place.sampler_epoch)
        self.line.news()  # the state overrules what was said before it

    def begin_pass(self) -> Any:
        with self._turn.get(threading.Lock):
            start = self._reached = self.upcoming._replace(sampler_epoch=self.line.epoch)
            self._upcoming = self._start_of(start.epoch + 1)
        return start

    def record(self, place: Any) -> None:
        self._reached = place

    def end_epoch(self, epoch: int) -> None:
        """A pass has run out. Its last batch cannot always know that it is the last."""
        if self._reached.epoch == epoch and self._reached is not self._upcoming:
            self._reached = self._start_of(epoch + 1)

    @contextmanager
    def kept(self) -> Iterator[None]:
        places, told = (self.upcoming, self._reached), self.line.epoch
        try:
            yield
        finally:
            self._upcoming, self._reached = places
            if told is not None and told != self.line.epoch:
                self.line.tell(told)
            self.line.news()

    def _follow_sampler(self) -> None:
        epoch, upcoming = self.line.news(), self._upcoming
        if epoch is None or not self.follows_sampler:
            return
        if epoch not in (upcoming.epoch, upcoming.sampler_epoch):
            self._upcoming = self._reached = self._start_of(epoch)
