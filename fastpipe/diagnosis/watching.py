"""`watch`: the share of a real run that is spent waiting for data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from fastpipe.device import Allocate
from fastpipe.loaders.stage import Mark, Pass
from fastpipe.loaders.wrappers.ahead import seconds_behind_device
from fastpipe.loaders.wrappers.wrapper import Wrapper
from fastpipe.support.arguments import whole_number
from fastpipe.support.wording import Log, check_log, duration, to_stderr

_NOTABLE_SHARE = 0.1


def watch(
    loader: Iterable[Any],
    *,
    every: int | None = None,
    log: Log | None = to_stderr,
) -> "Watched":
    """The same batches, and a line at the end of each pass on the time spent waiting for them.

    Args:
        loader: any iterable of batches. Wrap the outermost one, outside any prefetcher.
        every: also report after every so many batches.
        log: takes each line. None is silent: read `.waiting_share` or `str()` instead.
    """
    return Watched(loader, every, log)


class Watched(Wrapper):
    """Its figures describe the pass under way, or else the last one."""

    def __init__(self, loader: Iterable[Any], every: int | None, log: Log | None) -> None:
        super().__init__(loader)
        check_log(log)
        self._every = None if every is None else whole_number(every, "every", least=1)
        self._log = log
        self.batches = 0
        self.waited = 0.0  # seconds inside the loader, less those in which the GPU was busy
        self.elapsed = 0.0  # seconds in all

    @property
    def waiting_share(self) -> float:
        """The share of the time spent waiting for the loader, from 0 to 1."""
        return self.waited / self.elapsed if self.elapsed else 0.0

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        began = perf_counter()
        return _WatchedPass(self, self.inner.open_pass(allocate), began)

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        # Passes inside this, such as those of `diagnose`, are not training and do not count.
        kept = self._log, self.batches, self.waited, self.elapsed
        self._log = None
        try:
            with self.inner.keeping_position():
                yield
        finally:
            self._log, self.batches, self.waited, self.elapsed = kept

    def __repr__(self) -> str:
        if not self.batches:
            return "fastpipe.watch: no batch yet"
        advice = " fastpipe.diagnose can tell why." if self.waiting_share >= _NOTABLE_SHARE else ""
        return (
            f"fastpipe.watch: {self.waiting_share:.0%} of {duration(self.elapsed)} spent waiting "
            f"for data, {duration(self.waited / self.batches)} a batch over "
            f"{self.batches:,} batches.{advice}"
        )


class _WatchedPass:
    def __init__(self, owner: Watched, source: Pass, began: float) -> None:
        self._owner, self._source, self._began = owner, source, began
        self._batches = self._reported = 0
        self._stepped = False  # without a step's time, the share is always 100%
        try:
            self._last: int | None = len(owner) - 1
        except (TypeError, NotImplementedError):
            self._last = None
        owner.batches = 0
        owner.waited = owner.elapsed = self._waited = perf_counter() - began

    def __next__(self) -> tuple[Mark, Any]:
        owner = self._owner
        asked, behind = perf_counter(), seconds_behind_device()
        self._stepped = self._batches > 0
        try:
            marked = next(self._source)
            self._batches += 1
        finally:
            answered = perf_counter()
            self._waited += answered - asked - (seconds_behind_device() - behind)
            owner.batches, owner.waited = self._batches, self._waited
            owner.elapsed = answered - self._began
        # Lightning stops at the last batch, and keeps the iterator open until the next epoch.
        if marked[0].batch == self._last or (owner._every and self._batches % owner._every == 0):
            self._report()
        return marked

    def close(self) -> None:
        self._source.close()
        self._report()

    def _report(self) -> None:
        owner = self._owner
        if owner._log is not None and self._stepped and self._batches > self._reported:
            self._reported = self._batches
            if owner.batches == self._batches:  # else a later pass has taken over
                owner._log(repr(owner))
