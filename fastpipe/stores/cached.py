"""A remote store behind a disk cache."""

import time
from collections.abc import Iterable, Sequence

from fastpipe.stores.base import ByteRange, Store
from fastpipe.stores.disk_cache import DiskCache

_UNKNOWN_SIZE = 2**64 - 1
_CLOCK_SLACK_SECONDS = 0.05  # file times come from a coarser clock


class CachedStore(Store):
    """Keeps each range by itself, since the next epoch will merge them in other ways."""

    is_remote = True

    def __init__(self, inner: Store, cache: DiskCache, identity: str) -> None:
        self._inner, self._cache, self._identity, self.name = inner, cache, identity, inner.name
        # An absence is believed for this run alone: an upload may have been under way.
        self._started = time.time() - _CLOCK_SLACK_SECONDS

    def read(self, key: str, limit: int) -> memoryview | None:
        data = self._cache.get(self._name(key, None))
        if data is None and not self._is_absent(key):
            data = self._inner.read(key, limit)
            self._keep(key, None, data)
        return data

    def read_range(self, key: str, start: int, length: int) -> memoryview | None:
        return self.read_ranges(key, [(start, length)])[0]

    def read_ranges(self, key: str, spans: Sequence[ByteRange]) -> list[memoryview | None]:
        found = {span: self._cache.get(self._name(key, span)) for span in spans}
        lacking = [span for span, data in found.items() if data is None]
        if lacking and not self._is_absent(key):
            for span, data in zip(lacking, self._inner.read_ranges(key, lacking), strict=True):
                found[span] = data
                self._keep(key, span, data)
        return [found[span] for span in spans]

    def read_end(self, key: str, length: int) -> tuple[memoryview, int | None] | None:
        name = self._name(key, (-1, length))
        if (entry := self._cache.get(name)) is not None:
            size = int.from_bytes(entry[:8], "little")
            return entry[8:], None if size == _UNKNOWN_SIZE else size
        if self._is_absent(key):
            return None
        found = self._inner.read_end(key, length)
        if found is None:
            self._keep(key, None, None)
        else:
            self._cache.put(name, (found[1] or _UNKNOWN_SIZE).to_bytes(8, "little"), found[0])
        return found

    def children(self, path: str) -> Iterable[str]:
        return self._inner.children(path)

    def forget(self, key: str, span: ByteRange | None) -> None:
        self._cache.discard(self._name(key, span))

    def _name(self, key: str, part: ByteRange | str | None) -> str:
        return f"{self._identity}\n{key}\n{part}"

    def _is_absent(self, key: str) -> bool:
        return self._cache.get(self._name(key, "absent"), self._started) is not None

    def _keep(self, key: str, span: ByteRange | None, data: memoryview | None) -> None:
        if data is None:
            self._cache.put(self._name(key, "absent"))
        else:
            self._cache.put(self._name(key, span), data)
