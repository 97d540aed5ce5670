"""Decoded bands and chunks for code that indexes, in one bounded cache for the process."""

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.formats.protocol import StoredArray
from fastpipe.formats.reading import Load, Reader, carry_out
from fastpipe.native.calls import entry_point
from fastpipe.plan import Integers
from fastpipe.plan.grid import Grid
from fastpipe.support.lru import LeastRecentlyUsed

DEFAULT_BYTES = 64 * 2**20
_MOST_REMEMBERED = 2**16
_MOST_READERS = 4096

# A hook for tracing what a dataset reads. Readers call it with an array and the
# places read along its first axes; the other axes are read whole.
ON_READ: ContextVar[Callable[[StoredArray, Sequence[range | Integers]], None] | None] = ContextVar(
    "on_read", default=None
)


class DecodedCache(LeastRecentlyUsed[NDArray[Any]]):
    """Threads decode in parallel, and wait for each other only if they want the same entry."""

    def __init__(self) -> None:
        self._claims: list[int] = []
        self._disk: DecodedDir | None = None
        self._readers: dict[StoredArray, tuple[Reader, Grid] | None] = {}
        self.reads = 0
        super().__init__(DEFAULT_BYTES)

    def clear(self) -> None:
        super().clear()
        self._has_discounts = False
        self.count_afresh()

    def count_afresh(self) -> None:
        """From now on, count the bytes decoded, and those among them that were decoded before."""
        self.decoded_bytes = self.repeated_bytes = self.evictions = 0
        self.has_used_disk = False
        self._remembered: set[int] = set()

    @contextmanager
    def limited_to(self, nbytes: int, disk: DecodedDir | None = None) -> Iterator[None]:
        """Sets the limit during a loader's pass. Of several, the largest holds. Entries stay."""
        self._claims.append(nbytes)
        self._disk, self._readers = disk or self._disk, {}
        self._set_limit()
        try:
            yield
        finally:
            self._claims.remove(nbytes)
            self._disk = None if self._disk is disk else self._disk
            self._set_limit()

    def serve_only(self, nbytes: int, disk: DecodedDir | None) -> None:
        """For a worker process, which serves one loader."""
        self._claims, self._disk, self._readers = [nbytes], disk, {}
        self._set_limit()
        self.shrink()

    def shrink(self) -> None:
        """Evicts down to the limit, and returns the freed memory to the system."""
        self.trim()
        if self.evictions and (malloc_trim := entry_point("_ctypes", "malloc_trim")):
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(malloc_trim)(0)
        self.count_afresh()

    @property
    def has_disk(self) -> bool:
        return self._disk is not None

    def rows_from_disk(self, array: StoredArray, rows: Sequence[int] | Integers) -> Any:
        """These rows, through a loader's `decoded_dir`. None where that does not serve."""
        disk, readers = self._disk, self._readers
        if disk is None or disk.is_full or not len(rows):
            return None
        if array not in readers:
            if len(readers) >= _MOST_READERS:
                readers.clear()
            readers[array] = _disk_reader(array, disk, self.limit, int(rows[0]))
        if (found := readers.get(array)) is None:
            return None
        self.reads, self.has_used_disk = self.reads + 1, True
        out = np.empty((len(rows), *array.shape[1:]), array.dtype)
        runs = found[1].runs_of_rows(np.asarray(rows, np.int64), np.arange(len(rows)))
        carry_out((), [Load(found[0], runs, out)], bytearray(1))
        return out

    def get(
        self, name: Hashable, decode: Callable[[], NDArray[Any]], room: int = 0
    ) -> NDArray[Any]:
        """Read-only values. `room` is the size of cache that this reader needs.

        Unless a loader's `memory` is in force, the entry's size is scaled down by the default limit
        over `room`. So a few huge chunks fit, without raising the limit for small ones.
        """
        entry, self.reads = self.entry(name), self.reads + 1
        if entry.value is not None:
            return entry.value
        with entry.lock:
            if entry.value is not None:
                return entry.value
            values = decode()
            values.flags.writeable = False
            nbytes = _size_of(values)
            self.decoded_bytes += nbytes
            if hash(name) in self._remembered:
                self.repeated_bytes += nbytes
            elif len(self._remembered) < _MOST_REMEMBERED:
                self._remembered.add(hash(name))
            if room > DEFAULT_BYTES and not self._claims:
                nbytes, self._has_discounts = nbytes * DEFAULT_BYTES // room, True
            return self.fill(name, entry, values, nbytes)

    def _set_limit(self) -> None:
        self.limit = max(self._claims, default=DEFAULT_BYTES)
        if self._claims and self._has_discounts:
            with self._lock:
                held, self._has_discounts = list(self._entries.items()), False
            for name, entry in held:
                if entry.value is not None:
                    self.fill(name, entry, entry.value, _size_of(entry.value))


def _disk_reader(
    array: StoredArray, disk: DecodedDir, limit: int, row: int
) -> tuple[Reader, Grid] | None:
    """A row must cost no more than a chunk, and a band must fit in memory to be written."""
    row_items = math.prod(array.shape[1:])
    if (
        row_items > math.prod(array.chunk_shape)
        or row_items * array.band_rows * array.dtype.itemsize > limit
    ):
        return None
    grid = Grid(np.array(array.shape[:1]), np.array([array.band_rows]), [array.band_edges])
    band = int(grid.locate(np.array([row]))[0][0])
    return (Reader([array], array.dtype, disk), grid) if disk.key(array, band) else None


def _size_of(values: NDArray[Any]) -> int:
    return values.nbytes + (sum(map(len, values.flat)) if values.dtype.hasobject else 0)


CACHE = DecodedCache()
