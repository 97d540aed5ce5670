"""Entry points of the C libraries inside numcodecs that its Python interface does not reach.

Each is None where numcodecs does not export it (Windows), and callers then use that interface.
"""

import ctypes
import threading
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

import numpy as np
from numcodecs import blosc, zstd


def _function(module: Any, name: str, result: Any, *arguments: Any) -> Any:
    try:
        return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(module.__file__)))
    except (OSError, AttributeError):
        return None


def address(data: memoryview) -> int:
    """Valid while the caller holds `data`, which must not be empty."""
    if data.readonly:
        return int(np.frombuffer(data, np.uint8).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


# Takes no lock and starts no thread. numcodecs chooses it only off the main thread, or by a
# global setting that is the user's.
blosc_decompress = _function(
    blosc, "blosc_decompress_ctx", c_int, c_void_p, c_void_p, c_size_t, c_int
)

# numcodecs makes a context for each call, which costs a tenth of decoding a small frame.
zstd_decompress = _function(
    zstd, "ZSTD_decompressDCtx", c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t
)
_zstd_create = _function(zstd, "ZSTD_createDCtx", c_void_p)
_zstd_free = _function(zstd, "ZSTD_freeDCtx", c_size_t, c_void_p)


class _ZstdContext:
    def __init__(self) -> None:
        self.pointer, self._free = _zstd_create(), _zstd_free
        if not self.pointer:
            raise MemoryError

    def __del__(self) -> None:
        self._free(self.pointer)


_THREAD = threading.local()


def zstd_into(data: memoryview, length: int, out: memoryview) -> int | None:
    """Decode the first `length` bytes, and count the result. None if that cannot be done."""
    room = len(out)
    if zstd_decompress is None or not length or not room:
        return None
    try:
        context = _THREAD.context
    except AttributeError:
        context = _THREAD.context = _ZstdContext()  # freed when the thread ends
    count: int = zstd_decompress(context.pointer, address(out), room, address(data), length)
    return count if count <= room else None  # an error is a huge number
