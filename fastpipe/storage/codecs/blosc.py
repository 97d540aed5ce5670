"""Blosc, which trusts its header and so must be shown only headers that fit the data."""

import ctypes
import struct
from collections.abc import Callable

import numpy as np
from numcodecs import blosc

from fastpipe.errors import StoreError
from fastpipe.storage.codecs.step import Size

HEADER = struct.Struct("<BxBxI4xI")  # version, flags, decoded size, stored size
_STORED_AS_IS = 0x2


def _find_decompress_alone() -> Callable[[int, int, int, int], int] | None:
    """Blosc's entry point that takes no lock and starts no thread, where numcodecs exports it.

    numcodecs chooses it only by a global setting, which is the user's, or off the main thread.
    """
    try:
        function = ctypes.CDLL(blosc.__file__).blosc_decompress_ctx
    except (OSError, AttributeError):  # Windows
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


_decompress_alone = _find_decompress_alone()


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
    if _decompress_alone is None:
        blosc.decompress(data, out)
    elif _decompress_alone(_address(data), _address(out), decoded, 1) != decoded:
        raise StoreError("Blosc could not decode it")
    return out


def _address(data: memoryview) -> int:
    if data.readonly:
        return int(np.frombuffer(data, np.uint8).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
