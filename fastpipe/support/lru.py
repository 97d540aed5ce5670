"""A cache of limited size that drops the least recently used entries first."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
_ENTRY_BYTES = 512  # the overhead of an entry's Python objects


class CacheEntry(Generic[_Value]):
    """A value with a lock, so that threads which miss at the same time compute it only once."""

    __slots__ = ("lock", "nbytes", "value")

    def __init__(self) -> None:
        self.value: _Value | None = None
        self.lock, self.nbytes = threading.Lock(), 0


class LeastRecentlyUsed(Generic[_Value]):
    """Thread-safe, and emptied in a forked child. The newest entry is never evicted."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.clear()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.clear)  # another thread may have held a lock

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, CacheEntry[_Value]] = OrderedDict()
        self._lock, self._held, self.evictions = threading.Lock(), 0, 0

    def entry(self, name: Hashable) -> CacheEntry[_Value]:
        with self._lock:
            entry = self._entries.get(name) or self._entries.setdefault(name, CacheEntry())
            self._entries.move_to_end(name)
            return entry

    def fill(self, name: Hashable, entry: CacheEntry[_Value], value: _Value, nbytes: int) -> _Value:
        with self._lock:
            entry.value = value
            if self._entries.get(name) is entry:  # else it was dropped while it was being made
                self._held += nbytes + _ENTRY_BYTES - entry.nbytes
                entry.nbytes = nbytes + _ENTRY_BYTES
            self._evict()
        return value

    def trim(self) -> None:
        # A finalizer may call this on a thread that holds the lock, and that thread trims anyway.
        if self._lock.acquire(blocking=False):
            try:
                self._evict()
            finally:
                self._lock.release()

    def _evict(self) -> None:
        while self._held > self.limit and len(self._entries) > 1:
            self._held -= self._entries.popitem(last=False)[1].nbytes
            self.evictions += 1
