"""One value of a store, for formats that keep many rows in one file."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fastpipe.errors import StoreError
from fastpipe.stores.base import ABOUT, NO_BYTES, ByteRange, Reply, Store, Wanted, join
from fastpipe.stores.cache.disk_cache import DiskCache
from fastpipe.stores.cache.store import CachedStore
from fastpipe.stores.failures import FileChangedError
from fastpipe.stores.local.files import READ_FLAGS, below, fill
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.local.stamps import Stamp
from fastpipe.stores.seekable import Seekable

_HEAD_BYTES = 4096


class StoredFile(NamedTuple):
    """Formats work out their offsets once, so reading raises if the file has changed since."""

    store: Store
    key: str
    head: bytes  # its first bytes, by which a format knows it
    path: str | None = None  # this and `stamp` are None for a remote file or a zip entry
    stamp: Stamp | None = None
    about: tuple[int | None, str | None] = (None, None)  # its size and stamp, from its store

    @classmethod
    def find(cls, store: Store, key: str) -> "StoredFile | None":
        path = stamp = None
        if isinstance(store, FolderStore):
            path = below(store.local_path, key)
            if "/" in key or os.path.islink(path):  # the store's own path is resolved already
                path = os.path.realpath(path)
            if os.path.isdir(path):
                return None
            with suppress(OSError):  # reading it explains
                stamp = Stamp.of(path)
        head = store.wait(store.get(key, Wanted(0, _HEAD_BYTES)))
        return None if head is None else cls(store, key, bytes(head.data), path, stamp, head[1:])

    @property
    def name(self) -> str:
        return join(self.store.name, self.key)

    def size(self) -> int | None:
        """None where a server does not tell."""
        if self.about[0] is not None:
            return self.about[0]
        found = self.store.wait(self.store.get(self.key, ABOUT))
        return found.size if found else None

    def read(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        """Every byte of each range, with neighbours read together."""
        return self.store.wait(self._get(ranges))

    def fetch(self, ranges: Sequence[ByteRange]) -> Future[list[memoryview]]:
        """`read`, without waiting on a network."""
        return self.store.start(self._get(ranges))

    def seekable(self) -> Seekable:
        if (size := self.size()) is None:
            raise OSError("the server does not tell the file's size")
        return Seekable(size, lambda start, length: self.read([(start, length)])[0])

    def read_into(self, out: memoryview, start: int) -> None:
        if self.path is not None:
            with self.opened() as descriptor:
                if fill(descriptor, start, out) == len(out):
                    return
        out[:] = self.read([(start, len(out))])[0]

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor of the local file. Raises if the file has changed since it was found."""
        assert self.path is not None
        descriptor = os.open(self.path, READ_FLAGS)
        try:
            self._check(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "StoredFile":
        if not self.store.is_remote:
            return self
        cache = DiskCache(cache_dir, limit)
        return self._replace(
            store=CachedStore(self.store, cache, self.store.identity(self.key), True)
        )

    def _check(self, file: str | int) -> None:
        if self.stamp is None or not self.stamp.is_same_file(Stamp.of(file)):
            raise _changed()

    async def _get(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        replies = await self.store.get_ranges(self.key, ranges)
        if self.path is not None:
            self._check(self.path)
        found, first = [], Reply(NO_BYTES, *self.about)
        for (start, length), reply in zip(ranges, replies, strict=True):
            if reply is None:
                raise FileNotFoundError("the file has been deleted, moved or unmounted")
            has_changed = self.path is None and first.is_like(reply) is False
            if has_changed or len(reply.data) != length:
                self.store.forget(self.key, (start, length))
                if has_changed:
                    raise _changed()
                raise StoreError(f"the file is cut short: it ends before byte {start + length:,}")
            found.append(reply.data)
        return found


def _changed() -> StoreError:
    return FileChangedError("the file has changed since it was opened: open it again")
