"""Creating Zarr stores: the one place that knows how zarr 2 and zarr 3 differ in writing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr

CODECS = ("blosc-lz4", "blosc-zstd", "zstd", "gzip", "none")
NEWEST_FORMAT = 2 if zarr.__version__.startswith("2.") else 3
# For `to_zarr`: the fastest standard codec that has a checksum. LZ4 loads 1.6 times as fast as
# zstd, but only Zarr format 3 can put a checksum after it.
CHECKED_CODEC = "zstd" if NEWEST_FORMAT == 2 else "blosc-lz4+crc32c"
_BYTES = bytes if zarr.__version__.startswith("3.0.") else "variable_length_bytes"
_LEVEL = 1  # higher levels gain little on camera frames, and cost several times the time


def open_group(path: Path, zarr_format: int) -> Any:
    """The writable group in the folder `path`, made if it is absent."""
    if zarr_format > NEWEST_FORMAT:
        raise ValueError(
            f"zarr_format={zarr_format} needs zarr 3, and zarr {zarr.__version__} is installed. "
            "Pass zarr_format=2, or upgrade zarr."
        )
    # Store objects, because zarr reads "::" and "://" in a plain path as a URL.
    if NEWEST_FORMAT == 2:
        return zarr.open_group(zarr.DirectoryStore(str(path)), mode="a")
    return zarr.open_group(zarr.storage.LocalStore(path), mode="a", zarr_format=zarr_format)


def create_array(
    group: Any,
    name: str,
    shape: tuple[int, ...],
    dtype: Any,
    *,
    chunk_rows: int,
    codec: str,
    shard_rows: int | None = None,
) -> Any:
    """An array chunked by whole rows. `dtype` may be `str` or `bytes`, for rows of any length."""
    chunks = (chunk_rows, *(max(1, side) for side in shape[1:]))
    if NEWEST_FORMAT == 2:
        varying = {str: numcodecs.VLenUTF8(), bytes: numcodecs.VLenBytes()}.get(dtype)
        group.create_dataset(
            name,
            shape=shape,
            chunks=chunks,
            dtype=object if varying else dtype,
            object_codec=varying,
            fill_value=None if varying else 0,
            compressor=_format_2_codec(codec),
            overwrite=True,
        )
    else:
        is_format_2 = group.metadata.zarr_format == 2
        with allowing_bytes():
            group.create_array(
                name,
                shape=shape,
                chunks=chunks,
                shards=(shard_rows, *chunks[1:]) if shard_rows else None,
                dtype=_BYTES if dtype is bytes else dtype,
                compressors=_format_2_codec(codec)
                if is_format_2
                else _format_3_codec(codec, dtype),
                overwrite=True,
            )
    return open_array(group, name)


@contextmanager
def allowing_bytes() -> Iterator[None]:
    """Format 3 has no standard type for bytes yet. zarr warns whenever it writes such metadata."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*VariableLengthBytes")
        yield


def open_array(group: Any, name: str) -> Any:
    """An array that stores all-zero chunks too, so that an absent chunk always means a loss."""
    if NEWEST_FORMAT == 2:
        return zarr.Array(group.store, path=name, write_empty_chunks=True)
    array = group[name]
    config = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, config=config))


def _format_2_codec(codec: str) -> Any:
    if codec.startswith("blosc-"):
        return numcodecs.Blosc(cname=codec.removeprefix("blosc-"), clevel=_blosc_level(codec))
    if codec == "zstd":
        # numcodecs 0.12 has no checksums.
        checksum = {"checksum": True} if hasattr(numcodecs.Zstd(), "checksum") else {}
        return numcodecs.Zstd(level=_LEVEL, **checksum)
    return numcodecs.GZip(level=_LEVEL) if codec == "gzip" else None


def _format_3_codec(codec: str, dtype: Any) -> Any:
    if codec.endswith("+crc32c"):
        return [_format_3_codec(codec.removesuffix("+crc32c"), dtype), zarr.codecs.Crc32cCodec()]
    if codec.startswith("blosc-"):
        return zarr.codecs.BloscCodec(
            cname=codec.removeprefix("blosc-"),
            clevel=_blosc_level(codec),
            shuffle="shuffle",
            typesize=max(1, np.dtype(dtype).itemsize),
        )
    if codec == "zstd":
        return zarr.codecs.ZstdCodec(level=_LEVEL, checksum=True)
    return zarr.codecs.GzipCodec(level=_LEVEL) if codec == "gzip" else None


def _blosc_level(codec: str) -> int:
    return 5 if codec == "blosc-lz4" else _LEVEL  # 5 with lz4 is zarr 2's default
