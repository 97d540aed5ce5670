"""Compresses and writes rows on threads, while the caller computes the next ones."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np

from fastpipe.convert.columns import RowBlock, count_bytes
from fastpipe.support.cpus import usable_cores
from fastpipe.support.parallel import map_ahead, map_concurrently

# Rows are buffered for this many bytes or seconds, and then written in one round. A kill loses the
# round being written and the one being buffered.
_ROUND_BYTES = 32 * 2**20
_ROUND_SECONDS = 5.0
_MOST_THREADS = 16


class Writer:
    """Appends to `arrays` from row `start` on, and calls `on_written(rows)` as rows are stored."""

    def __init__(
        self, arrays: Sequence[Any], start: int, on_written: Callable[[int], None]
    ) -> None:
        self._arrays, self.rows, self._on_written = arrays, start, on_written
        self._threads = min(_MOST_THREADS, usable_cores())
        self._blocks: list[RowBlock] = []  # each is removed only after it is written
        self._lock = threading.Lock()  # one round at a time, because two may share a chunk

    def write(self, blocks: Iterable[RowBlock]) -> None:
        """After an error it still writes the blocks that it has taken: those rows were good."""
        try:
            with closing(map_ahead(self._write_round, self._buffer(blocks), 1)) as rounds:
                for _ in rounds:
                    pass
        finally:
            self._write_round()

    def _buffer(self, blocks: Iterable[RowBlock]) -> Iterator[None]:
        """Yields whenever a round is due."""
        size, since = 0, time.monotonic()
        for block in blocks:
            self._blocks.append(block)
            size += sum(map(count_bytes, block))
            if size >= _ROUND_BYTES or time.monotonic() - since >= _ROUND_SECONDS:
                yield
                size, since = 0, time.monotonic()
        yield

    def _write_round(self, _: None = None) -> None:
        with self._lock:
            if not (blocks := self._blocks.copy()):
                return
            start, parts = self.rows, []
            stop = start + sum(len(block[0]) for block in blocks)
            for array, pieces in zip(self._arrays, zip(*blocks, strict=True), strict=True):
                if array.shape[0] < stop:
                    array.resize((stop, *array.shape[1:]))
                values = np.concatenate(pieces)
                # Cut at chunk edges, so that no two threads write one chunk.
                chunk = array.chunks[0]
                step = chunk * -(-len(values) // (chunk * self._threads))
                edges = [start, *range(start - start % chunk + step, stop, step), stop]
                for low, high in pairwise(edges):
                    parts.append((array, slice(low, high), values[low - start : high - start]))
            map_concurrently(lambda part: _store(*part), parts, most=self._threads)
            del self._blocks[: len(blocks)]
            self.rows = stop
            self._on_written(stop)


def _store(array: Any, rows: slice, values: Any) -> None:
    array[rows] = values
