"""Named byte strings on a local disk, under a size limit that several processes keep together."""

import errno
import hashlib
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from zlib_ng import zlib_ng

from fastpipe.errors import warn
from fastpipe.stores.local.folder import FolderStore
from fastpipe.support.per_process import PerProcess

# Another format would take another folder, so no release ever reads what it cannot understand.
FOLDER = "fastpipe-cache-v1"
_ENTRY_NAME = re.compile(r"[0-9a-f]{38}(-\d+)?")
_LEFT_FREE = 256 * 2**20  # of the disk, which a cache must not take from checkpoints and logs
_BLOCK_BYTES = 4096  # a file takes whole blocks, which for small entries is most of their cost
_RETRY_SECONDS = 300  # before a cache that was full is counted again
_THREAD_LOCK: PerProcess[threading.Lock] = PerProcess()  # a fork may copy one that is held


class DiskCache:
    """An entry is its bytes and then their CRC-32, so one that a kill cut short reads as a miss.

    A file records the space in use. It is raised before an entry is made, so a kill leaves it
    too high at worst, and the next eviction counts afresh.
    """

    def __init__(
        self, cache_dir: str | os.PathLike[str], limit: int, folder: str = FOLDER, spared: float = 0
    ) -> None:
        """An entry used in the last `spared` seconds is not evicted: the new one is left out."""
        self._folder = Path(cache_dir).expanduser().absolute() / folder
        self._folder.mkdir(parents=True, exist_ok=True)
        self._files, self._limit, self._spared = FolderStore(str(self._folder)), limit, spared
        self._full_until = 0.0

    def get(self, name: str) -> memoryview | None:
        key = _key(name)
        with suppress(OSError):
            entry = self._files.read(key, 2**62)
            if entry is not None and _checksum(key, entry[:-4]) == entry[-4:]:
                with suppress(OSError):  # another user's cache is still worth reading
                    os.utime(self.path_of(name))
                return entry[:-4]
        return None

    def put(self, name: str, *parts: bytes | memoryview) -> None:
        self.write(self.path_of(name), (*parts, _checksum(_key(name), *parts)))

    def path_of(self, name: str) -> str:
        """Where an entry lies. Several files may share a name, by adding "-" and a number."""
        return str(self._folder / _key(name))

    def write(
        self, path: str, parts: Sequence[bytes | memoryview], slot: int = 0, slots: int = 1
    ) -> bool:
        """Writes with no checksum, and returns whether there was room.

        A file may have several `slots` of one size, which are written one at a time.
        """
        size = sum(map(len, parts))
        try:
            if _size_of(Path(path)) != slots * size and not self._reserve(Path(path), slots * size):
                return False
            if slots > 1:  # the file is sparse, so the disk has not set its room aside
                self._check_disk(size)
            # Another process may evict it at any moment; it must not then be made anew.
            with suppress(FileNotFoundError), open(path, "r+b") as file:
                file.seek(slot * size)
                file.writelines(parts)
            return True
        except OSError as error:
            self._full_until = time.time() + _RETRY_SECONDS
            with suppress(OSError):
                os.unlink(path)
            warn(
                f"cannot write to the cache in {self._folder} ({error.strerror}), so what it lacks "
                "will be read from the source again. Choose another folder, or lower cache_size."
            )
            return False

    def discard(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / _key(name)).unlink()

    def _reserve(self, path: Path, length: int) -> bool:
        """Counts the file against the limit, and creates it at full length for later counts."""
        from filelock import FileLock

        size = _on_disk(length)
        if size + 8 > self._limit or time.time() < self._full_until:
            return False
        record = self._folder / "used"
        with _THREAD_LOCK.get(threading.Lock):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._check_disk(size)
            with FileLock(self._folder / "lock").acquire(timeout=60, poll_interval=0.002):
                try:
                    counted = record.read_bytes()
                except FileNotFoundError:
                    counted = b""
                used = int.from_bytes(counted, "little")
                if len(counted) != 8 or used + size > self._limit:
                    used = self._evict(size)
                if used + size > self._limit:
                    self._full_until = time.time() + _RETRY_SECONDS
                    return False
                with open(record, "r+b" if len(counted) == 8 else "wb") as file:
                    file.write((used + size).to_bytes(8, "little"))
                with open(path, "ab") as file:
                    file.truncate(length)
        return True

    def _check_disk(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size + _LEFT_FREE:
            raise OSError(errno.ENOSPC, "the disk is nearly full")

    def _evict(self, size: int) -> int:
        """Count the space in use, and if `size` more does not fit, evict the oldest."""
        entries = sorted(self._entries())
        used = 8 + sum(length for _, length, _ in entries)
        if used + size > self._limit:
            newest = time.time() - self._spared if self._spared else math.inf
            for last_used, length, path in entries:
                # Evict down to 90% of the limit, so that counting stays rare.
                if used + size <= 0.9 * self._limit or last_used > newest:
                    break
                with suppress(OSError):
                    os.unlink(path)
                    used -= length
        return used

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        for folder in self._folder.glob("[0-9a-f][0-9a-f]"):
            for entry in list(os.scandir(folder)):
                if _ENTRY_NAME.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        yield entry.stat().st_mtime, _on_disk(entry.stat().st_size), entry.path


def _on_disk(length: int) -> int:
    return -(-length // _BLOCK_BYTES) * _BLOCK_BYTES


def _size_of(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return None


def _key(name: str) -> str:
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
    return f"{digest[:2]}/{digest[2:40]}"


def _checksum(key: str, *parts: bytes | memoryview) -> bytes:
    crc = zlib_ng.crc32(key.encode())  # so that a file of zeros does not pass
    for part in parts:
        crc = zlib_ng.crc32(part, crc)
    return crc.to_bytes(4, "little")
