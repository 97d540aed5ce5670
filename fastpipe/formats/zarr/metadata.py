"""An array's metadata in either Zarr format, checked and brought to one form."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from fastpipe.errors import StoreError
from fastpipe.formats.zarr import dtypes
from fastpipe.stores import limits
from fastpipe.stores.failures import brief
from fastpipe.stores.foreign_files import refuse_pointer

Document = dict[str, Any]

_V3_FIELDS = frozenset(
    [
        "zarr_format",
        "node_type",
        "shape",
        "data_type",
        "chunk_grid",
        "chunk_key_encoding",
        "fill_value",
        "codecs",
        "attributes",
        "dimension_names",
        "storage_transformers",
    ]
)


class Named(NamedTuple):
    """A codec, or another of Zarr's extension points."""

    name: str
    configuration: Document


class ArrayMetadata(NamedTuple):
    version: int
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]  # of a stored value, so of a shard if there are shards
    dtype: np.dtype[Any]  # native byte order
    fill: NDArray[Any]
    codecs: tuple[Named, ...]  # in the order of encoding, as v3 would list them
    key_prefix: str
    separator: str
    may_be_nested: bool = False  # before 2021, v2 did not record that its separator was "/"
    has_fill: bool = True  # False where the fill value is null
    times: np.dtype[Any] | None = None  # what int64 values stand for, if they are times

    def nested(self) -> "ArrayMetadata":
        return self._replace(separator="/", may_be_nested=False)

    @property
    def file_name(self) -> str:
        return ".zarray" if self.version == 2 else "zarr.json"

    @property
    def key_format(self) -> str:
        """Gives a stored value's key by `key_format % position`."""
        parts = [self.key_prefix] if self.key_prefix else []
        return self.separator.join(parts + ["%d"] * len(self.shape)) or "0"


