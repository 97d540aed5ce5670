"""Decoded bands on a local disk, for later epochs, other ranks and later runs.

A band's copy is one file: blocks of whole rows, each followed by 8 bytes that check it, so that a
row can be read by itself. Those bytes are the block's number and its CRC-32, XORed with a hash of
the band's `identity`. So a changed source misses, and its new values take the place of the old.

Where each row is a band and a file, many share one copy, as blocks that are filled in any order.
"""

import hashlib
import math
import os
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from fastpipe.formats.abilities import FilePerRow
from fastpipe.formats.protocol import StoredArray
from fastpipe.native import calls
from fastpipe.native.chunk_map import ChunkMap, InCopies
from fastpipe.plan import Integers
from fastpipe.stores.cache.disk_cache import DiskCache

FOLDER = "fastpipe-decoded-v2"
_BLOCK_BYTES, _CHECK_BYTES, _SHARED_FILE_BYTES = 16384, 8, 8 * 2**20
# Under a shuffle, evicting what is in use would only replace one band by another no more useful.
_SPARED_SECONDS = 7 * 24 * 3600


class DecodedDir:
    def __init__(self, folder: str | os.PathLike[str], limit: int) -> None:
        self._cache, self.limit = DiskCache(folder, limit, FOLDER, _SPARED_SECONDS), limit
        self.is_full = False  # whether a band has been turned away

    def key(self, array: StoredArray, band: int) -> int:
        """What the band's copy must carry in order to be valid. 0 if it may have none."""
        if isinstance(array, FilePerRow):
            return int(self.keys_of_files(array, np.array([band]))[0])
        if array.dtype.hasobject or 0 in array.shape or (identity := array.identity(band)) is None:
            return 0
        text = f"{identity} {array.rows_of(band)} {array.shape[1:]} {array.dtype.str}"
        digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def keys_of_files(self, array: Any, bands: Integers) -> Integers:
        """`key` for many bands of a FilePerRow array: a multiplicative hash of their stamps."""
        if array.dtype.hasobject:
            return np.zeros_like(bands)
        digest = hashlib.blake2b(f"{array.identity(0)} {array.shape}".encode(), digest_size=32)
        return np.asarray(array.stamps(bands) @ (np.frombuffer(digest.digest(), "<i8") | 1))

    def describe(self, array: StoredArray) -> calls.Described | None:
        """For the native core, which reads the copies as `read_rows` does."""
        copies = InCopies(self._prefix(array), _sharing(array))
        chunks = ChunkMap(copies, (_block_rows(array), *array.shape[1:]))
        return calls.describe(chunks, array.shape, array.band_rows, array.dtype.itemsize)

    def read_rows(
        self, array: StoredArray, band: int, key: int, places: Integers
    ) -> NDArray[Any] | None:
        """The rows at these places in the band, or None unless the disk has a valid copy."""
        rows, count = _block_rows(array), len(array.rows_of(band))
        blocks, which = np.unique(places // rows, return_inverse=True)
        values = np.empty((len(blocks), rows, *array.shape[1:]), array.dtype)
        path, before = self._place(array, band)
        with suppress(OSError), open(path, "rb") as file:
            for block, room in zip(blocks.tolist(), values, strict=True):
                file.seek((before + block) * (room.nbytes + _CHECK_BYTES))
                data = _bytes_of(room[: count - block * rows])
                file.readinto(data)
                if file.read(_CHECK_BYTES) != _check(key, before + block, data):
                    return None
            with suppress(OSError):  # another user's folder is still worth reading
                os.utime(path)
            return np.asarray(values[which, places % rows])
        return None

    def read_file(self, array: StoredArray, band: int, key: int, row: NDArray[Any]) -> bool:
        """Whether `row` now holds a band of a FilePerRow array, from a valid copy."""
        (path, block), data = self._place(array, band), _bytes_of(row)
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            file.seek(block * (len(data) + _CHECK_BYTES))
            file.readinto(data)
            if not block:  # the folder evicts by the time of last use
                with suppress(OSError):
                    os.utime(path)
            return file.read(_CHECK_BYTES) == _check(key, block, data)
        return False

    def write(self, array: StoredArray, band: int, key: int, values: NDArray[Any]) -> None:
        rows, parts = _block_rows(array), list[bytes | memoryview]()
        path, before = self._place(array, band)
        for block, first in enumerate(range(0, len(values), rows), before):
            data = _bytes_of(values[first : first + rows])
            parts += [data, _check(key, block, data)]
        sharing = min(_sharing(array), array.band_count - (band - before))
        self.is_full |= not self._cache.write(path, parts, before, sharing)

    def _place(self, array: StoredArray, band: int) -> tuple[str, int]:
        """The file of the band's copy, and how many blocks of other bands come before it there."""
        number, before = divmod(band, _sharing(array))
        return f"{self._prefix(array)}{number}", before

    def _prefix(self, array: StoredArray) -> str:
        return f"{self._cache.path_of(f'{array.name} {array.shape[1:]} {array.dtype.str}')}-"


def _block_rows(array: StoredArray) -> int:
    return 1 if isinstance(array, FilePerRow) else max(1, _BLOCK_BYTES // _row_bytes(array))


def _sharing(array: StoredArray) -> int:
    return max(1, _SHARED_FILE_BYTES // _row_bytes(array)) if isinstance(array, FilePerRow) else 1


def _row_bytes(array: StoredArray) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def _bytes_of(values: NDArray[Any]) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def _check(key: int, block: int, data: memoryview) -> bytes:
    return ((key ^ (block << 32 | zlib_ng.crc32(data))) % 2**64).to_bytes(_CHECK_BYTES, "little")
