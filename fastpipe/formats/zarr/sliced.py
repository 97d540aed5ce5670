"""Arrays of huge uncompressed chunks, read a slice at a time so that any budget holds them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.step import Size
from fastpipe.formats.protocol import Position
from fastpipe.formats.zarr.array import ZarrArray, copy_corner
from fastpipe.formats.zarr.chunks import Fetched
from fastpipe.formats.zarr.metadata import ArrayMetadata
from fastpipe.native.chunk_map import ChunkMap
from fastpipe.stores.base import ABOUT, ByteRange, Store, Wanted
from fastpipe.stores.local.folder import FolderStore

# Saved loader states record the length of bands, so these never change.
_SLICED_ABOVE_BYTES = 8 * 2**20
_SLICE_BYTES = 2**20


def should_slice(metadata: ArrayMetadata) -> bool:
    chunk_bytes = math.prod(metadata.chunk_shape) * metadata.dtype.itemsize
    is_raw = [codec.name for codec in metadata.codecs] == ["bytes"]
    return is_raw and chunk_bytes > _SLICED_ABOVE_BYTES and metadata.chunk_shape[:1] > (1,)


class SlicedArray(ZarrArray):
    """A band is a run of rows, which may lie across the edge between two chunks."""

    def __init__(self, store: Store, path: str, metadata: ArrayMetadata, *rest: Any) -> None:
        super().__init__(store, path, metadata, *rest)
        is_big = metadata.codecs[0].configuration.get("endian") == "big"
        self._stored_dtype = self.dtype.newbyteorder(">" if is_big else "<")
        self._row_bytes = math.prod(self.chunks.shape[1:]) * self.dtype.itemsize
        self._of_right_length: set[Position] = set()

    def chunk_map(self) -> ChunkMap | None:
        # The core would check a zip's entry in one piece.
        return super().chunk_map() if isinstance(self._store, FolderStore) else None

    def file_of(self, position: Position) -> str | None:
        return super().file_of(
            (position[0] * self.band_rows // self.chunks.shape[0], *position[1:])
        )

    def _read_chunk(self, position: Position, out: NDArray[Any], fetched: Fetched | None) -> bool:
        for stored, rows, span in self._slices([position]):
            if (found := fetched) is None:
                found = self._store.wait(self._fetch_slice(stored, span))
            try:
                if (data := found.get(stored)) is None:
                    out[rows] = self._absent()
                else:
                    values = np.frombuffer(data, self._stored_dtype)
                    copy_corner(values.reshape(-1, *self.chunks.shape[1:]), out[rows])
            except (OSError, StoreError) as error:
                raise self._failed(error, stored) from error
        return data is not None

    async def _fetch(self, bands: Sequence[int]) -> list[Fetched]:
        async def fetch_band(band: int) -> Fetched:
            slices = list(self._slices(self.chunks.in_band(int(band))))
            found = await self._store.each(lambda cut: self._fetch_slice(cut[0], cut[2]), slices)
            return {position: data for part in found for position, data in part.items()}

        return await self._store.each(fetch_band, bands)

    def verify(self, band: int) -> Iterator[bool | Exception]:
        for position, _, span in self._slices(self.chunks.in_band(band)):
            try:
                found: bool | Exception = self._store.wait(self._read(position, span)) is not None
                if not found:
                    self._absent()
            except (OSError, StoreError) as error:
                found = self._failed(error, position)
            if span[0] == 0 or isinstance(found, Exception):  # a sound chunk counts once
                yield found

    def _choose_band_rows(self) -> int:
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        padded_bytes = math.prod(self.chunks.shape[1:]) * self.dtype.itemsize
        return max(1, _SLICE_BYTES // max(row_bytes, padded_bytes))

    def _slices(self, parts: Iterable[Position]) -> Iterator[tuple[Position, slice, ByteRange]]:
        """Each stored chunk under these parts of a band, with the band's rows and its own bytes."""
        chunk_rows = self.chunks.shape[0]
        for band, *across in parts:
            first, end = (rows := self.rows_of(band)).start, rows.stop
            for number in range(first // chunk_rows, -(-end // chunk_rows)):
                top = number * chunk_rows
                start, stop = max(first, top), min(end, top + chunk_rows)
                span = ((start - top) * self._row_bytes, (stop - start) * self._row_bytes)
                yield (number, *across), slice(start - first, stop - first), span

    async def _fetch_slice(self, position: Position, span: ByteRange) -> Fetched:
        try:
            data = await self._read(position, span)
        except (OSError, StoreError) as error:
            raise await self.chunks.failed(error, position) from error
        return {} if data is None else {position: data}

    async def _read(self, position: Position, span: ByteRange) -> memoryview | None:
        reply = await self.chunks.get(position, Wanted(*span))
        if reply is None:
            return None
        size = reply.size
        if size is None and position not in self._of_right_length:
            about = await self.chunks.get(position, ABOUT)
            size = about.size if about else None
        try:
            if size is not None:
                Size(self.chunks.shape[0] * self._row_bytes, True).check(size)
            if len(reply.data) != span[1]:
                raise StoreError("it is truncated, or has changed while being read")
        except StoreError:
            self._store.forget(self.chunks.key(position), span)
            raise
        self._of_right_length.add(position)
        return reply.data
