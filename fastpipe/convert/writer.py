"""Compresses and writes rows on threads, while the caller computes the next ones."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from fastpipe.convert.columns import RowBlock, count_bytes
from fastpipe.support.cpus import usable_cores

# Rows are buffered for this many bytes or seconds, and then written in one round. A kill loses the
# round being written and the one being buffered.
_ROUND_BYTES = 32 * 2**20
_ROUND_SECONDS = 5.0
_MOST_THREADS = 16


class Writer:
    """Appends to `arrays` from row `start` on, and calls `on_written(rows)` as rows are stored.

    Leaving the context writes what is left, also after an error: those rows were good.
    """

    def __init__(
        self, arrays: Sequence[Any], start: int, on_written: Callable[[int], None]
    ) -> None:
        self._arrays, self._written, self._on_written = arrays, start, on_written
        self._thread_count = min(_MOST_THREADS, usable_cores())
        self._threads = ThreadPoolExecutor(self._thread_count, "fastpipe-compress")
        # One round at a time, because two rounds may share a chunk.
        self._rounds = ThreadPoolExecutor(1, "fastpipe-write")
        self._round: Future[None] | None = None
        self._blocks: list[RowBlock] = []
        self._bytes, self._since = 0, time.monotonic()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._threads, self._rounds:
            self._start_round()
            self._finish_round()

    def append(self, block: RowBlock) -> None:
        self._blocks.append(block)
        self._bytes += sum(map(count_bytes, block))
        if self._bytes >= _ROUND_BYTES or time.monotonic() - self._since >= _ROUND_SECONDS:
            self._start_round()

    def _start_round(self) -> None:
        self._finish_round()
        blocks, self._blocks = self._blocks, []
        self._bytes, self._since = 0, time.monotonic()
        if blocks:
            self._round = self._rounds.submit(self._write, blocks)

    def _finish_round(self) -> None:
        """A failed round raises here every time, or later rows would be written in its place."""
        if self._round is not None:
            self._round.result()

    def _write(self, blocks: list[RowBlock]) -> None:
        start = self._written
        stop = start + sum(len(block[0]) for block in blocks)
        tasks = []
        for array, pieces in zip(self._arrays, zip(*blocks, strict=True), strict=True):
            values = np.concatenate(pieces)
            # Cut at chunk edges, so that no two threads write one chunk.
            chunk = array.chunks[0]
            step = chunk * -(-len(values) // (chunk * self._thread_count))
            edges = [start, *range(start - start % chunk + step, stop, step), stop]
            for low, high in pairwise(edges):
                rows = values[low - start : high - start]
                tasks.append(self._threads.submit(array.__setitem__, slice(low, high), rows))
        for task in tasks:
            task.result()
        self._written = stop
        self._on_written(stop)
