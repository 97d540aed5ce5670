"""From a codec's name to the step that undoes it."""

from functools import partial
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.compressors import compressor
from fastpipe.formats.codecs.image_chunks import image_decoder
from fastpipe.formats.codecs.step import CodecStep, Size, as_bytes
from fastpipe.formats.zarr.metadata import Named
from fastpipe.stores.failures import brief

# Filters that map items to items: the attributes that hold their types, decoded and encoded.
_ITEM_FILTERS = {
    "astype": ("decode_dtype", "encode_dtype"),
    "categorize": ("dtype", "astype"),
    "delta": ("dtype", "astype"),
    "fixedscaleoffset": ("dtype", "astype"),
    "quantize": ("dtype", "astype"),
}
ARRAY_FILTERS = frozenset({*_ITEM_FILTERS, "packbits"})
_ADDED_BYTES = {"adler32": 4, "crc32": 4, "fletcher32": 4, "jenkins_lookup3": 4, "shuffle": 0}
_FOR_OBJECTS = ("json", "json2", "msgpack", "msgpack2", "vlen-array", "vlen-bytes", "vlen-utf8")


def short_name(codec: Named) -> str:
    return codec.name.removeprefix("numcodecs.")


def refuse_pickle(codec: Named) -> None:
    if short_name(codec) == "pickle":
        raise StoreError(
            "the codec 'pickle' is refused, because decoding it can run any code: "
            "if you trust the store, write the array again as numbers or byte strings"
        )


def make_step(codec: Named, decoded: Size) -> CodecStep:
    """The step whose result has the size `decoded`, for a codec that `refuse_pickle` let pass."""
    name = short_name(codec)
    if decode := compressor(name, codec.configuration):
        return CodecStep(name, decode, decoded, decoded.compressed())
    if name == "crc32c":
        is_first = codec.configuration.get("location") == "start"
        encoded = Size(decoded.most + 4, decoded.is_exact)
        return CodecStep(name, partial(_crc32c, is_first), decoded, encoded)
    if name == "bitround":  # all of its work was done in writing
        return CodecStep(name, lambda data, size, out: data, decoded, decoded)
    unknown = decoded.loosely()
    try:
        if name.startswith("imagecodecs_"):
            return CodecStep(name, image_decoder(name, codec.configuration), decoded, unknown)
        found = _from_numcodecs(codec)
        encoded = _encoded_size(name, found, decoded) or unknown
    except (StoreError, ImportError):
        raise
    except Exception as error:
        raise StoreError(
            f"the codec {brief(name)} has settings that are not valid ({error})"
        ) from error
    return CodecStep(name, partial(_delegate, found), decoded, encoded, is_tuned=False)


def is_registered(codec: Named) -> bool:
    """Whether `make_step` knows the name."""
    name, registry = short_name(codec), numcodecs.registry
    ours = name == "crc32c" or name.startswith("imagecodecs_")
    return ours or name in registry.codec_registry or name in registry.entries


def encoded_dtype(codec: Named) -> np.dtype[Any]:
    """The type that one of `ARRAY_FILTERS` turns values into."""
    if short_name(codec) not in _ITEM_FILTERS:
        return np.dtype(np.uint8)
    dtype: np.dtype[Any] = getattr(_from_numcodecs(codec), _ITEM_FILTERS[short_name(codec)][1])
    return dtype


def _from_numcodecs(codec: Named) -> Any:
    name = short_name(codec)
    if name in _FOR_OBJECTS:
        raise StoreError(f"the codec {name!r} is not supported here")
    if not is_registered(codec):
        raise StoreError(
            f"the codec {brief(codec.name)} is not known: install the package that provides it, "
            "and import that first if it must register the codec"
        )
    return numcodecs.get_codec({**codec.configuration, "id": name})


def _encoded_size(name: str, codec: Any, decoded: Size) -> Size | None:
    if name in _ADDED_BYTES:
        return Size(decoded.most + _ADDED_BYTES[name], decoded.is_exact)
    if name == "packbits":
        return Size(1 + -(-decoded.most // 8), decoded.is_exact)
    if name in _ITEM_FILTERS:
        before, after = (getattr(codec, field) for field in _ITEM_FILTERS[name])
        if before.hasobject or after.hasobject or not 0 < after.itemsize <= 16:
            raise ValueError(f"{before} stored as {after}")
        return Size(decoded.most // before.itemsize * after.itemsize, decoded.is_exact)
    return None


def _delegate(codec: Any, data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if not len(data):
        raise StoreError("it is empty")
    # Never `out`: some filters write past it. Some also take nothing but `bytes`.
    return as_bytes(codec.decode(bytes(data)))


def _crc32c(is_first: bool, data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    checksum, body = (data[:4], data[4:]) if is_first else (data[-4:], data[:-4])
    if google_crc32c.value(bytes(body)).to_bytes(4, "little") != checksum:
        raise StoreError("its crc32c checksum failed")
    return body
