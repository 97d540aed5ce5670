"""Named byte strings on a local disk, under a size limit that several processes keep together."""

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from zlib_ng import zlib_ng

from fastpipe.errors import warn
from fastpipe.stores.folder import FolderStore

# Another format would take another folder, so no release ever reads what it cannot understand.
FOLDER = "fastpipe-cache-v1"
_ENTRY_NAME = re.compile(r"[0-9a-f]{38}")
_turns: dict[int, threading.Lock] = {}  # by process id, since a fork may copy one that is held


class DiskCache:
    """An entry is its bytes and then their CRC-32, so one that a kill cut short reads as a miss.

    A file records the space in use. It is raised before an entry is made, so a kill leaves it
    too high at worst, and the next eviction counts afresh.
    """

    def __init__(self, cache_dir: str | os.PathLike[str], limit: int) -> None:
        self._folder, self._limit = Path(cache_dir).expanduser().absolute() / FOLDER, limit
        self._folder.mkdir(parents=True, exist_ok=True)
        self._files = FolderStore(str(self._folder))

    def get(self, name: str, since: float = 0) -> memoryview | None:
        """None also for an entry that has not been written or read after the time `since`."""
        key = _key(name)
        with suppress(OSError):
            entry = self._files.read(key, 2**62)
            if entry is None or _checksum(key, entry[:-4]) != entry[-4:]:
                return None
            if since and (self._folder / key).stat().st_mtime < since:
                return None
            with suppress(OSError):  # another user's cache is still worth reading
                os.utime(self._folder / key)
            return entry[:-4]
        return None

    def put(self, name: str, *parts: bytes | memoryview) -> None:
        key = _key(name)
        size = sum(map(len, parts)) + 4
        if size + 8 > self._limit:
            return
        try:
            self._reserve(self._folder / key, size)
            # Another process may evict it at any moment; it must not then be made anew.
            with suppress(FileNotFoundError), open(self._folder / key, "r+b") as file:
                file.writelines((*parts, _checksum(key, *parts)))
        except OSError as error:
            warn(
                f"cannot write to the cache in {self._folder} ({error.strerror}), "
                "so chunks will be fetched again"
            )

    def discard(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / _key(name)).unlink()

    def _reserve(self, path: Path, size: int) -> None:
        """Make the file at its full size, so that whoever counts next sees all of it."""
        from filelock import FileLock

        record = self._folder / "used"
        with _turns.setdefault(os.getpid(), threading.Lock()):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock").acquire(timeout=60, poll_interval=0.002):
                try:
                    counted = record.read_bytes()
                except FileNotFoundError:
                    counted = b""
                used = int.from_bytes(counted, "little")
                if len(counted) != 8 or used + size > self._limit:
                    used = self._evict(size)
                with open(record, "r+b" if len(counted) == 8 else "wb") as file:
                    file.write((used + size).to_bytes(8, "little"))
                with open(path, "ab") as file:
                    file.truncate(size)

    def _evict(self, size: int) -> int:
        """Count the space in use, and if `size` more does not fit, drop the longest unused."""
        entries = sorted(self._entries())
        used = 8 + sum(length for _, length, _ in entries)
        if used + size > self._limit:
            for _, length, path in entries:
                if used + size <= 0.9 * self._limit:  # so that counting stays rare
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
                        yield entry.stat().st_mtime, entry.stat().st_size, entry.path


def _key(name: str) -> str:
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
    return f"{digest[:2]}/{digest[2:40]}"


def _checksum(key: str, *parts: bytes | memoryview) -> bytes:
    crc = zlib_ng.crc32(key.encode())  # so that a file of zeros does not pass
    for part in parts:
        crc = zlib_ng.crc32(part, crc)
    return crc.to_bytes(4, "little")
