"""A small cache of open h5py files, for indexing and for the values that only h5py can read.

h5py reads through a file object of ours, local files too. Such a handle holds no descriptor and no
lock, and HDF5 does not share it with the user's own. So it may stay open between uses,
survives a fork, and never stops anybody from opening the file in any mode.
"""

import atexit
import gc
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import h5py

from fastpipe.errors import StoreError
from fastpipe.stores.local import win32
from fastpipe.stores.local.files import read_fully
from fastpipe.stores.seekable import Seekable
from fastpipe.stores.stored_file import StoredFile

_MOST_HANDLES = 16  # each takes about a megabyte
# HDF5 reads its metadata in pieces of a few hundred bytes, which are served from blocks.
_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES, _MOST_BLOCKS = 2**13, 2**16, 1024
_NAME = b"file object"
_EXIT_SECONDS = 30
H5PY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)
# With the default driver, HDF5 would share the user's own handle of a file, and its stale cache.
_STDIO = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
_STDIO.set_fapl_stdio()

_lock = threading.RLock()
_handles: OrderedDict[StoredFile, tuple[Any, "_BytesForH5py"]] = OrderedDict()
_exiting = threading.Event()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _BytesForH5py:
    def __init__(self, file: StoredFile, size: int) -> None:
        self._file, self._size = file, size
        self._block_bytes = _REMOTE_BLOCK_BYTES if file.path is None else _LOCAL_BLOCK_BYTES
        self.failure: BaseException | None = None  # HDF5 may swallow it, or report damage

    def __call__(self, start: int, length: int) -> memoryview:
        try:
            if length > self._block_bytes:
                return _read(self._file, start, length)
            number, skipped = divmod(start, self._block_bytes)
            data = self.block(number)[skipped : skipped + length]
            if len(data) == length:
                return data
            return memoryview(b"".join([data, self.block(number + 1)[: length - len(data)]]))
        except BaseException as error:
            self.failure = error
            raise

    def block(self, number: int) -> memoryview:
        start = number * self._block_bytes
        return _read_once(self._file, start, min(self._block_bytes, self._size - start))


def _read(file: StoredFile, start: int, length: int) -> memoryview:
    if file.path is not None:
        with file.opened() as descriptor:
            if len(data := read_fully(descriptor, start, length)) == length:
                return data
    return file.read([(start, length)])[0]


_read_once = lru_cache(_MOST_BLOCKS)(_read)


@contextmanager
def borrowed(file: StoredFile, size: int) -> Iterator[Any]:
    """An h5py.File, for this thread alone. What h5py raises meanwhile becomes a StoreError."""
    if file.store.is_remote:
        _BytesForH5py(file, size).block(0)  # outside the lock, so that files fetch concurrently
    with _lock, _without_collection(file.store.is_remote):
        _refuse_if_exiting()
        handle, source = _handles.pop(file, None) or (None, _BytesForH5py(file, size))
        try:
            with _explained():
                if handle is None:
                    handle = _open(Seekable(size, source))
                yield handle
        finally:
            # Close it to break a cycle that the garbage collector cannot see: HDF5 refers to
            # `source`, whose failure's traceback refers to this frame.
            if handle is not None and (source.failure is not None or _exiting.is_set()):
                handle.close()
            if source.failure is not None:
                raise source.failure from None
        if handle:  # unless it is closed
            _handles[file] = handle, source
        if len(_handles) > _MOST_HANDLES:
            _handles.popitem(last=False)


@contextmanager
def opened_briefly(path: str) -> Iterator[Any]:
    """A local file's FileID, which HDF5 reads with no Python of ours."""
    with _lock:
        _refuse_if_exiting()
        opened = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, _STDIO)
        try:
            yield opened
        except BaseException:
            h5py.File(opened).close()  # and the objects in it that a traceback keeps open
            raise
        h5py.h5i.dec_ref(opened)  # `close` would search all of h5py's objects


def _open(file: Seekable) -> Any:
    """As `h5py.File(file, "r")`, under the name by which `_close_all` finds it."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, file)
    return h5py.File(h5py.h5f.open(_NAME, h5py.h5f.ACC_RDONLY, access))


def _refuse_if_exiting() -> None:
    if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
        raise RuntimeError("Python is exiting, so only the main thread may open HDF5 files")


@atexit.register
def _close_all() -> None:
    """HDF5 would otherwise close them after Python has gone, and crash calling into it."""
    _exiting.set()
    if _lock.acquire(timeout=_EXIT_SECONDS):
        try:
            _handles.clear()
            kinds = h5py.h5f.OBJ_ALL & ~h5py.h5f.OBJ_DATATYPE  # a type may belong to no file
            for held in h5py.h5f.get_obj_ids(types=kinds):  # by a traceback, for instance
                while held.valid and h5py.h5f.get_name(held) == _NAME:
                    h5py.h5i.dec_ref(held)
        finally:
            _lock.release()


@contextmanager
def borrowed_by_path(file: StoredFile) -> Iterator[Any]:
    """For arrays whose values lie in other files, which HDF5 finds only from a real path."""
    with _lock, file.opened(), _explained(), h5py.File(file.path, "r") as handle:
        yield handle


def refuse_if_being_written(file: StoredFile, superblock: int) -> None:
    """By both of HDF5's own signs: the writer's lock, and a flag in the newer superblocks."""
    if file.path is not None and _has_writer(file):
        raise StoreError(
            "it is open for writing, in this process or another. Close it there first, or open it "
            'with the mode "r"'
        )
    fields = file.head[superblock + 8 : superblock + 12] or file.read([(superblock + 8, 4)])[0]
    if len(fields) == 4 and fields[0] >= 3 and fields[3] & 0b101:
        raise StoreError(
            "it was left open for writing, so it may be incomplete. If nothing is writing it any "
            "more, run HDF5's `h5clear -s` on a copy"
        )


def _has_writer(file: StoredFile) -> bool:
    if sys.platform == "win32":  # where HDF5 takes no lock
        return win32.is_open_for_writing(str(file.path))
    import fcntl

    with file.opened() as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # some file systems have no locks
            return isinstance(error, BlockingIOError)
    return False


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except H5PY_ERRORS as error:
        raise StoreError(f"it is damaged or cut short. h5py says: {error}") from error


@contextmanager
def _without_collection(is_needed: bool) -> Iterator[None]:
    """Pauses the garbage collector, which could deadlock if it ran on the network thread.

    h5py holds its lock while it waits for that thread, and freeing an h5py object takes the lock.
    """
    pauses = is_needed and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
