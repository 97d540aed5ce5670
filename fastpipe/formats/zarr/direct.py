"""A local chunk goes to its destination with no copy between, where the native core is not used."""

from fastpipe.errors import StoreError
from fastpipe.formats.codecs import blosc, libraries
from fastpipe.formats.zarr.decoder import ChunkDecoder
from fastpipe.stores.base import ByteRange, Store
from fastpipe.support.allocation import MOST_KEPT, STORED, copy_bytes

_SPARE = memoryview(bytearray(1))  # catches the byte after the last; nobody reads it


class DirectReader:
    """Makes three system calls a chunk, and never asks for a file's size.

    It explains nothing: at any surprise it declines, and the careful path reads the chunk again.
    """

    def __init__(self, store: Store, decoder: ChunkDecoder) -> None:
        self._read_into, self._limit = store.read_into, decoder.stored.most
        self._size, self._decode = decoder.nbytes, decoder.decode_bytes
        self._is_raw = not decoder.steps
        names = [step.name for step in decoder.steps]
        self._is_blosc, self._is_zstd = names == ["blosc"], names == ["zstd"]
        # Noisy frames are stored as they are, one after another. A wrong guess costs a read.
        self._expect_as_is = False

    def read(self, out: memoryview, key: str, span: ByteRange | None = None) -> bool:
        """Whether `out` now holds the chunk at `key`, or at that range of it."""
        start, length = span or (None, None)
        if self._is_raw:
            if length is None:
                return self._read_into(key, (out, _SPARE), None) == self._size
            return length == self._size == self._read_into(key, (out,), start)
        wanted = self._limit + 1 if length is None else length
        if wanted > self._limit + 1:
            return False
        header_bytes = blosc.HEADER.size
        if self._expect_as_is and length in (None, header_bytes + self._size):
            header = STORED.take(header_bytes)
            buffers = (header, out, _SPARE) if length is None else (header, out)
            count = self._read_into(key, buffers, start)
            if count == header_bytes + self._size and blosc.is_stored_as_is(header, self._size):
                return True
            self._expect_as_is = False
        if wanted > MOST_KEPT:
            return False
        buffer = STORED.take(wanted)
        count = self._read_into(key, (buffer,), start)
        if not count or (length is not None and count != length):
            return False
        if self._is_zstd and libraries.zstd_into(buffer, count, out) == self._size:
            return True
        try:
            decoded = self._decode(buffer[:count], out)
        except StoreError:
            return False
        if decoded is not out:
            copy_bytes(decoded, out)
        if self._is_blosc:
            self._expect_as_is = count == header_bytes + self._size
        return True
