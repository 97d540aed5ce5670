"""The directory of a zip, read once and kept in a compact form."""

import io
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

from fastpipe.errors import StoreError
from fastpipe.stores import limits
from fastpipe.stores.base import Store

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Entry(NamedTuple):
    name: bytes  # as its own header should spell it
    offset: int  # of that header
    stored: int
    size: int
    method: int
    crc: int


class Directory:
    def __init__(self, listed: Iterable[zipfile.ZipInfo]) -> None:
        self.entries: dict[str, Entry] = {}  # zarr rewrites a key by adding it again; the last wins
        self.every_entry: list[Entry] = []
        self.children: dict[str, dict[str, None]] = {"": {}}
        for info in listed:
            if info.flag_bits & _ENCRYPTED:
                raise StoreError("the zip is encrypted: unpack it first")
            if not 0 <= info.header_offset < 2**62 or b"PK\x01\x02" in info.comment:
                raise StoreError("the zip's directory is damaged")
            name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
            sizes = (info.compress_size, info.file_size)
            entry = Entry(name, info.header_offset, *sizes, info.compress_type, info.CRC)
            self.every_entry.append(entry)
            # Some Windows tools write backslashes, and `zip -r x.zip ./` may write a leading dot.
            key = info.filename.replace("\\", "/").removeprefix("./").lstrip("/")
            if key and not key.endswith("/"):
                self.entries[key] = entry
                self._add_to_parents(key)

    def _add_to_parents(self, key: str) -> None:
        while key:
            key, _, name = key.rpartition("/")
            siblings = self.children.setdefault(key, {})
            if name in siblings:
                return
            siblings[name] = None


def read_directory(container: Store, key: str) -> Directory:
    try:
        with zipfile.ZipFile(_Seekable(container, key)) as archive:
            return Directory(archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OverflowError) as error:
        raise StoreError(
            f"it is not a zip, or is damaged, truncated or still being written ({error})"
        ) from error


class _Seekable(io.RawIOBase):
    """A stored value as the file that `zipfile` wants."""

    def __init__(self, container: Store, key: str) -> None:
        self._container, self._key, self._position = container, key, 0
        found = container.read_end(key, 2**16 + 22)  # where the directory's own record lies
        if found is None:
            raise FileNotFoundError("there is no such zip")
        self._tail, size = found
        if size is None:
            raise OSError("the server does not tell the zip's size")
        self._size = size

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start")  # zipfile expects this of a short file
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start, left = self._position, max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        if size > limits.ZIP_DIRECTORY_BYTES:
            raise StoreError(f"its directory is past the limit of {limits.ZIP_DIRECTORY_BYTES:,} B")
        self._position += size
        if left <= len(self._tail):
            return bytes(self._tail[len(self._tail) - left :][:size])
        return bytes(self._container.read_range(self._key, start, size) or b"")
