"""A zip, local or remote, read by position: threads share no lock and no file offset."""

import bz2
import struct
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from fastpipe.errors import StoreError
from fastpipe.stores import limits
from fastpipe.stores.base import NO_BYTES, Reply, Store, Wanted, join, too_long
from fastpipe.stores.local.files import below
from fastpipe.stores.spill import shared_spill
from fastpipe.stores.zip.directory import Directory, ZipEntry, read_directory

# The signature, flags and CRC-32, then the lengths of the name and the extra field.
_HEADER = struct.Struct("<4s2xH6xI8xHH")
_CRC_FOLLOWS = 0x8  # a flag: the header was written before the checksum was known
_SIGNATURE = b"PK\x03\x04"
_USUAL_EXTRA = 64  # bytes of the extra field, so that one read gets the header and the data
_HEAD_BYTES = 4096
_WITHOUT_SPILL = "unpack the zip, or make it with `zip -0`"
_PIECE, _REMOTE_PIECE = 2**20, 4 * 2**20
_DECOMPRESSORS: dict[int, Callable[[], Any]] = {
    zipfile.ZIP_DEFLATED: partial(zlib_ng.decompressobj, -15),
    zipfile.ZIP_BZIP2: bz2.BZ2Decompressor,
}

_Piece = bytes | memoryview


class _CheckedEntry(NamedTuple):
    start: int  # of an entry's data
    written: str | int | None  # the zip's stamp, or else its size, when that was found


class ZipStore(Store):
    def __init__(self, container: Store, key: str, directory: Directory | None = None) -> None:
        self._container, self._key, self._spill = container, key, shared_spill()
        self.name, self.is_remote = join(container.name, key), container.is_remote
        self.local_path = container.local_path and below(container.local_path, key)
        self._directory = directory
        self._checked: dict[str, _CheckedEntry] = {}  # those that may be read in parts
        self._is_intact = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipStore, (self._container, self._key)

    @property
    def directory(self) -> Directory:
        if self._directory is None:
            self._directory = read_directory(self._container, self._key)
        return self._directory

    async def get(self, key: str, wanted: Wanted) -> Reply | None:
        if self._directory is None:
            async with self.lock("directory"):
                await self.run_blocking(lambda: self.directory)
        entry = self.directory.entries.get(key)
        if entry is None:
            return None
        start, length = span = wanted.within(entry.size)
        if wanted.start is None:
            data = await self._whole(entry, wanted.length)
        elif not length:
            data = NO_BYTES
        elif entry.method == zipfile.ZIP_STORED:
            data = await self._part(key, entry, start, length)
        elif not start and length <= _HEAD_BYTES and entry.size > _PIECE:
            # An entry may be opened and never read, so its header is not worth inflating it all.
            data = await self.run_blocking(lambda: _first_bytes(self._pieces(entry), length))
        else:
            name = self._container.address(self._key), (key, entry.size, entry.crc)
            inflate = partial(self._pieces, entry)
            data = await self.run_blocking(
                lambda: self._spill.read(name, entry.size, span, inflate, _WITHOUT_SPILL)
            )
        return Reply(data, entry.size, "")

    async def stamp(self, key: str, since: float) -> str:
        return ""  # entries are read as the directory first listed them

    def children(self, path: str) -> Iterable[str]:
        return self.directory.children.get(path, ())

    def check_intact(self, key: str) -> None:
        # The directory has no checksum, and a damaged name there would pass for an absent chunk.
        if not self._is_intact and not self.is_remote:
            for entry in self.directory.every_entry:
                self.wait(self._locate(entry))
            self._is_intact = True

    def identity(self, key: str) -> str:
        return self._container.identity(self._key)

    async def _reply(self, start: int, length: int) -> Reply:
        reply = await self._container.get(self._key, Wanted(start, length))
        if reply is None:
            raise FileNotFoundError("the zip has been deleted, moved or unmounted")
        return reply

    async def _raw(self, start: int, length: int) -> memoryview:
        return (await self._reply(start, length)).data

    async def _part(self, key: str, entry: ZipEntry, start: int, length: int) -> memoryview:
        """If the zip has changed, the entry is checked again: it may only have been appended to."""
        found = await self._check(key, entry)
        reply = await self._reply(found.start + start, length)
        if (reply.stamp or reply.size) in (found.written, None):
            return reply.data
        self._checked.pop(key, None)
        return await self._raw((await self._check(key, entry)).start + start, length)

    def _header(self, entry: ZipEntry, data: memoryview) -> int:
        """The length of the entry's header, with which `data` starts."""
        if data[_HEADER.size : _HEADER.size + len(entry.name)] == entry.name:
            signature, flags, crc, name, extra = _HEADER.unpack_from(data)
            is_same = crc in (0, entry.crc) or flags & _CRC_FOLLOWS
            if signature == _SIGNATURE and name == len(entry.name) and is_same:
                return int(_HEADER.size + name + extra)
        raise StoreError(
            f"the zip is damaged, or has changed: the entry {entry.name!r} is not where its "
            "directory says"
        )

    async def _locate(self, entry: ZipEntry) -> _CheckedEntry:
        reply = await self._reply(entry.offset, _HEADER.size + len(entry.name))
        return _CheckedEntry(
            entry.offset + self._header(entry, reply.data), reply.stamp or reply.size
        )

    async def _check(self, key: str, entry: ZipEntry) -> _CheckedEntry:
        """Where a stored entry's data starts.

        A local entry is read once in full, to test its CRC-32. A remote one is not, since that
        would fetch a whole shard for the sake of one chunk.
        """
        if (found := self._checked.get(key)) is None:
            async with self.lock("header", key):
                found = self._checked.get(key) or await self._locate(entry)
                if entry.size != entry.stored:
                    raise _failed_checksum()
                if not self.is_remote:
                    deque(self._pieces(entry), maxlen=0)
                self._checked[key] = found
        return found

    async def _whole(self, entry: ZipEntry, limit: int) -> memoryview:
        if entry.stored > limits.stored_bytes(limit):
            raise too_long(limit)
        length = _HEADER.size + len(entry.name) + _USUAL_EXTRA + entry.stored
        data = await self._raw(entry.offset, length)
        start = self._header(entry, data)
        data = data[start : start + entry.stored]
        if len(data) < entry.stored:
            data = await self._raw(entry.offset + start, entry.stored)
        if entry.method != zipfile.ZIP_STORED:
            inflated = _inflate(entry, [data], entry.size + 1)
            data = await self.run_blocking(lambda: memoryview(b"".join(_verified(entry, inflated))))
        elif len(data) != entry.size or zlib_ng.crc32(data) != entry.crc:
            raise _failed_checksum()
        return data

    def _pieces(self, entry: ZipEntry) -> Iterator[_Piece]:
        """All of an entry, a little at a time. It blocks, and checks the CRC-32 at the end."""
        start = self.wait(self._locate(entry)).start
        step = _REMOTE_PIECE if self.is_remote else _PIECE
        stored = (
            self.wait(self._raw(start + done, min(step, entry.stored - done)))
            for done in range(0, entry.stored, step)
        )
        is_stored = entry.method == zipfile.ZIP_STORED
        return _verified(entry, stored if is_stored else _inflate(entry, stored, _PIECE))


