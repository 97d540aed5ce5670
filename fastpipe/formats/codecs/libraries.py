"""Entry points of the C libraries inside our dependencies, which Python's interfaces do not reach.

Each is None where it is not exported (Windows), and callers then use those interfaces.
"""

import ctypes
import threading
from ctypes import c_int, c_size_t, c_uint, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np


def entry_point(module: str, name: str) -> int | None:
    """The address of a function in an extension module, or in a library that it links."""
    try:
        library = ctypes.CDLL(import_module(module).__file__)
        return ctypes.cast(getattr(library, name), c_void_p).value
    except (ImportError, OSError, AttributeError):
        return None


def _function(module: str, name: str, result: Any, *arguments: Any) -> Any:
    found = entry_point(module, name)
    return found and ctypes.CFUNCTYPE(result, *arguments)(found)


@cache
def lzf_decompress() -> Any:
    """h5py's: (data, its length, room, its length) to the decoded length, or 0 on a failure."""
    return _function("h5py.h5z", "lzf_decompress", c_uint, c_void_p, c_uint, c_void_p, c_uint)


def address(data: memoryview) -> int:
    """Valid while the caller holds `data`, which must not be empty."""
    if data.readonly:
        return int(np.frombuffer(data, np.uint8).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


# Takes no lock and starts no thread. numcodecs chooses it only off the main thread, or by a
# global setting that is the user's.
blosc_decompress = _function(
    "numcodecs.blosc", "blosc_decompress_ctx", c_int, c_void_p, c_void_p, c_size_t, c_int
)

# numcodecs makes a context for each call, which costs a tenth of decoding a small frame.
zstd_decompress = _function(
    "numcodecs.zstd",
    "ZSTD_decompressDCtx",
    c_size_t,
    c_void_p,
    c_void_p,
    c_size_t,
    c_void_p,
    c_size_t,
)
_zstd_create = _function("numcodecs.zstd", "ZSTD_createDCtx", c_void_p)
_zstd_free = _function("numcodecs.zstd", "ZSTD_freeDCtx", c_size_t, c_void_p)


# libdeflate inflates 1.7 times as fast as zlib-ng, but only into room of a known size.
_inflater_create = _function("deflate._deflate", "libdeflate_alloc_decompressor", c_void_p)
_inflater_free = _function("deflate._deflate", "libdeflate_free_decompressor", None, c_void_p)
inflate = {
    name: _function(
        "deflate._deflate",
        f"libdeflate_{name}_decompress_ex",
        c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p,
    )
    for name in ("zlib", "gzip")
}  # fmt: skip


class _Context:
    def __init__(self, create: Any, free: Any) -> None:
        self.pointer, self._free = create(), free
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
        context = _THREAD.context = _Context(_zstd_create, _zstd_free)  # freed when the thread ends
    count: int = zstd_decompress(context.pointer, address(out), room, address(data), length)
    return count if count <= room else None  # an error is a huge number


def inflate_into(name: str, data: memoryview, out: memoryview) -> bool:
    """Whether `data` is one "zlib" or "gzip" stream that has exactly filled `out`."""
    if inflate[name] is None or not len(data) or not len(out):
        return False
    try:
        context = _THREAD.inflater
    except AttributeError:
        context = _THREAD.inflater = _Context(_inflater_create, _inflater_free)
    used = c_size_t()
    buffers = address(data), len(data), address(out), len(out)
    failed = inflate[name](context.pointer, *buffers, ctypes.byref(used), None)
    return not failed and used.value == len(data)
