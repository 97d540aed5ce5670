"""Blosc, which trusts its header and so must be shown only headers that fit the data."""

import struct

from numcodecs import blosc

from fastpipe.errors import StoreError
from fastpipe.formats.codecs import libraries
from fastpipe.formats.codecs.step import Size

HEADER = struct.Struct("<BxBxI4xI")  # version, flags, decoded size, stored size
_STORED_AS_IS = 0x2


def is_stored_as_is(header: memoryview, size: int) -> bool:
    """Whether exactly `size` plain bytes follow, as they do where compression did not pay."""
    version, flags, decoded, stored = HEADER.unpack_from(header)
    return bool(flags & _STORED_AS_IS and version == 2 and decoded == size == stored - HEADER.size)


def decode(data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if len(data) <= HEADER.size:
        raise StoreError(f"it is truncated: {len(data)} bytes cannot hold Blosc data")
    _, _, decoded, stored = HEADER.unpack_from(data)
    if stored != len(data):
        fault = "truncated" if stored > len(data) else "too long"
        raise StoreError(f"it is {fault}: {len(data):,} bytes, but Blosc's header says {stored:,}")
    out = size.buffer(decoded, out)
    if libraries.blosc_decompress is None:
        blosc.decompress(data, out)
    elif (
        libraries.blosc_decompress(libraries.address(data), libraries.address(out), decoded, 1)
        != decoded
    ):
        raise StoreError("Blosc could not decode it")
    return out