def parse_document(raw: bytes) -> Document:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    refuse_pointer(raw)
    if raw.startswith(b"\x1f\x8b"):  # uploaded with a Content-Encoding, which S3 does not undo
        with suppress(zlib_ng.error):  # type: ignore[arg-type]
            raw = zlib_ng.decompressobj(31).decompress(raw, limits.METADATA_BYTES)
    try:
        document = json.loads(raw)
    except UnicodeDecodeError as error:
        raise StoreError(f"it is not valid Unicode ({error}): save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise StoreError(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise StoreError(f"it should hold a JSON object, not {brief(document)}")
    return document


def parse_array(document: Document) -> ArrayMetadata:
    """`document` comes from `Hierarchy`, which has checked its zarr_format."""
    return _parse_v2(document) if document["zarr_format"] == 2 else _parse_v3(document)


def parse_shape(value: Any, field: str, least: int = 0, rank: int | None = None) -> tuple[int, ...]:
    if isinstance(value, list):  # R and JavaScript have no integers, so may write 1e+05
        value = [int(n) if type(n) is float and n.is_integer() and n < 2**53 else n for n in value]
    if not isinstance(value, list | tuple) or not all(
        type(length) is int and least <= length < 2**63 for length in value
    ):
        raise StoreError(f"{field} should list whole numbers from {least} up, not {brief(value)}")
    if len(value) > limits.DIMENSIONS:
        raise StoreError(f"{field} has {len(value)} axes; the limit is {limits.DIMENSIONS}")
    if rank is not None and len(value) != rank:
        raise StoreError(f"{field} has {len(value)} axes, but the array has {rank}")
    return tuple(value)


def parse_codecs(value: Any, field: str) -> tuple[Named, ...]:
    return tuple(_named(codec, field) for codec in _codec_list(value, field))


def _parse_v2(document: Document) -> ArrayMetadata:
    shape = parse_shape(document.get("shape"), "shape")
    stored = dtypes.v2_dtype(document.get("dtype"))
    dtype = stored.newbyteorder("=")
    order = document.get("order")
    if order not in ("C", "F"):
        raise StoreError(f'order should be "C" or "F", not {brief(order)}')
    if "compressor" not in document:
        raise StoreError("compressor is missing: it should be null if there is none")
    listed = _codec_list(document.get("filters") or [], "filters")
    if document["compressor"] not in (None, {}, {"id": None}):
        listed = [*listed, document["compressor"]]
    codecs = [_v2_codec(codec) for codec in listed]
    if not dtype.hasobject:
        codecs.insert(0, Named("bytes", {"endian": "big" if stored.str[0] == ">" else "little"}))
    times, fill = dtypes.v2_times(document["dtype"]), document.get("fill_value")
    is_text = any(codec.name == "vlen-utf8" for codec in codecs)
    if order == "F" and len(shape) > 1:
        codecs.insert(0, Named("transpose", {"order": "F"}))
    return ArrayMetadata(
        version=2,
        shape=shape,
        chunk_shape=_chunk_shape(document.get("chunks"), "chunks", shape),
        dtype=dtype,
        fill=dtypes.fill_value(
            "NaT" if fill is None and times is not None else fill, dtype, is_text
        ),
        codecs=tuple(codecs),
        key_prefix="",
        separator=_separator(document.get("dimension_separator") or "."),
        may_be_nested=len(shape) > 1 and not document.get("dimension_separator"),
        has_fill=fill is not None,
        times=times,
    )


def _parse_v3(document: Document) -> ArrayMetadata:
    for field in document.keys() - _V3_FIELDS:
        value = document[field]
        may_ignore = isinstance(value, dict) and value.get("must_understand") is False
        if value is not None and not may_ignore:
            raise StoreError(f"the field {brief(field)} is not known, and may not be ignored")
    if document.get("storage_transformers"):
        raise StoreError("storage transformers are not supported")
    shape = parse_shape(document.get("shape"), "shape")
    data_type = _named(document.get("data_type"), "data_type")
    dtype = dtypes.v3_dtype(*data_type)
    grid = _named(document.get("chunk_grid"), "chunk_grid")
    if grid.name != "regular":
        raise StoreError(f"the chunk grid {brief(grid.name)} is not supported, only 'regular'")
    keys = _named(document.get("chunk_key_encoding"), "chunk_key_encoding")
    if keys.name not in ("default", "v2"):
        raise StoreError(f"the chunk key encoding {brief(keys.name)} is not known")
    prefix, separator = ("c", "/") if keys.name == "default" else ("", ".")
    is_text = data_type.name in ("string", "variable_length_utf8")
    return ArrayMetadata(
        version=3,
        shape=shape,
        chunk_shape=_chunk_shape(grid.configuration.get("chunk_shape"), "chunk_shape", shape),
        dtype=dtype,
        fill=dtypes.fill_value(document.get("fill_value"), dtype, is_text),
        codecs=parse_codecs(document.get("codecs"), "codecs"),
        key_prefix=prefix,
        separator=_separator(keys.configuration.get("separator", separator)),
        times=dtypes.v3_times(*data_type),
    )


def _chunk_shape(value: Any, field: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    # Writers give an empty array's chunks a length of 0 too.
    lengths = parse_shape(value, field, least=0 if 0 in shape else 1, rank=len(shape))
    return tuple(max(1, length) for length in lengths)


def _codec_list(value: Any, field: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise StoreError(f"{field} should be a list, not {brief(value)}")
    if len(value) > limits.CODECS:
        raise StoreError(f"{field} lists {len(value)} codecs; the limit is {limits.CODECS}")
    return list(value)


def _v2_codec(value: Any) -> Named:
    if not isinstance(value, dict) or not isinstance(value.get("id"), str):
        raise StoreError(f'a compressor or filter should have an "id", unlike {brief(value)}')
    if value["id"] == "shuffle" and value.get("elementsize") == "0":  # numcodecs would do nothing
        raise StoreError('the shuffle filter\'s elementsize is "0": set it to the size of an item')
    return Named(value["id"], {key: _number(item) for key, item in value.items() if key != "id"})


def _number(value: Any) -> Any:
    """netCDF writes a codec's numbers as text."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}", value) else value


def _named(value: Any, field: str) -> Named:
    if isinstance(value, str):
        return Named(value, {})
    if isinstance(value, dict):
        name, configuration = value.get("name"), value.get("configuration") or {}
        if isinstance(name, str) and isinstance(configuration, dict):
            return Named(name, configuration)
    raise StoreError(f"{field} should give a name and its configuration, not {brief(value)}")


def _separator(value: Any) -> str:
    if value not in (".", "/"):
        raise StoreError(f'the separator in chunk keys should be "." or "/", not {brief(value)}')
    return str(value)
