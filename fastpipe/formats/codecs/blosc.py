"""Blosc, which trusts its header and so must be shown only headers that fit the data."""

import struct

from numcodecs import blosc

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.step import Size

_HEADER = struct.Struct("<4xI4xI")  # the decoded size and the stored size


def decode(data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if len(data) <= _HEADER.size:
        raise StoreError(f"it is truncated: {len(data)} bytes cannot hold Blosc data")
    decoded, stored = _HEADER.unpack_from(data)
    if stored != len(data):
        fault = "truncated" if stored > len(data) else "too long"
        raise StoreError(f"it is {fault}: {len(data):,} bytes, but Blosc's header says {stored:,}")
    out = size.buffer(decoded, out)
    blosc.decompress(data, out)
    return out
