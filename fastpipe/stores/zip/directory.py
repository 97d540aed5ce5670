"""The directory of a zip, read once and kept in a compact form."""

import zipfile
from collections.abc import Iterable
from typing import NamedTuple

from fastpipe.errors import StoreError
from fastpipe.stores import limits
from fastpipe.stores.base import END, Store, Wanted
from fastpipe.stores.foreign_files import refuse_pointer
from fastpipe.stores.seekable import Seekable

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class ZipEntry(NamedTuple):
    name: bytes  # as the entry's local header should spell it
    offset: int  # of that header
    stored: int
    size: int
    method: int
    crc: int


class Directory:
    def __init__(self, listed: Iterable[zipfile.ZipInfo]) -> None:
        self.entries: dict[
            str, ZipEntry
        ] = {}  # zarr rewrites a key by adding it again; the last wins
        self.every_entry: list[ZipEntry] = []
        self.children: dict[str, dict[str, None]] = {"": {}}
        for info in listed:
            if info.flag_bits & _ENCRYPTED:
                raise StoreError("the zip is encrypted: unpack it first")
            if not 0 <= info.header_offset < 2**62 or b"PK\x01\x02" in info.comment:
                raise StoreError("the zip's directory is damaged")
            name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
            sizes = (info.compress_size, info.file_size)
            entry = ZipEntry(name, info.header_offset, *sizes, info.compress_type, info.CRC)
            self.every_entry.append(entry)
            # Some Windows tools write backslashes, and `zip -r x.zip ./` may write a leading dot.
            key = _spelling(info, name).replace("\\", "/").removeprefix("./").lstrip("/")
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


def _spelling(info: zipfile.ZipInfo, name: bytes) -> str:
    """Info-ZIP and macOS write names in UTF-8 without the flag that says so."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return info.filename


def read_directory(container: Store, key: str) -> Directory:
    try:
        with zipfile.ZipFile(_as_file(container, key)) as archive:
            return Directory(archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OverflowError) as error:
        raise StoreError(
            f"it is not a zip, or is damaged, truncated or still being written ({error})"
        ) from error


def _as_file(container: Store, key: str) -> Seekable:
    # The end-of-directory record lies within this many bytes of the end.
    tail = container.wait(container.get(key, Wanted(END, 2**16 + 22)))
    if tail is None:
        raise FileNotFoundError("there is no such zip")
    if tail.size is None:
        raise OSError("the server does not tell the zip's size")
    tail_start = tail.size - len(tail.data)
    if not tail_start:
        refuse_pointer(tail.data)

    def read(start: int, length: int) -> bytes | memoryview:
        if length > limits.ZIP_DIRECTORY_BYTES:
            raise StoreError(f"its directory is past the limit of {limits.ZIP_DIRECTORY_BYTES:,} B")
        if start >= tail_start:
            return tail.data[start - tail_start :][:length]
        return container.read_range(key, start, length) or b""

    return Seekable(tail.size, read)
