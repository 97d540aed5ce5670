"""Blosc, which trusts its header and so must be shown only headers that fit the data."""

import struct

from numcodecs import blosc

from fastpipe.errors import StoreError
from fastpipe.formats.codecs import libraries
from fastpipe.formats.codecs.step import Size

HEADER = struct.Struct("<BxBBIII")  # version, flags; the sizes of an item, all, a block, this
_STORED_AS_IS, _RESERVED = 0x2, 0x8


def is_stored_as_is(header: memoryview, size: int) -> bool:
    """Whether exactly `size` plain bytes follow, as they do where compression did not pay."""
    version, flags, item, decoded, block, stored = HEADER.unpack_from(header)
    is_sound = version == 2 and not flags & _RESERVED and item and 0 < block <= size  # for Blosc
    return bool(is_sound and flags & _STORED_AS_IS and decoded == size == stored - HEADER.size)


def decode(data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if len(data) <= HEADER.size:
        raise StoreError(f"it is truncated: {len(data)} bytes cannot hold Blosc data")
    _, _, _, decoded, _, stored = HEADER.unpack_from(data)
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
