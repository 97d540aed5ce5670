"""The general-purpose compressors. None writes past the size that the metadata allows."""

import bz2
import lzma
from collections.abc import Callable
from functools import partial
from typing import Any

from numcodecs import lz4
from zlib_ng import zlib_ng

from fastpipe.errors import StoreError
from fastpipe.formats.codecs import blosc, zstd
from fastpipe.formats.codecs.step import Decoder, Size

_LZMA_MEMORY = 2**28  # four times what the strongest preset needs


def _lz4(data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if len(data) < 5:
        raise StoreError(f"it is truncated: {len(data)} bytes cannot hold LZ4 data")
    out = size.buffer(int.from_bytes(data[:4], "little"), out)
    lz4.decompress(data, out)
    return out


def inflate(
    start: Callable[[], Any], data: memoryview, size: Size, out: memoryview | None
) -> memoryview:
    """Decode one stream after another, each by a decompressor from `start`."""
    parts, room = [], size.most
    while True:
        stream = start()
        parts.append(stream.decompress(data, room + 1))
        room -= len(parts[-1])
        if room < 0:
            raise StoreError(f"it is too long: it inflates past {size.most:,} bytes")
        if not stream.eof:
            raise StoreError("it is truncated, or has stray bytes after its end")
        if not stream.unused_data:
            return memoryview(b"".join(parts))
        data = stream.unused_data


def _lzma(configuration: dict[str, Any]) -> Any:
    container = configuration.get("format", lzma.FORMAT_XZ)
    if container != lzma.FORMAT_RAW:
        return lzma.LZMADecompressor(container, _LZMA_MEMORY)
    filters = configuration["filters"]
    if any(entry.get("dict_size", 0) > _LZMA_MEMORY for entry in filters):
        raise StoreError(f"its LZMA dictionary is past the limit of {_LZMA_MEMORY:,} bytes")
    return lzma.LZMADecompressor(container, filters=filters)


_DECODERS: dict[str, Decoder] = {
    "blosc": blosc.decode,
    "zstd": zstd.decode,
    "lz4": _lz4,
    "gzip": partial(inflate, partial(zlib_ng.decompressobj, 31)),
    "zlib": partial(inflate, partial(zlib_ng.decompressobj, 15)),
    "bz2": partial(inflate, bz2.BZ2Decompressor),
}


def compressor(name: str, configuration: dict[str, Any]) -> Decoder | None:
    if name == "lzma":
        return partial(inflate, partial(_lzma, configuration))
    return _DECODERS.get(name)
