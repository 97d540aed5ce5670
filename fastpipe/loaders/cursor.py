"""Which epoch a loader runs next, and how far the user has got."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastpipe.loaders.samplers import SamplerEpoch
from fastpipe.plan.schedule import Progress
from fastpipe.support.arguments import whole_number
from fastpipe.support.per_process import PerProcess


class Cursor:
    """The epoch and the position, shared by a loader and all the wrappers around it.

    `upcoming` is where the next pass starts; `reached` is what a checkpoint saves. They differ
    after a `break`. Each is a place: a NamedTuple with `epoch`, `batches` and `sampler_epoch`.

    Each pass is the next epoch, unless `set_epoch`, a loaded state or a change in the `.epoch` of
    the user's sampler names another. A pass does not advance that sampler, which other loaders may
    share. So `sampler_epoch` decides a sampler's order, as in torch, while `epoch` counts on and
    gives every pass its own augmentation.

    Args:
        start_of: gives the place at which an epoch starts.
    """

    def __init__(self, sampler: SamplerEpoch, start_of: Callable[[int], Any] = Progress) -> None:
        self.sampler, self._start_of = sampler, start_of
        self._upcoming = self._reached = start_of(0)
        self._repeatable: int | None = None  # the latest pass's epoch, if `upcoming` may repeat it
        self._skip: int | None = None  # batches that the next pass leaves out, in whichever epoch
        self.is_kept = False
        self._lock: PerProcess[threading.Lock] = PerProcess()

    @property
    def upcoming(self) -> Any:
        """A pass that stopped early is run again, once, if the sampler is still at its epoch.

        Loops often look at one batch and then call `sampler.set_epoch(0)`, which changes nothing
        that we could see.
        """
        self._follow_sampler()
        if self._reached.epoch == self._repeatable == self.sampler.current:
            return self._start_of(self._reached.epoch)
        return self._upcoming

    @property
    def reached(self) -> Any:
        self._follow_sampler()
        return self._with_sampler_epoch(self._reached) if self._skip is None else self.next_start()

    @property
    def is_unread(self) -> bool:
        """Whether no pass has begun since the cursor was made or moved."""
        return self.upcoming is self._reached

    def set_epoch(self, epoch: int) -> None:
        epoch, upcoming = whole_number(epoch, "epoch"), self.upcoming
        # Naming the epoch of a state just loaded keeps its position: Lightning does that.
        self._jump(upcoming if epoch == upcoming.epoch else self._start_of(epoch))
        self.sampler.set(epoch)

    def skip(self, batches: int) -> None:
        """It outlasts `set_epoch`, which the Hugging Face Trainer calls afterwards."""
        self._skip = batches

    def move_to(self, place: Any) -> None:
        self._jump(place)
        self._skip = None
        if place.sampler_epoch is not None:
            self.sampler.set(place.sampler_epoch)
        self.sampler.poll()  # a loaded state overrules any earlier `sampler.set_epoch`

    def next_start(self) -> Any:
        """The place that `begin_pass` would return now."""
        if self._skip is None:
            return self._with_sampler_epoch(self.upcoming)
        start = self._with_sampler_epoch(self._start_of(self.upcoming.epoch))
        return start._replace(batches=self._skip)

    def place_at(self, epoch: int, batches: int) -> Any:
        """The place that `set_epoch` and `skip` lead to."""
        told = epoch if self.sampler.samplers else None
        return self._start_of(epoch)._replace(batches=batches, sampler_epoch=told)

    def begin_pass(self) -> Any:
        with self._lock.get(threading.Lock):
            start = self._reached = self.next_start()
            if start.sampler_epoch not in (None, self.sampler.current):
                self.sampler.set(start.sampler_epoch)  # a resumed epoch keeps its order
            is_first_try = start.epoch == start.sampler_epoch != self._repeatable
            self._repeatable = start.epoch if is_first_try else None
            self._upcoming, self._skip = self._start_of(start.epoch + 1), None
        return start

    def record(self, place: Any) -> None:
        self._reached = place

    def end_epoch(self, epoch: int) -> None:
        """A pass has run out. Without a length, its last batch could not say so."""
        if self._reached.epoch == epoch and self._reached is not self._upcoming:
            self._reached = self._start_of(epoch + 1)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Puts the position and the sampler's epoch back afterwards."""
        self._follow_sampler()
        before = self._upcoming, self._reached, self._repeatable, self._skip, self.is_kept
        sampler_epoch, self.is_kept = self.sampler.current, True
        try:
            yield
        finally:
            self._upcoming, self._reached, self._repeatable, self._skip, self.is_kept = before
            if sampler_epoch is not None and sampler_epoch != self.sampler.current:
                self.sampler.set(sampler_epoch)
            self.sampler.poll()

    def _jump(self, place: Any) -> None:
        self._upcoming = self._reached = place
        self._repeatable = None

    def _with_sampler_epoch(self, place: Any) -> Any:
        """A place inside an epoch keeps the sampler's epoch that it began with."""
        return place if place.batches else place._replace(sampler_epoch=self.sampler.current)

    def _follow_sampler(self) -> None:
        epoch, upcoming = self.sampler.poll(), self._upcoming
        if epoch is not None and epoch not in (upcoming.epoch, upcoming.sampler_epoch):
            self._jump(self._start_of(epoch))
