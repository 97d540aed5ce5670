"""Lending out h5py files, for indexing and for the values that only h5py can read.

h5py reads through a file object of ours, local files too. Such a handle holds no descriptor and no
lock, and HDF5 does not share it with the user's own. So it may stay open between questions,
survives a fork, and never stops anybody from opening the file in any mode.
"""

import atexit
import gc
import io
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import h5py

from fastpipe.errors import StoreError
from fastpipe.stores.stored_file import StoredFile

_MOST_HANDLES = 16  # each takes about a megabyte
_BLOCK_BYTES, _MOST_BLOCKS = 2**16, 1024  # of remote files, whose metadata comes in small pieces
_H5PY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)

_lock = threading.RLock()
_handles: OrderedDict[StoredFile, tuple[Any, "_FileObject"]] = OrderedDict()

# HDF5 would otherwise close them after Python has gone, and call into it.
atexit.register(_handles.clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _FileObject(io.RawIOBase):
    def __init__(self, file: StoredFile, size: int) -> None:
        self._file, self._size, self._at = file, size, 0
        self.failure: BaseException | None = None  # HDF5 may lose it, or call it damage

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        count = max(0, min(len(out), self._size - self._at))
        out[count:] = bytes(len(out) - count)
        try:
            if count:
                self._fill(out[:count])
        except BaseException as error:
            self.failure = error
            raise
        self._at += count
        return count

    def _fill(self, out: memoryview) -> None:
        if self._file.path is not None or len(out) > _BLOCK_BYTES:
            self._file.read_into(out, self._at)
            return
        first, skipped = divmod(self._at, _BLOCK_BYTES)
        numbers = range(first, (self._at + len(out) - 1) // _BLOCK_BYTES + 1)
        blocks = b"".join(_block(self._file, self._size, number) for number in numbers)
        out[:] = blocks[skipped : skipped + len(out)]


@lru_cache(_MOST_BLOCKS)
def _block(file: StoredFile, size: int, number: int) -> bytes:
    start = number * _BLOCK_BYTES
    return bytes(file.read([(start, min(_BLOCK_BYTES, size - start))])[0])


@contextmanager
def borrowed(file: StoredFile, size: int) -> Iterator[Any]:
    """An h5py.File, for this thread alone. What h5py raises meanwhile becomes a StoreError."""
    if file.store.is_remote:
        _block(file, size, 0)  # before the lock, so that many files wait for theirs together
    with _lock, _without_collection(file.store.is_remote):
        handle, source = _handles.pop(file, None) or (None, _FileObject(file, size))
        try:
            with _explained():
                if handle is None:
                    handle = h5py.File(source, "r")
                yield handle
        finally:
            if source.failure is not None:
                raise source.failure from None
        _handles[file] = handle, source
        if len(_handles) > _MOST_HANDLES:
            _handles.popitem(last=False)


@contextmanager
def borrowed_by_path(file: StoredFile) -> Iterator[Any]:
    """For arrays whose values lie in other files, which HDF5 finds only from a real path."""
    with _lock, file.opened(), _explained(), h5py.File(file.path, "r") as handle:
        yield handle


def refuse_if_being_written(file: StoredFile, superblock: int) -> None:
    """By both of HDF5's own signs: the writer's lock, and a flag in the newer superblocks."""
    if file.path is not None and sys.platform != "win32":
        import fcntl

        with file.opened() as descriptor, suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(
                    "it is open for writing, in this process or another. Close it there first, or "
                    'open it with the mode "r"'
                ) from None
    fields = file.head[superblock + 8 : superblock + 12] or file.read([(superblock + 8, 4)])[0]
    if len(fields) == 4 and fields[0] >= 3 and fields[3] & 0b101:
        raise StoreError(
            "it was left open for writing, so it may be incomplete. If nothing is writing it any "
            "more, run HDF5's `h5clear -s` on a copy"
        )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except _H5PY_ERRORS as error:
        raise StoreError(f"it is damaged or cut short. h5py says: {error}") from error


@contextmanager
def _without_collection(is_needed: bool) -> Iterator[None]:
    """h5py holds its lock while it waits for a network thread, and freeing its objects takes that
    lock too. So a garbage collection on that thread could hang both."""
    pauses = is_needed and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
