"""Decoded bands on a local disk, for later epochs, other ranks and later runs.

Version 1: an entry of `DiskCache`, named by the array, the rows and their shape and type, holds
the values in C order and then 16 bytes of hash of the band's `identity`. So a changed source
misses, and its new values take the place of the old.
"""

import hashlib
import os
from typing import Any

from numpy.typing import NDArray

from fastpipe.formats.protocol import StoredArray
from fastpipe.stores.cache.disk_cache import DiskCache

FOLDER = "fastpipe-decoded-v1"
# Under a shuffle, evicting what is in use would only replace one band by another no more useful.
_SPARED_SECONDS = 7 * 24 * 3600


class DecodedDir:
    def __init__(self, folder: str | os.PathLike[str], limit: int) -> None:
        self._cache = DiskCache(folder, limit, FOLDER, _SPARED_SECONDS)

    def read_band(
        self, array: StoredArray, band: int, out: NDArray[Any], fetched: Any = None
    ) -> None:
        """`array.read_band`, from the disk if an earlier call has left the band there."""
        identity = array.identity(band) if out.size and not out.dtype.hasobject else None
        if identity is None:
            array.read_band(band, out, fetched)
            return
        name = f"{array.name}\n{array.rows_of(band).start} {out.shape} {out.dtype.str}"
        wanted = hashlib.blake2b(identity.encode("utf-8", "surrogatepass"), digest_size=16).digest()
        values, found = out.reshape(-1).view("u1").data, memoryview(bytearray(len(wanted)))
        if self._cache.read_into(name, values, found) and found == wanted:
            return
        array.read_band(band, out, fetched)
        if array.identity(band) == identity:  # else it changed while it was being read
            self._cache.put(name, values, wanted)
