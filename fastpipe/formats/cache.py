"""Decoded bands and chunks for code that indexes, in one bounded cache for the process."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numpy.typing import NDArray

from fastpipe.formats.protocol import StoredArray
from fastpipe.plan import Integers

DEFAULT_BYTES = 64 * 2**20
_ENTRY_BYTES = 512  # Python's share of an entry
_MOST_REMEMBERED = 2**16

# Set by whoever wants to learn what a dataset reads. Readers call it with an array and the
# places read along its first axes; the other axes are read whole.
ON_READ: ContextVar[Callable[[StoredArray, Sequence[range | Integers]], None] | None] = ContextVar(
    "on_read", default=None
)


class _Decoded:
    __slots__ = ("lock", "nbytes", "values")

    def __init__(self) -> None:
        self.values: NDArray[Any] | None = None
        self.lock, self.nbytes = threading.Lock(), 0


class DecodedCache:
    """Threads decode side by side, and wait for each other only over one and the same entry."""

    def __init__(self) -> None:
        self._usual_limit = DEFAULT_BYTES
        self._claims: list[int] = []
        self.clear()

    @property
    def limit(self) -> int:
        return max(self._claims, default=self._usual_limit)

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, _Decoded] = OrderedDict()
        self._lock, self._held = threading.Lock(), 0
        self.count_afresh()

    def count_afresh(self) -> None:
        """From now on, count the bytes decoded, and those among them that were decoded before."""
        self.decoded_bytes = self.repeated_bytes = 0
        self._remembered: set[int] = set()

    def make_room(self, nbytes: int) -> None:
        """For a reader that cannot work in less. A loader's `memory` overrules it."""
        self._usual_limit = max(self._usual_limit, nbytes)

    @contextmanager
    def limited_to(self, nbytes: int) -> Iterator[None]:
        """The greatest of the limits in force holds. What is held stays for the next pass."""
        self._claims.append(nbytes)
        try:
            yield
        finally:
            self._claims.remove(nbytes)

    def set_limit_for_good(self, nbytes: int) -> None:
        """For a worker process, which serves one loader."""
        self._claims = [nbytes]

    def trim(self) -> None:
        # A finalizer may call this on a thread that holds the lock, and that thread trims anyway.
        if self._lock.acquire(blocking=False):
            try:
                self._evict()
            finally:
                self._lock.release()

    def get(self, name: Hashable, decode: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Read-only values. The longest unused go first, and the newest always stays."""
        with self._lock:
            entry = self._entries.get(name) or self._entries.setdefault(name, _Decoded())
            self._entries.move_to_end(name)
        if entry.values is None:
            with entry.lock:
                if entry.values is None:
                    entry.values = self._count(name, entry, decode())
        return entry.values

    def _count(self, name: Hashable, entry: _Decoded, values: NDArray[Any]) -> NDArray[Any]:
        values.flags.writeable = False
        nbytes = values.nbytes + (sum(map(len, values.flat)) if values.dtype.hasobject else 0)
        with self._lock:
            if self._entries.get(name) is entry:  # else it was dropped while being decoded
                entry.nbytes = nbytes + _ENTRY_BYTES
                self._held += entry.nbytes
            self.decoded_bytes += nbytes
            if hash(name) in self._remembered:
                self.repeated_bytes += nbytes
            elif len(self._remembered) < _MOST_REMEMBERED:
                self._remembered.add(hash(name))
            self._evict()
        return values

    def _evict(self) -> None:
        limit = self.limit
        while self._held > limit and len(self._entries) > 1:
            self._held -= self._entries.popitem(last=False)[1].nbytes


CACHE = DecodedCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CACHE.clear)  # another thread may have held a lock
