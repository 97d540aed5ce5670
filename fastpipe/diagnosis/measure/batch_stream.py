"""A loader as an endless series of batches, with a record of the time spent waiting for it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from fastpipe.loaders.stage import StageIterator
from fastpipe.loaders.wrappers.ahead import seconds_behind_device

_ENDED = object()


def _loading_time() -> float:
    """`perf_counter`, less the time that prefetchers have spent waiting for the device."""
    return perf_counter() - seconds_behind_device()


class BatchStream:
    def __init__(self, loader: Iterable[Any], *, one_pass: bool) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] | None = None
        self._in_epoch = 0
        self.one_pass = one_pass
        self.batch: Any = None
        self.ended = False
        self.error: Exception | None = None  # raised later, on every rank at once
        self.taken = 0
        self.epoch_length: int | None = None
        self.waited = 0.0  # seconds, for all but the first batch of each epoch
        self.starting = 0.0  # seconds to end one epoch and to get the next one's first batch
        self.starts = 0

    def advance(self, *, restart: bool = True) -> None:
        """Put the next batch in `batch`, from a new epoch if need be, or else set `ended`."""
        if self.ended:
            return
        began = _loading_time()
        try:
            batch = _ENDED if self._iterator is None else next(self._iterator, _ENDED)
            if batch is not _ENDED:
                self.waited += _loading_time() - began
            elif not restart:
                self.epoch_length, self._iterator = self._in_epoch, None
                return
            elif (batch := self._start_epoch()) is not _ENDED:
                self.starting += _loading_time() - began
                self.starts += 1
        except Exception as error:
            self.error, batch = error, _ENDED
        self.ended = batch is _ENDED
        self._in_epoch += not self.ended
        self.taken += not self.ended
        self.batch = batch

    @contextmanager
    def read_beside(self, device: torch.device) -> Iterator[Callable[[], None]]:
        """Gives a function that asks another thread to take a batch, and does not wait for it."""
        asked, stop, between_epochs = threading.Semaphore(0), threading.Event(), threading.Event()

        def read() -> None:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            while asked.acquire() and not stop.is_set():
                if not between_epochs.is_set():
                    self.advance(restart=False)
                    if self._iterator is None:
                        between_epochs.set()

        def ask() -> None:
            # A worker forked during a step inherits the locks that the step holds, and hangs.
            if between_epochs.is_set():
                self.advance()
                between_epochs.clear()
            else:
                asked.release()

        thread = threading.Thread(target=read, name="fastpipe-diagnose", daemon=True)
        thread.start()
        try:
            yield ask
        finally:
            stop.set()
            asked.release()
            thread.join()

    def close(self) -> None:
        """End the pass under way, and with it the loader's workers or threads."""
        iterator, self._iterator = self._iterator, None
        if isinstance(iterator, StageIterator) and iterator is not self._loader:
            iterator.close()

    def _start_epoch(self) -> Any:
        if self._iterator is not None:
            self.epoch_length = self._in_epoch
        self.close()
        self._iterator, self._in_epoch = iter(self._loader), 0
        batch = next(self._iterator, _ENDED)
        self.one_pass |= batch is _ENDED
        return batch
