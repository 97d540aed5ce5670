"""The paths of many local files, held with no Python object for each, and read many at a time."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.native import calls
from fastpipe.plan import Integers
from fastpipe.plan.intervals import Intervals
from fastpipe.stores.limits import VARIABLE_CHUNK_BYTES
from fastpipe.stores.local.files import READ_FLAGS, read_fully
from fastpipe.stores.local.stamps import Stamp
from fastpipe.support.cached import cached_property
from fastpipe.support.files import FileBytes


class FileList:
    def __init__(self, root: str, names: Sequence[str]) -> None:
        """A relative name starts from `root`, which is absolute."""
        self.root = os.path.join(root, "")
        self._names = np.frombuffer(os.fsencode("\0".join([*names, ""])), np.uint8)
        self._starts = np.concatenate([[0], np.flatnonzero(self._names == 0) + 1])
        if len(self) != len(names):
            raise ValueError("a path holds a zero character. Were the files' contents given?")

    def __len__(self) -> int:
        return len(self._starts) - 1

    @cached_property
    def digest(self) -> str:
        names = os.fsencode(self.root) + self._names.tobytes()
        return hashlib.blake2b(names, digest_size=8).hexdigest()

    def paths(self, rows: Integers) -> list[str]:
        names = os.fsdecode(self._joined(rows)).split("\0")[:-1]
        return [os.path.join(self.root, name) for name in names]

    def stamps(self, rows: Integers) -> Integers:
        """Each file's size, mtime, inode and ctime, or zeros if it is not found."""
        if calls.core is not None:
            found = calls.core.stamp_files(os.fsencode(self.root), self._joined(rows))
            return np.frombuffer(found, np.int64).reshape(-1, 4)
        stamps = np.zeros((len(rows), 4), np.uint64)
        for stamp, path in zip(stamps, self.paths(rows), strict=True):
            with suppress(OSError):
                stamp[:] = [fact % 2**64 for fact in Stamp.of(path)]  # Windows has longer inodes
        return stamps.view(np.int64)

    def read(self, rows: Integers) -> list[FileBytes]:
        contents, files = [None] * len(rows), []
        if calls.core is not None:
            root = os.fsencode(self.root)
            contents = calls.core.read_files(root, self._joined(rows), VARIABLE_CHUNK_BYTES)
        for data, path in zip(contents, self.paths(rows), strict=True):
            files.append(FileBytes(_read(path) if data is None else data))
            files[-1].path = path
        return files

    def _joined(self, rows: Integers) -> bytes:
        if len(rows) == 1:
            return self._names[self._starts[rows[0]] : self._starts[rows[0] + 1]].tobytes()
        starts = self._starts[rows]
        return self._names[Intervals(starts, self._starts[rows + 1] - starts).values()].tobytes()


def _read(path: str) -> memoryview:
    descriptor = os.open(path, READ_FLAGS)
    try:
        if (size := os.fstat(descriptor).st_size) > VARIABLE_CHUNK_BYTES:
            raise StoreError(f"{path}: it is past the limit of {VARIABLE_CHUNK_BYTES:,} bytes")
        return read_fully(descriptor, 0, size)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
