"""Decoded bands and chunks for code that indexes, in one bounded cache for the process."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

DEFAULT_BYTES = 64 * 2**20
_ENTRY_BYTES = 512  # Python's share of an entry


class _Decoded:
    __slots__ = ("lock", "nbytes", "values")

    def __init__(self) -> None:
        self.values: NDArray[Any] | None = None
        self.lock, self.nbytes = threading.Lock(), 0


class DecodedCache:
    """Threads decode side by side, and wait for each other only over one and the same entry."""

    def __init__(self) -> None:
        self.limit = DEFAULT_BYTES
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, _Decoded] = OrderedDict()
        self._lock, self._held = threading.Lock(), 0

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
            while self._held > self.limit and len(self._entries) > 1:
                self._held -= self._entries.popitem(last=False)[1].nbytes
        return values


CACHE = DecodedCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CACHE.clear)  # another thread may have held a lock