def _inflate(entry: ZipEntry, stored: Iterable[_Piece], most: int) -> Iterator[_Piece]:
    """Pieces of at most `most` bytes."""
    if entry.method not in _DECOMPRESSORS:
        method = zipfile.compressor_names.get(entry.method, entry.method)  # type: ignore[attr-defined]
        raise StoreError(f"the zip's compression method ({method}) is not supported: unpack it")
    stream = _DECOMPRESSORS[entry.method]()
    for data in stored:
        if not data or stream.eof:  # the directory gives a wrong length
            return
        while not stream.eof:
            try:
                piece = stream.decompress(data, most)
            except Exception as error:  # zlib and bz2 raise different types
                raise StoreError(f"the zip is damaged ({error})") from error
            yield piece
            data = getattr(stream, "unconsumed_tail", b"")  # bzip2 keeps that itself
            if len(piece) < most and not data:
                break


def _first_bytes(pieces: Iterable[_Piece], count: int) -> memoryview:
    return memoryview(bytes(islice(chain.from_iterable(pieces), count)))


def _verified(entry: ZipEntry, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
    size = crc = 0
    for piece in pieces:
        size, crc = size + len(piece), zlib_ng.crc32(piece, crc)
        if size > entry.size or (not piece and entry.method == zipfile.ZIP_STORED):
            raise _failed_checksum()
        yield piece
    if (size, crc) != (entry.size, entry.crc):
        raise _failed_checksum()


def _failed_checksum() -> StoreError:
    return StoreError("the zip is damaged: the entry's CRC-32 checksum failed")
