"""A store that is a folder of files."""

import errno
import os
import stat
from collections.abc import Callable, Hashable, Iterator

from fastpipe.stores.base import Reply, Store, Wanted
from fastpipe.stores.local.files import READ_FLAGS, below, read_fully
from fastpipe.stores.local.stamps import Stamp
from fastpipe.support.allocation import STORED


class FolderStore(Store):
    local_path: str

    def __init__(self, folder: str, resolve: Callable[[str], str] = os.path.realpath) -> None:
        """`resolve` may remember its answers, for thousands of folders that share a parent."""
        self.name = os.path.abspath(folder)
        # Resolved now, so that neither a later chdir nor a moved link changes what is read.
        parent, name = os.path.split(folder)
        if name in ("", ".", "..") or os.name != "posix" or os.path.islink(folder):
            self.local_path = os.path.realpath(folder)
        else:
            self.local_path = os.path.join(resolve(parent), name)

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        descriptor = self._open(key)
        if descriptor is None:
            return None
        try:
            stamp = Stamp.of(descriptor)
            data = read_fully(descriptor, *wanted.within(stamp.size))
            return Reply(data, stamp.size, stamp.version)
        finally:
            os.close(descriptor)

    def borrow(self, key: str, limit: int) -> memoryview | None:
        """As `read`, but quicker, and valid only until this thread's next call."""
        if (descriptor := self._open(key)) is None:
            return None
        try:
            span = Wanted(None, limit).within(os.fstat(descriptor).st_size)
            return read_fully(descriptor, *span, STORED.take)
        finally:
            os.close(descriptor)

    def children(self, path: str) -> Iterator[str]:
        with os.scandir(below(self.local_path, path)) as entries:
            yield from (entry.name for entry in entries)

    def address(self, key: str) -> Hashable:
        return below(self.local_path, key)

    def check_intact(self, key: str) -> None:
        if not os.path.exists(below(self.local_path, key)):
            raise OSError(errno.ENOENT, "the array has been deleted, moved or unmounted")

    def _open(self, key: str) -> int | None:
        try:
            return os.open(below(self.local_path, key), READ_FLAGS)
        except FileNotFoundError:
            pass
        while key:  # up to the nearest name that is there
            try:
                mode = os.lstat(path := below(self.local_path, key)).st_mode
            except OSError:
                key = key.rpartition("/")[0]
                continue
            if stat.S_ISLNK(mode) and not os.path.exists(path):
                raise OSError(errno.EIO, "a symbolic link leads nowhere", path)
            break
        return None
