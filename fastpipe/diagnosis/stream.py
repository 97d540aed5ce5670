"""A loader as an endless supply of batches, with a record of the time spent waiting for it."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from fastpipe.stage import StageIterator

ENDED = object()


class BatchStream:
    def __init__(self, loader: Iterable[Any], *, one_pass: bool) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] | None = None
        self._in_epoch = 0
        self.one_pass = one_pass
        self.ended = False
        self.error: Exception | None = None  # held back until every rank knows of it
        self.taken = 0
        self.epoch_length: int | None = None
        self.waited = 0.0  # for all but the first batch of an epoch
        self.starting = 0.0  # for the first batches, and for the end of the epoch before each
        self.starts = 0

    def take(self) -> Any:
        """The next batch, from a new epoch if need be, or `ENDED`."""
        if self.ended:
            return ENDED
        began = perf_counter()
        try:
            batch = ENDED if self._iterator is None else next(self._iterator, ENDED)
            if batch is not ENDED:
                self.waited += perf_counter() - began
            elif (batch := self._start_epoch()) is not ENDED:
                self.starting += perf_counter() - began
                self.starts += 1
        except Exception as error:
            self.error, batch = error, ENDED
        self.ended = batch is ENDED
        self._in_epoch += not self.ended
        self.taken += not self.ended
        return batch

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
        batch = next(self._iterator, ENDED)
        self.one_pass |= batch is ENDED
        return batch
