"""An array, read in bands of chunks."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError, warn
from fastpipe.formats.abilities import Describable, Fetchable, Storage, Verifiable
from fastpipe.formats.protocol import Position, StoredArray
from fastpipe.formats.zarr.chunks import Chunks, Fetched
from fastpipe.formats.zarr.decoder import ChunkSpec, shared_decoder
from fastpipe.formats.zarr.hierarchy import Hierarchy
from fastpipe.formats.zarr.mapping import identify_band, map_chunks, native_filters
from fastpipe.formats.zarr.metadata import ArrayMetadata, Named
from fastpipe.native import calls
from fastpipe.native.chunk_map import ChunkMap
from fastpipe.stores import limits
from fastpipe.stores.base import Store, join
from fastpipe.stores.cache.disk_cache import DiskCache
from fastpipe.stores.cache.store import CachedStore
from fastpipe.stores.foreign_files import SELF_SIZED_BYTES, refuse_pointer
from fastpipe.stores.local.files import below
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.zip.store import ZipStore
from fastpipe.support.allocation import DECODED
from fastpipe.support.cached import cached_property


class ZarrArray(StoredArray, Fetchable, Describable, Verifiable):
    def __init__(
        self, store: Store, path: str, metadata: ArrayMetadata, missing: str, hierarchy: Hierarchy
    ) -> None:
        """`missing` may also be "lost": every chunk was written, so an absent one is an error."""
        self._hierarchy = hierarchy
        self._store, self._path, self._missing = store, path, missing
        self.name = join(store.name, path)
        self.shape, self.dtype, self.is_remote = metadata.shape, metadata.dtype, store.is_remote
        self.times = metadata.times
        self.masked_value = metadata.fill if metadata.version == 2 and metadata.has_fill else None
        self.chunks = Chunks(store, path, metadata)
        if (count := math.prod(self.chunks.grid[1:])) > limits.CHUNKS_PER_BAND:
            raise StoreError(
                f"a row spans {count:,} chunks; the limit is {limits.CHUNKS_PER_BAND:,}"
            )
        self.band_rows = self._choose_band_rows()
        self._fill = None if missing in ("raise", "lost") else metadata.fill
        nesting = int(bool(self.chunks.shards))
        spec = ChunkSpec(
            self.chunk_shape, self.dtype, metadata.fill, nesting, self._fill is not None
        )
        self.decoder = shared_decoder(self.chunks.codecs, spec)
        self.is_raw = self.decoder.is_plain and not self.decoder.steps
        self._may_be_pointer = not nesting and self.decoder.stored == (SELF_SIZED_BYTES, True)
        self._band_is_chunk = bool(self.shape) and self.chunks.shape[1:] == self.shape[1:]
        self._other_axes = (0,) * (len(self.shape) - 1)
        # Listing a remote array is slow, so it is checked only once a chunk is found absent.
        self._may_be_empty = self.is_remote

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._path, self.metadata, self._missing, self._hierarchy)

    @property
    def metadata(self) -> ArrayMetadata:
        return self.chunks.metadata

    @cached_property
    def _filters(self) -> tuple[str, ...] | None:
        return native_filters(self.chunks.codecs, self.dtype.itemsize)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._hierarchy.attributes(self._path)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (self.band_rows, *self.chunks.shape[1:]) if self.shape else ()

    def read_chunk(self, position: Position, fetched: Fetched | None = None) -> NDArray[Any]:
        if self._band_is_chunk:
            return self.new_band(position[0], fetched)
        out = self.room_for_chunk(position)
        self._read_chunk(position, out, fetched)
        return out

    def read_band(self, band: int, out: NDArray[Any], fetched: Fetched | None = None) -> None:
        if self._band_is_chunk:
            self._read_chunk((int(band), *self._other_axes), out, fetched)
            return
        if fetched is None and self.is_remote:
            [fetched] = self._store.wait(self._fetch([band]))
        for position in self.chunks.in_band(int(band)):
            self._read_chunk(position, self._part(out, position), fetched)

    def fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        return self._store.start(self._fetch(bands))

    async def _fetch(self, bands: Sequence[int]) -> list[Fetched]:
        wanted = [list(self.chunks.in_band(int(band))) for band in bands]
        found = await self.chunks.fetch([p for band in wanted for p in band], self.decoder.stored)
        if found:
            self._may_be_empty = False
        return [{p: found[p] for p in band if p in found} for band in wanted]

    def chunk_map(self) -> ChunkMap | None:
        return map_chunks(self._store, self._path, self.metadata, self.chunks)

    def identity(self, band: int) -> str | None:
        stored = identify_band(self._store, self._path, self.metadata, self.chunks, band)
        return stored and f"{stored} {self._missing}"

    def file_of(self, position: Position) -> str | None:
        if not isinstance(self._store, FolderStore):
            return None
        return below(self._store.local_path, self.chunks.key(position))

    def request_of(self, band: int) -> int:
        return band // self.chunks.shards.grid[0] if self.chunks.shards and self.shape else band

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "ZarrArray":
        if not self.is_remote:
            return self
        # Writing an array again rewrites its metadata, so what was cached before is not used.
        written = self._store.identity(join(self._path, self.metadata.file_name))
        about = self.metadata
        layout = (about.shape, about.chunk_shape, about.dtype.str, [*map(tuple, about.codecs)])
        store = CachedStore(
            self._store,
            DiskCache(cache_dir, limit),
            f"{written} {layout}",
            isinstance(self._store, ZipStore),
        )
        return type(self)(store, self._path, self.metadata, self._missing, self._hierarchy)

    def storage(self) -> Storage:
        shard_shape = self.metadata.chunk_shape if self.chunks.shards else None
        codecs = "+".join(filter(None, map(_codec_label, self.chunks.codecs))) or "raw"
        return Storage(f"v{self.metadata.version} {codecs}", shard_shape, self.decoder.is_tuned)

    def stored_bytes(self, band: int) -> int:
        return sum(map(len, self._store.wait(self._fetch([band]))[0].values()))

    def verify(self, band: int) -> Iterator[bool | Exception]:
        out = np.empty(self.chunks.shape, self.dtype)
        for position in self.chunks.in_band(band):
            try:
                yield self._read_chunk(position, out, None)
            except (OSError, StoreError) as error:
                yield error

    def warn_if_empty(self) -> bool:
        if 0 in self.shape or self._fill is None or not self.chunks.are_all_absent():
            return False
        warn(
            f"the array {self.name} has no chunk at all, so every value reads as its fill value "
            f"({self._fill[()]}). If that is not meant, was it written or copied in full?"
        )
        return True

    def _choose_band_rows(self) -> int:
        return self.chunks.shape[0] if self.shape else 1

    def _part(self, out: NDArray[Any], position: Position) -> NDArray[Any]:
        """The part of a band that one chunk fills."""
        if not position:
            return out.reshape(())
        cuts = [slice(i * n, i * n + n) for i, n in zip(position, self.chunks.shape, strict=True)]
        return out[(slice(None), *cuts[1:])]

    def _read_chunk(self, position: Position, out: NDArray[Any], fetched: Fetched | None) -> bool:
        """Fill `out` from the chunk's first corner, and say whether the chunk is present."""
        stored = self.decoder.stored
        data = self.chunks.read(position, stored) if fetched is None else fetched.get(position)
        try:
            if data is None:
                out[...] = self._absent()
                return False
            if self._may_be_pointer:
                refuse_pointer(data)
            self._decode(data, out)
            return True
        except (OSError, StoreError) as error:
            if self.is_remote and data is not None:
                self._store.wait(self.chunks.forget(position))
            raise self._failed(error, position) from error

    def _decode(self, data: memoryview, out: NDArray[Any]) -> None:
        decoder = self.decoder
        if not decoder.steps:
            copy_corner(decoder.decode(data), out)
            return
        in_place = decoder.is_plain and out.nbytes == decoder.nbytes and out.flags.c_contiguous
        room = out.ravel().view(np.uint8).data if in_place else DECODED.take(decoder.nbytes)
        is_native = self._filters and calls.decode(self._filters, self.dtype.itemsize, data, room)
        data = room if is_native else decoder.to_bytes(data, room)
        if not (in_place and data is room):
            copy_corner(decoder.to_values(data), out)

    def _failed(self, error: OSError | StoreError, position: Position) -> Exception:
        return self._store.wait(self.chunks.failed(error, position))

    def _absent(self) -> NDArray[Any]:
        self._store.check_intact(join(self._path, self.metadata.file_name))
        if self._missing == "lost":
            raise StoreError(
                "it is absent, though to_zarr wrote every chunk. Copy or write the store again, or "
                'pass missing="ignore" to read absent chunks as zeros'
            )
        if self._fill is None:
            raise StoreError('it is absent, and missing="raise"')
        if self._may_be_empty:
            self._may_be_empty = False
            self.warn_if_empty()
        return self._fill


def copy_corner(values: NDArray[Any], out: NDArray[Any]) -> None:
    out[...] = values[tuple(map(slice, out.shape))]


def _codec_label(codec: Named) -> str:
    if codec.name == "bytes":
        return "big-endian" if codec.configuration.get("endian") == "big" else ""
    name = codec.name.removeprefix("numcodecs.").removeprefix("imagecodecs_")
    return f"blosc-{codec.configuration.get('cname', 'lz4')}" if name == "blosc" else name
