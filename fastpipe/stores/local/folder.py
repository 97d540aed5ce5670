"""A store that is a folder of files."""

import errno
import os
from collections.abc import Hashable, Iterator

from fastpipe.stores.base import Reply, Store, Wanted
from fastpipe.stores.local.files import READ_FLAGS, read_fully, written_at


class FolderStore(Store):
    local_path: str

    def __init__(self, folder: str) -> None:
        self.name = os.path.abspath(folder)
        # Resolved now, so that neither a later chdir nor a moved link changes what is read.
        self.local_path = os.path.realpath(folder)
        self._prefix = os.path.join(self.local_path, "")

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        descriptor = self._open(key)
        if descriptor is None:
            return None
        try:
            status = os.fstat(descriptor)
            data = read_fully(descriptor, *wanted.within(status.st_size))
            return Reply(data, status.st_size, written_at(status))
        finally:
            os.close(descriptor)

    def children(self, path: str) -> Iterator[str]:
        with os.scandir(self._prefix + path) as entries:
            yield from (entry.name for entry in entries)

    def address(self, key: str) -> Hashable:
        return self._prefix + key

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
