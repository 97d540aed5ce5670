"""Decoded bands and chunks for code that indexes, in one bounded cache for the process."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from numpy.typing import NDArray

from fastpipe.formats.protocol import StoredArray
from fastpipe.plan import Integers
from fastpipe.support.lru import LeastRecentlyUsed

DEFAULT_BYTES = 64 * 2**20
_MOST_REMEMBERED = 2**16

# Set by whoever wants to learn what a dataset reads. Readers call it with an array and the
# places read along its first axes; the other axes are read whole.
ON_READ: ContextVar[Callable[[StoredArray, Sequence[range | Integers]], None] | None] = ContextVar(
    "on_read", default=None
)


class DecodedCache(LeastRecentlyUsed[NDArray[Any]]):
    """Threads decode side by side, and wait for each other only over one and the same entry."""

    def __init__(self) -> None:
        self._claims: list[int] = []
        super().__init__(DEFAULT_BYTES)

    def clear(self) -> None:
        super().clear()
        self._has_discounts = False
        self.count_afresh()

    def count_afresh(self) -> None:
        """From now on, count the bytes decoded, and those among them that were decoded before."""
        self.decoded_bytes = self.repeated_bytes = 0
        self._remembered: set[int] = set()

    @contextmanager
    def limited_to(self, nbytes: int) -> Iterator[None]:
        """The greatest of the limits in force holds. What is held stays for the next pass."""
        self._claims.append(nbytes)
        self._set_limit()
        try:
            yield
        finally:
            self._claims.remove(nbytes)
            self._set_limit()

    def set_limit_for_good(self, nbytes: int) -> None:
        """For a worker process, which serves one loader."""
        self._claims = [nbytes]
        self._set_limit()

    def get(
        self, name: Hashable, decode: Callable[[], NDArray[Any]], room: int = 0
    ) -> NDArray[Any]:
        """Read-only values. `room` is the size of cache that this reader needs.

        Unless a loader's `memory` is in force, the entry counts only for its share of `room`. So a
        few huge chunks fit, and go as soon as smaller ones have filled the usual limit.
        """
        entry = self.entry(name)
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


def _size_of(values: NDArray[Any]) -> int:
    return values.nbytes + (sum(map(len, values.flat)) if values.dtype.hasobject else 0)


CACHE = DecodedCache()
