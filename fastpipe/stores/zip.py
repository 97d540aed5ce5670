"""A zip, local or remote, read by position: threads share no lock and no file offset."""

import bz2
import struct
import zipfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from zlib_ng import zlib_ng

from fastpipe.errors import StoreError
from fastpipe.stores import limits
from fastpipe.stores.base import Store, join, too_long
from fastpipe.stores.zip_directory import Directory, Entry, read_directory

_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and the extra field
_SIGNATURE = b"PK\x03\x04"
_USUAL_EXTRA = 64
_PIECE = 8 * 2**20
_INFLATED_KEPT = 256 * 2**20
_DECOMPRESSORS: dict[int, Callable[[], Any]] = {
    zipfile.ZIP_DEFLATED: partial(zlib_ng.decompressobj, -15),
    zipfile.ZIP_BZIP2: bz2.BZ2Decompressor,
}


class ZipStore(Store):
    def __init__(self, container: Store, key: str, directory: Directory | None = None) -> None:
        self._container, self._key = container, key
        self.name, self.is_remote = join(container.name, key), container.is_remote
        self.local_path = container.local_path and join(container.local_path, key)
        self._directory = directory
        self._extra = 0  # a guess at the next header's extra field, which one writer seldom varies
        self._checked: dict[str, int] = {}  # where the data starts, once its checksum has held
        self._inflated: dict[str, memoryview] = {}
        self._is_intact = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipStore, (self._container, self._key)

    @property
    def directory(self) -> Directory:
        if self._directory is None:
            self._directory = read_directory(self._container, self._key)
        return self._directory

    def read_into(self, key: str, buffers: Sequence[memoryview], start: int | None) -> int | None:
        entry = self.directory.entries.get(key)
        if entry is None or entry.method != zipfile.ZIP_STORED:
            return None
        if start is not None:
            if start + sum(map(len, buffers)) > entry.size:
                return None
            return self._container.read_into(self._key, buffers, self._check(key, entry) + start)
        header = memoryview(bytearray(_HEADER.size + len(entry.name) + self._extra))
        parts, left = [], entry.size
        for buffer in buffers:
            if left:
                parts.append(buffer[:left])
                left -= len(parts[-1])
        count = self._container.read_into(self._key, (header, *parts), entry.offset)
        if left or count != len(header) + entry.size or self._header(entry, header) != len(header):
            return None
        if key not in self._checked:
            crc = 0
            for part in parts:
                crc = zlib_ng.crc32(part, crc)
            if crc != entry.crc:
                return None
            self._checked[key] = entry.offset + len(header)
        return entry.size

    def read(self, key: str, limit: int) -> memoryview | None:
        entry = self.directory.entries.get(key)
        if entry is None:
            return None
        if entry.size > limit or entry.stored > limits.stored_bytes(limit):
            raise too_long(limit)
        data = self._raw(entry.offset, _HEADER.size + len(entry.name) + _USUAL_EXTRA + entry.stored)
        start = self._header(entry, data)
        data = data[start : start + entry.stored]
        if len(data) < entry.stored:
            data = self._raw(entry.offset + start, entry.stored)
        if entry.method != zipfile.ZIP_STORED:
            data = _inflate(entry, data)
        if len(data) != entry.size or zlib_ng.crc32(data) != entry.crc:
            raise _failed_checksum()
        return data

    def read_range(self, key: str, start: int, length: int) -> memoryview | None:
        entry = self.directory.entries.get(key)
        if entry is None:
            return None
        if entry.method != zipfile.ZIP_STORED:
            return self._whole(key)[start : start + length]
        return self._raw(self._check(key, entry) + start, max(0, min(length, entry.size - start)))

    def read_end(self, key: str, length: int) -> tuple[memoryview, int] | None:
        size = entry.size if (entry := self.directory.entries.get(key)) else 0
        data = self.read_range(key, max(0, size - length), length)
        return None if data is None else (data, size)

    def children(self, path: str) -> Iterable[str]:
        return self.directory.children.get(path, ())

    def check_intact(self, key: str) -> None:
        # The directory has no checksum, and a damaged name there would pass for an absent chunk.
        if not self._is_intact and not self.is_remote:
            for entry in self.directory.every_entry:
                self._start(entry)
            self._is_intact = True

    def identity(self, key: str) -> str:
        return self._container.identity(self._key)

    def _raw(self, start: int, length: int) -> memoryview:
        data = self._container.read_range(self._key, start, length) if length else memoryview(b"")
        if data is None:
            raise FileNotFoundError("the zip has been deleted, moved or unmounted")
        return data

    def _header(self, entry: Entry, data: memoryview) -> int:
        """The length of the entry's header, with which `data` starts."""
        if data[_HEADER.size : _HEADER.size + len(entry.name)] == entry.name:
            signature, name, extra = _HEADER.unpack_from(data)
            if signature == _SIGNATURE and name == len(entry.name):
                self._extra = extra
                return int(_HEADER.size + name + extra)
        raise StoreError(
            f"the zip is damaged, or has changed: the entry {entry.name!r} is not where its "
            "directory says"
        )

    def _start(self, entry: Entry) -> int:
        header = self._raw(entry.offset, _HEADER.size + len(entry.name))
        return entry.offset + self._header(entry, header)

    def _check(self, key: str, entry: Entry) -> int:
        """Where an entry's data starts. Its checksum covers all of it, so read all of it once."""
        if key not in self._checked:
            start, crc = self._start(entry), 0
            for done in range(0, entry.size, _PIECE):
                piece = self._raw(start + done, min(_PIECE, entry.size - done))
                if not len(piece):
                    raise _failed_checksum()
                crc = zlib_ng.crc32(piece, crc)
            if crc != entry.crc or entry.size != entry.stored:
                raise _failed_checksum()
            self._checked[key] = start
        return self._checked[key]

    def _whole(self, key: str) -> memoryview:
        """A compressed entry that is wanted in parts; the latest few are kept."""
        data = self._inflated.get(key)
        if data is None:
            data = self.read(key, limits.VARIABLE_CHUNK_BYTES) or memoryview(b"")
            kept = self._inflated.copy()  # replaced whole, so that no thread sees it change
            while kept and sum(map(len, kept.values())) + len(data) > _INFLATED_KEPT:
                del kept[next(iter(kept))]
            self._inflated = {**kept, key: data}
        return data


def _inflate(entry: Entry, data: memoryview) -> memoryview:
    if entry.method not in _DECOMPRESSORS:
        method = zipfile.compressor_names.get(entry.method, entry.method)  # type: ignore[attr-defined]
        raise StoreError(f"the zip's compression method ({method}) is not supported: unpack it")
    try:
        stream = _DECOMPRESSORS[entry.method]()
        return memoryview(stream.decompress(data, entry.size + 1))
    except Exception as error:  # each library has its own
        raise StoreError(f"the zip is damaged ({error})") from error


def _failed_checksum() -> StoreError:
    return StoreError("the zip is damaged: the entry's CRC-32 checksum failed")
