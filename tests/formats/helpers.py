"""Writes small stores straight from the specifications, so that they exist under any zarr."""

import itertools
import json
import zipfile
from pathlib import Path

import google_crc32c
import numcodecs
import numpy as np
import pytest
import zarr

from fastpipe.formats import open_sources

IS_ZARR_3 = int(zarr.__version__.split(".")[0]) >= 3
needs_zarr_3 = pytest.mark.skipif(not IS_ZARR_3, reason="needs zarr 3")
needs_zarr_2 = pytest.mark.skipif(IS_ZARR_3, reason="needs zarr 2")

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
BIG = {"name": "bytes", "configuration": {"endian": "big"}}
ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
GZIP = {"name": "gzip", "configuration": {"level": 1}}
CRC32C = {"name": "crc32c"}
ABSENT = 2**64 - 1


def values(shape, dtype="u1", seed=0, most=100):
    return np.random.default_rng(seed).integers(1, most, shape).astype(dtype)


def read_all(array, fetch=False):
    """Into memory that holds old data, as a cache slot does."""
    out = np.empty(array.shape or (1,), array.dtype)
    if not out.dtype.hasobject:
        out.reshape(-1).view("u1")[:] = 0xEE
    bands = range(-(-len(out) // array.band_rows))
    fetched = array.fetch(bands).result() if fetch else [None] * len(bands)
    for band in bands:
        array.read_band(band, out[band * array.band_rows :][: array.band_rows], fetched[band])
    return out.reshape(array.shape)


def open_array(source, path="", missing="fill", **storage_options):
    [opened] = open_sources(source, storage_options or None)
    return opened.open_array(path, missing)


def read(source, path="", missing="fill", **storage_options):
    return read_all(open_array(source, path, missing, **storage_options))


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert actual.tobytes() == expected.astype(actual.dtype).tobytes()


def flip(path, position, bits=1):
    """In place: ext4 waits for the disk when a file is emptied and written again."""
    data = bytearray(path.read_bytes())
    data[position] ^= bits
    with path.open("r+b") as file:
        file.write(data)


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, {**json.loads(path.read_text(encoding="utf-8")), **changes})


def each_chunk(data, chunks):
    """Each chunk's position and values, padded to full size."""
    grid = [-(-n // c) for n, c in zip(data.shape, chunks, strict=True)]
    for position in itertools.product(*map(range, grid)):
        part = data[tuple(slice(i * c, i * c + c) for i, c in zip(position, chunks, strict=True))]
        chunk = np.full(chunks, b"" if data.dtype.hasobject else 0, data.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        yield position, chunk


def write_v2(path, data, chunks, compressor=None, filters=(), **fields):
    codecs = [*filters, *([compressor] if compressor else [])]
    document = {
        "zarr_format": 2,
        "shape": data.shape,
        "chunks": chunks,
        "dtype": data.dtype.str,
        "order": "C",
        "fill_value": 0,
        "compressor": compressor and compressor.get_config(),
        "filters": [codec.get_config() for codec in filters] or None,
    }
    write_json(path / ".zarray", {**document, **fields})
    for position, chunk in each_chunk(data, chunks):
        for codec in codecs:
            chunk = codec.encode(chunk)
        (path / ".".join(map(str, position))).write_bytes(bytes(chunk))
    return path


def sharding(chunks, codecs=(BYTES,), index_codecs=(BYTES, CRC32C), location="end"):
    settings = {"codecs": codecs, "index_codecs": index_codecs, "index_location": location}
    return {"name": "sharding_indexed", "configuration": {"chunk_shape": chunks, **settings}}


def encode_v3(data, codecs):
    for codec in codecs:
        name, settings = codec["name"], codec.get("configuration", {})
        if name == "transpose":
            data = data.transpose(settings["order"])
        elif name == "bytes":
            data = data.astype(data.dtype.newbyteorder(settings["endian"])).tobytes()
        elif name == "crc32c":
            data += google_crc32c.value(data).to_bytes(4, "little")
        elif name == "sharding_indexed":
            data = _encode_shard(data, settings)
        else:
            # numcodecs 0.12 has no such setting for zstd.
            settings = {k: v for k, v in settings.items() if (k, v) != ("checksum", False)}
            codec = numcodecs.get_codec({"id": name.removeprefix("numcodecs."), **settings})
            data = bytes(codec.encode(data))
    return data


def _encode_shard(data, settings):
    """Chunks of zeros are left out, and the rest lie in reverse order."""
    inner, is_last = settings["chunk_shape"], settings["index_location"] == "end"
    index = np.full((*(n // c for n, c in zip(data.shape, inner, strict=True)), 2), ABSENT, "u8")
    first, body = 0 if is_last else len(encode_v3(index, settings["index_codecs"])), b""
    for position, chunk in reversed(list(each_chunk(data, inner))):
        if chunk.any():
            stored = encode_v3(chunk, settings["codecs"])
            index[position] = first + len(body), len(stored)
            body += stored
    stored = encode_v3(index, settings["index_codecs"])
    return body + stored if is_last else stored + body


def write_v3(path, data, chunks, codecs=(BYTES,), **fields):
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": data.shape,
        "data_type": data.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": False if data.dtype == bool else 0,
        "codecs": codecs,
    }
    write_json(path / "zarr.json", {**document, **fields})
    for position, chunk in each_chunk(data, chunks):
        file = Path(path, "c", *map(str, position))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encode_v3(chunk, codecs))
    return path


def write_group(path, version=2, **arrays):
    """Arrays in chunks of 4 rows."""
    if version == 2:
        write_json(path / ".zgroup", {"zarr_format": 2})
    else:
        write_json(path / "zarr.json", {"zarr_format": 3, "node_type": "group"})
    for name, data in arrays.items():
        if version == 2:
            write_v2(path / name, data, (4, *data.shape[1:]), numcodecs.Zstd())
        else:
            write_v3(path / name, data, (4, *data.shape[1:]), [BYTES, ZSTD])
    return path


def zip_folder(folder, path, method=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, prefix + file.relative_to(folder).as_posix())
    return path


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
