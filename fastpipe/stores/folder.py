"""A store that is a folder of files."""

import errno
import os
from collections.abc import Iterator, Sequence

from fastpipe.stores.base import Store, too_long
from fastpipe.stores.files import READ_FLAGS, read_fully, scatter


class FolderStore(Store):
    local_path: str

    def __init__(self, folder: str) -> None:
        self.name = os.path.abspath(folder)
        # Resolved now, so that neither a later chdir nor a moved link changes what is read.
        self.local_path = os.path.realpath(folder)
        self._prefix = os.path.join(self.local_path, "")

    def read_into(self, key: str, buffers: Sequence[memoryview], start: int | None) -> int | None:
        try:
            descriptor = os.open(self._prefix + key, READ_FLAGS)
        except FileNotFoundError:
            return None
        try:
            return scatter(descriptor, buffers, start or 0)
        finally:
            os.close(descriptor)

    def read(self, key: str, limit: int) -> memoryview | None:
        descriptor = self._open(key)
        if descriptor is None:
            return None
        try:
            size = os.fstat(descriptor).st_size
            if size > limit:
                raise too_long(limit)
            return read_fully(descriptor, 0, size)
        finally:
            os.close(descriptor)

    def read_range(self, key: str, start: int, length: int) -> memoryview | None:
        descriptor = self._open(key)
        if descriptor is None:
            return None
        try:
            return read_fully(descriptor, start, min(length, os.fstat(descriptor).st_size))
        finally:
            os.close(descriptor)

    def read_end(self, key: str, length: int) -> tuple[memoryview, int] | None:
        descriptor = self._open(key)
        if descriptor is None:
            return None
        try:
            size = os.fstat(descriptor).st_size
            return read_fully(descriptor, max(0, size - length), min(length, size)), size
        finally:
            os.close(descriptor)

    def children(self, path: str) -> Iterator[str]:
        with os.scandir(self._prefix + path) as entries:
            yield from (entry.name for entry in entries)

    def check_intact(self, key: str) -> None:
        if not os.path.exists(self._prefix + key):
            raise OSError(errno.ENOENT, "the array has been deleted, moved or unmounted")

    def _open(self, key: str) -> int | None:
        path = self._prefix + key
        try:
            return os.open(path, READ_FLAGS)
        except FileNotFoundError:
            while path.startswith(self._prefix) and not os.path.lexists(path):
                path = os.path.dirname(path)
            if os.path.islink(path) and not os.path.exists(path):
                raise OSError(errno.EIO, "a symbolic link leads nowhere", path) from None
            return None
