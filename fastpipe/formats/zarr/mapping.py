"""Describes a local Zarr array to the native core, and names what its bands depend on."""

import itertools
import math
import os
from collections.abc import Sequence

import numpy as np
from zlib_ng import zlib_ng

from fastpipe.formats.zarr.chunks import Chunks
from fastpipe.formats.zarr.metadata import ArrayMetadata, Named
from fastpipe.formats.zarr.registry import short_name
from fastpipe.native.chunk_map import FILTERS, ChunkMap, InFiles, InShards, InTable, swapped_width
from fastpipe.stores.base import Store, join
from fastpipe.stores.foreign_files import SELF_SIZED_BYTES
from fastpipe.stores.local.files import below
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.local.stamps import Stamp
from fastpipe.stores.zip.store import ZipStore


def map_chunks(store: Store, path: str, metadata: ArrayMetadata, chunks: Chunks) -> ChunkMap | None:
    if not chunks.grid or 0 in chunks.grid:
        return None
    filters = native_filters(chunks.codecs, metadata.dtype.itemsize)
    chunk_bytes = math.prod(chunks.shape) * metadata.dtype.itemsize
    if filters is None or (not filters and not chunks.shards and chunk_bytes == SELF_SIZED_BYTES):
        return None
    where: InFiles | InShards | InTable | None = None
    if isinstance(store, FolderStore):
        where = _in_folder(below(store.local_path, path), metadata, chunks)
    elif isinstance(store, ZipStore) and chunks.shards is None:
        where = _in_zip(store, chunks)
    is_big = chunks.codecs[0].configuration.get("endian") == "big"
    stored = metadata.dtype.newbyteorder(">" if is_big else "<")
    return where and ChunkMap(where, chunks.shape, filters, swapped_width(stored))


def identify_band(
    store: Store, path: str, metadata: ArrayMetadata, chunks: Chunks, band: int
) -> str | None:
    """See `StoredArray.identity`. A remote band has none, since that would cost a request."""
    if store.local_path is None or [codec.name for codec in chunks.codecs] == ["bytes"]:
        return None
    positions = map(chunks.shards.split, chunks.in_band(band)) if chunks.shards else None
    outer = dict.fromkeys(p[0] for p in positions) if positions else chunks.in_band(band)
    keys = [join(path, metadata.key_format % position) for position in outer]
    files = (
        [below(store.local_path, key) for key in keys]
        if isinstance(store, FolderStore)
        else [store.local_path]
    )
    try:
        stamps = [Stamp.of(file).version for file in files]
    except OSError:  # an absent chunk is no work to decode, and may have to be reported
        return None
    return f"{files[0]} {keys[0]} {stamps} {metadata.chunk_shape} {metadata.codecs} {metadata.fill}"


def native_filters(codecs: Sequence[Named], item_bytes: int) -> tuple[str, ...] | None:
    """The filters after the "bytes" codec, if the native core can undo them all."""
    if codecs[0].name != "bytes":
        return None
    codecs = codecs[1:]
    names = tuple(map(short_name, codecs))
    for name, codec in zip(names, codecs, strict=True):
        if (
            name not in FILTERS
            or name == "lzf"  # HDF5's, which no Zarr codec of that name need match
            or (
                name == "shuffle"
                and (
                    codec.configuration.get("elementsize", 4) != item_bytes
                    or codec is not codecs[0]
                )
            )
            or codec.configuration.get("location", "end") != "end"
        ):
            return None
    return names


def _in_folder(folder: str, metadata: ArrayMetadata, chunks: Chunks) -> InFiles | InShards | None:
    before, _, after = metadata.key_format.partition("%d")
    sides = zip(metadata.shape[1:], metadata.chunk_shape[1:], strict=True)
    across = itertools.product(*(range(-(-length // side)) for length, side in sides))
    named = InFiles(os.path.join(folder, before), tuple(after % position for position in across))
    if chunks.shards is None:
        return named
    index = chunks.shards.layout.index_codecs
    if [codec.name for codec in index] != ["bytes", "crc32c"] or native_filters(index, 8) is None:
        return None
    if index[0].configuration.get("endian") == "big":
        return None
    return InShards(*named, chunks.shards.grid, chunks.shards.layout.index_is_last)


def _in_zip(store: ZipStore, chunks: Chunks) -> InTable | None:
    entries, path = store.directory.entries, store.local_path
    if path is None or not os.path.isfile(path) or math.prod(chunks.grid) > 4 * len(entries):
        return None
    positions = itertools.product(*map(range, chunks.grid))
    table = [
        (entry.offset, entry.size, zlib_ng.crc32(entry.name) >> 1 << 32 | entry.crc)
        if entry and not entry.method and entry.stored == entry.size < 2**62
        else (0, 0, 0)
        for entry in map(entries.get, map(chunks.key, positions))
    ]
    return InTable(path, Stamp.of(path), np.array(table, np.int64), is_zip=True)
