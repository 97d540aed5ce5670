"""One value of a store, for formats that keep many rows in one file."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

from fastpipe.errors import StoreError
from fastpipe.stores.base import ByteRange, Store, join
from fastpipe.stores.cached import CachedStore
from fastpipe.stores.concurrent import in_background
from fastpipe.stores.disk_cache import DiskCache
from fastpipe.stores.files import READ_FLAGS, scatter
from fastpipe.stores.folder import FolderStore

_HEAD_BYTES = 4096


class Stamp(NamedTuple):
    """Changes when a local file is written again."""

    size: int
    modified: int  # in nanoseconds

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns)


class StoredFile(NamedTuple):
    """Offsets are found once, so a local file that changes afterwards is refused."""

    store: Store
    key: str
    head: bytes  # its first bytes, by which a format knows it
    path: str | None = None  # these two are None unless it is a file of its own on this machine
    stamp: Stamp | None = None

    @classmethod
    def find(cls, store: Store, key: str) -> "StoredFile | None":
        path = stamp = None
        if isinstance(store, FolderStore):
            path = os.path.realpath(os.path.join(store.local_path, key))
            if os.path.isdir(path):
                return None
            if os.path.exists(path):
                stamp = Stamp.of(os.stat(path))
        head = store.read_range(key, 0, _HEAD_BYTES)
        return None if head is None else cls(store, key, bytes(head), path, stamp)

    @property
    def name(self) -> str:
        return join(self.store.name, self.key)

    def size(self) -> int | None:
        """None where a server does not tell."""
        if self.stamp is not None:
            return self.stamp.size
        found = self.store.read_end(self.key, 1)
        return found[1] if found else None

    def read(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        """Every byte of each range, with neighbours read together."""
        found = self.store.read_ranges(self.key, ranges)
        if self.path is not None:
            self._check(os.stat(self.path))
        return self._whole(ranges, found)

    def fetch(self, ranges: Sequence[ByteRange]) -> Future[list[memoryview]]:
        """`read`, without waiting on a network."""
        return in_background(lambda: self.read(ranges), self.store.is_remote)

    def read_into(self, out: memoryview, start: int) -> None:
        if self.path is not None:
            with self.opened() as descriptor:
                if scatter(descriptor, [out], start) == len(out):
                    return
        out[:] = self.read([(start, len(out))])[0]

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor of the local file, as it was when found."""
        assert self.path is not None
        descriptor = os.open(self.path, READ_FLAGS)
        try:
            self._check(os.fstat(descriptor))
            yield descriptor
        finally:
            os.close(descriptor)

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "StoredFile":
        if not self.store.is_remote:
            return self
        cache = DiskCache(cache_dir, limit)
        return self._replace(store=CachedStore(self.store, cache, self.store.identity(self.key)))

    def _check(self, status: os.stat_result) -> None:
        if Stamp.of(status) != self.stamp:
            raise StoreError("the file has changed since it was opened: open it again")

    def _whole(
        self, ranges: Sequence[ByteRange], found: Sequence[memoryview | None]
    ) -> list[memoryview]:
        whole = []
        for (start, length), data in zip(ranges, found, strict=True):
            if data is None:
                raise FileNotFoundError("the file has been deleted, moved or unmounted")
            if len(data) != length:
                self.store.forget(self.key, (start, length))
                raise StoreError(f"the file is cut short: it ends before byte {start + length:,}")
            whole.append(data)
        return whole
