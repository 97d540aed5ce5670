"""Which epoch a loader runs next, and how far the user has got."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastpipe.plan.schedule import Progress
from fastpipe.support.arguments import whole_number


class Cursor:
    """`upcoming` is where the next pass starts; `reached` is what a checkpoint saves.

    They differ after a `break`. A user may hold a DistributedSampler and call `set_epoch` on it
    alone, so its `epoch` is kept equal to the upcoming one, and any change to it is followed.
    """

    def __init__(self, distributed_sampler: Any = None) -> None:
        self._sampler = distributed_sampler
        self._upcoming = self._reached = Progress(0)

    @property
    def upcoming(self) -> Progress:
        self._follow_sampler()
        return self._upcoming

    @property
    def reached(self) -> Progress:
        self._follow_sampler()
        return self._reached

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch")
        # Naming the epoch of a state just loaded keeps its position: Lightning does that.
        self.move_to(self._upcoming if epoch == self._upcoming.epoch else Progress(epoch))

    def move_to(self, progress: Progress) -> None:
        self._place(progress, progress)

    def begin_pass(self) -> Progress:
        start = self.upcoming
        self._place(Progress(start.epoch + 1), start)
        return start

    def record(self, progress: Progress) -> None:
        self._reached = progress

    @contextmanager
    def kept(self) -> Iterator[None]:
        upcoming, reached = self.upcoming, self._reached
        try:
            yield
        finally:
            self._place(upcoming, reached)

    def _place(self, upcoming: Progress, reached: Progress) -> None:
        self._upcoming, self._reached = upcoming, reached
        if self._sampler is not None:
            self._sampler.set_epoch(upcoming.epoch)

    def _follow_sampler(self) -> None:
        if self._sampler is not None and self._sampler.epoch != self._upcoming.epoch:
            self.set_epoch(self._sampler.epoch)
