"""The folder `<path>.partial`, where a store grows until it is whole.

`store/` is the new store, `progress.json` says how much of it is written, and `replaced/` holds
the old store during the swap. The folder itself is no Zarr store, so no tool opens it as one.
"""

import json
import os
import shutil
import stat
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastpipe.errors import StoreError, warn
from fastpipe.support.versioned import VersionedFormat

_FORMAT = VersionedFormat(None, 1, "a draft of to_zarr", "Delete it to start again.", StoreError)
_LOCK, _PROGRESS, _NEXT_PROGRESS = "to_zarr.lock", "progress.json", "progress.next"
_OWN_ENTRIES = {_LOCK, _PROGRESS, _NEXT_PROGRESS, "store", "replaced", "discarded"}
_LOCK_SECONDS = 5  # the workers of a killed run hold its lock for up to this long


class Draft:
    """A context that locks the folder. Rows written in it stay there until `publish`."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self.folder = target.with_name(f"{target.name}.partial")
        self.store = self.folder / "store"
        self._replaced = self.folder / "replaced"
        self._discarded = self.folder / "discarded"

    def __enter__(self) -> "Draft":
        if self.folder.exists() and not self._is_own():
            raise FileExistsError(
                f"to_zarr works in {self.folder}, which exists and holds something else. Move "
                "it away, or choose another path."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / _LOCK)
        try:
            self._lock.acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise RuntimeError(
                f"Another to_zarr call is writing {self._target}. Wait for it to end. With "
                "several ranks, call to_zarr on rank 0 only, then open the store on all."
            ) from None
        self._settle_swap()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            is_empty = not (self.folder / _PROGRESS).exists() and not self._replaced.exists()
            if is_empty:
                self.clear()
        finally:
            self._lock.release()
        if is_empty and self._discarded.exists():
            (self.folder / _LOCK).touch()  # marks the folder as ours for the next call
            warn(f"Some old files are in use, and remain in {self.folder}. Delete it later.")
        elif is_empty:
            with suppress(OSError):  # another call has begun to use the folder
                (self.folder / _LOCK).unlink(missing_ok=True)
                self.folder.rmdir()

    def progress(self) -> tuple[int, Any]:
        """The rows that an earlier run wrote, and its description of the store."""
        try:
            record = json.loads((self.folder / _PROGRESS).read_bytes())
        except (FileNotFoundError, ValueError):
            record = None
        if not _FORMAT.matches(record):  # as after a power cut: write everything again
            return 0, None
        _FORMAT.check(record, self.folder)
        with _FORMAT.parsing(self.folder):
            return int(record["rows"]), record["layout"]

    def record(self, rows: int, layout: Any) -> None:
        """The first `rows` rows of every array are written."""
        record = {**_FORMAT.header(), "rows": rows, "layout": layout}
        (self.folder / _NEXT_PROGRESS).write_text(json.dumps(record), encoding="utf-8")
        (self.folder / _NEXT_PROGRESS).replace(self.folder / _PROGRESS)

    def clear(self) -> None:
        """Forget all written rows."""
        for name in (_PROGRESS, _NEXT_PROGRESS):
            (self.folder / name).unlink(missing_ok=True)
        self._discard(self.store)

    def publish(self) -> None:
        """Put the finished store at the target, in place of what is there."""
        try:
            if self._target.exists():
                _sync(self.store)  # or a power cut could cost both stores
                self._target.rename(self._replaced)
            self.store.rename(self._target)
        except PermissionError as error:
            raise PermissionError(
                f"to_zarr cannot put its store at {self._target} ({error}). Make that writable, "
                "close any program that has a file of it open, and call to_zarr again."
            ) from error
        finally:
            self._settle_swap()
        self.clear()

    def _settle_swap(self) -> None:
        """Finish or undo a swap, wherever it stopped."""
        if self._replaced.exists():
            if self._target.exists():
                self._discard(self._replaced)
            else:
                self._replaced.rename(self._target)

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that a half-deleted store is never taken for a whole one."""
        if folder.exists():
            self._discarded.mkdir(exist_ok=True)
            folder.rename(self._discarded / uuid.uuid4().hex)
        _delete_what_can_be(self._discarded)

    def _is_own(self) -> bool:
        if not self.folder.is_dir():
            return False
        entries = {entry.name for entry in self.folder.iterdir()} - {".DS_Store"}
        return not entries or (entries <= _OWN_ENTRIES and bool(entries & {_LOCK, _PROGRESS}))


def _delete_what_can_be(folder: Path) -> None:
    """Windows keeps a file that is open, and so does NFS."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, _, names in os.walk(folder):  # what is left may be read-only
        for name in ["", *names] if sys.platform == "win32" else [""]:
            with suppress(OSError):
                os.chmod(os.path.join(parent, name), stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _sync(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "rb+") as file:
                os.fsync(file.fileno())
