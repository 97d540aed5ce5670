"""A chunked array: h5py lists its chunks once, and we read and decode them."""

import copy
import itertools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Fetchable, Storage, Verifiable
from fastpipe.formats.hdf5.filters import encoding_of, own_filters, require_filters, undo_filters
from fastpipe.formats.hdf5.library import LibraryArray
from fastpipe.formats.hdf5.nodes import ArrayNode
from fastpipe.formats.hdf5.tree import TreeEntry
from fastpipe.formats.protocol import Position
from fastpipe.native.chunk_map import ChunkMap, InTable, swapped_width
from fastpipe.plan import Integers
from fastpipe.stores import limits
from fastpipe.stores.base import ByteRange
from fastpipe.stores.failures import located
from fastpipe.support.allocation import DECODED
from fastpipe.support.parallel import settle, then

_MOST_CHUNKS = 2**26  # their table then takes 1.5 GiB
_REQUEST_BYTES = 4 * 2**20


class ChunkedArray(LibraryArray, Fetchable, Verifiable):
    """Where the filters or the type are beyond us, h5py decodes after all."""

    def __init__(
        self, name: str, entry: TreeEntry, node: ArrayNode, as_stored: bool, missing: str
    ) -> None:
        self._file, self._grid = entry.file.stored, node.grid
        self.is_remote = self._file.store.is_remote
        self._chunk_bytes = math.prod(node.chunks) * node.dtype.itemsize
        self._filters = own_filters(node.filters, node.dtype.itemsize) if node.is_plain else None
        self.is_raw = self._filters == ()
        self._listed: Integers | None = None
        self._fill: NDArray[Any] | None = None
        super().__init__(name, entry, node, as_stored, missing)

    def chunk_map(self) -> ChunkMap | None:
        if self._file.path is None or self._file.stamp is None:
            return None
        table = self._table().reshape(-1, 3)  # listing may show that h5py must decode
        if self._filters is None:
            return None
        where = InTable(self._file.path, self._file.stamp, table)
        return ChunkMap(where, self.chunk_shape, self._filters, swapped_width(self._node.dtype))

    def identity(self, band: int) -> str | None:
        # A copy of uncompressed chunks would be no faster to read than they are.
        return None if self._filters == () else super().identity(band)

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        positions = self._positions(int(band))
        if fetched is None:
            fetched = self._read(positions)
        if self._filters is None and (
            self._missing != "raise" or self._table()[band, ..., 1].all()
        ):
            super().read_band(band, out)
            return
        for position in positions:
            sides = zip(position[1:], self.chunk_shape[1:], strict=True)
            part = out[(slice(None), *(slice(at * n, at * n + n) for at, n in sides))]
            self._place(position, fetched, part)

    def read_chunk(self, position: Position, fetched: Any = None) -> NDArray[Any]:
        if self._grid and math.prod(self._grid[1:]) == 1:
            return self.new_band(position[0], fetched)
        out = self.room_for_chunk(position)
        self._place(position, self._read([position]) if fetched is None else fetched, out)
        return out

    def verify(self, band: int) -> Iterator[bool | Exception]:
        for position in self._positions(band):
            try:
                self.read_chunk(position)
                yield bool(self._table()[position][1])
            except (OSError, StoreError) as error:
                yield error

    def fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        if self._listed is not None or not self.is_remote:
            return self._fetch(bands)
        # h5py waits for the network while it lists the chunks, and our caller must not.
        fetched: Future[list[Any]] = Future()
        arguments = (fetched, lambda: self._fetch(bands).result())
        threading.Thread(
            target=settle, args=arguments, name="fastpipe-request", daemon=True
        ).start()
        return fetched

    def _fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        wanted = [self._ranges(self._positions(int(band))) for band in bands]

        def by_band(found: list[memoryview]) -> list[Any]:
            stored = iter(found)
            return [dict(zip(ranges, stored, strict=False)) for ranges in wanted]

        return then(self._file.fetch([span for own in wanted for span in own.values()]), by_band)

    def request_of(self, band: int) -> int:
        return band * self._chunk_bytes * math.prod(self._grid[1:]) // _REQUEST_BYTES

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "ChunkedArray":
        array = copy.copy(self)
        array._file = self._file.with_cache_dir(cache_dir, limit)
        return array

    def storage(self) -> Storage:
        if self._filters is None:
            return super().storage()
        return Storage(encoding_of(self._node.filters))

    def stored_bytes(self, band: int) -> int:
        return int(self._table()[band, ..., 1].sum())

    def _check(self) -> None:
        if math.prod(self._grid) > _MOST_CHUNKS or self._chunk_bytes > limits.CHUNK_BYTES:
            raise StoreError(
                f"its chunks of {self.chunk_shape} are past the limit of {_MOST_CHUNKS:,} chunks, "
                f"or of {limits.CHUNK_BYTES:,} bytes in each: write it again with another shape"
            )
        if self._filters is None:
            require_filters(self._node.filters)

    def _positions(self, band: int) -> list[Position]:
        return list(itertools.product([band], *map(range, self._grid[1:])))

    def _ranges(self, positions: Sequence[Position]) -> dict[Position, ByteRange]:
        """Of those chunks that are present, and that we decode."""
        table = self._table()
        if self._filters is None:
            return {}
        rows = ((position, table[position].tolist()) for position in positions)
        return {position: (start, length) for position, (start, length, _) in rows if length}

    def _read(self, positions: Sequence[Position]) -> dict[Position, memoryview]:
        ranges = self._ranges(positions)
        try:
            return (
                dict(zip(ranges, self._file.read([*ranges.values()]), strict=True))
                if ranges
                else {}
            )
        except (OSError, StoreError) as error:
            raise self._failed(error, positions[0]) from error

    def _place(
        self, position: Position, stored: dict[Position, memoryview], out: NDArray[Any]
    ) -> None:
        """Fill `out` from the chunk's first corner."""
        start, length, skipped = self._table()[position].tolist()
        try:
            if not length and self._missing == "raise":
                raise StoreError('it was never written, and missing="raise"')
            if self._filters is None:
                self._read_with_h5py(self._corner(position), out)
            elif length:
                dtype, room = self._node.dtype, DECODED.take(self._chunk_bytes)
                data = undo_filters(self._filters, skipped, dtype.itemsize, stored[position], room)
                values = np.frombuffer(data, dtype).reshape(self.chunk_shape)
                out[...] = values[tuple(map(slice, out.shape))]
            else:
                out[...] = self._fill_value(position)
        except (OSError, StoreError) as error:
            self._file.store.forget(self._file.key, (start, length))
            raise self._failed(error, position) from error

    def _fill_value(self, absent: Position) -> NDArray[Any]:
        if self._fill is None:
            fill = np.empty([1] * len(absent), self.dtype)
            self._read_with_h5py(self._corner(absent), fill)
            self._fill = fill
        return self._fill

    def _table(self) -> Integers:
        """At each position: the chunk's start, its length or 0, and the filters that it skipped."""
        if self._listed is None:
            try:
                table = self._list_chunks()
                if self._filters is not None and self._is_doubtful(table):
                    require_filters(self._node.filters)
                    self._filters = None
            except (OSError, StoreError) as error:
                raise located(error, f"array {self.name}, its list of chunks") from error
            self._listed = table
        return self._listed

    def _list_chunks(self) -> Integers:
        listed: list[Any] = []
        with self._entry.file.opened(self._entry.path) as array:
            if not hasattr(array.id, "chunk_iter"):
                # Before HDF5 1.10.10 and 1.12.3, a list takes quadratic time. So h5py decodes.
                super()._check()
                self._filters = None
                return np.full((*self._grid, 3), (0, self._chunk_bytes, 0), np.int64)
            array.id.chunk_iter(listed.append)
            places = np.array([(c.byte_offset, c.size, c.filter_mask) for c in listed], np.uint64)
        table = np.zeros((*self._grid, 3), np.int64)
        if listed:
            positions = np.zeros((len(listed), len(self._grid)), np.int64)
            corners = np.array([chunk.chunk_offset for chunk in listed], np.uint64).astype(np.int64)
            positions[:, : corners.shape[1]] = corners
            positions //= self.chunk_shape
            if places[:, :2].max() > self._entry.file.size or positions.min() < 0:
                raise StoreError("it is damaged: a chunk lies beyond the end of the file")
            inside = (positions < self._grid).all(axis=1)
            table[tuple(positions[inside].T)] = places[inside]
        return table

    def _is_doubtful(self, table: Integers) -> bool:
        """Whether there is a sign of either thing that the list does not tell."""
        file, path, stored = self._entry
        assert isinstance(stored, ArrayNode)
        if self._node.filters:
            # A writer may ask HDF5 to store the chunks at the array's edges with no filter.
            is_edge = table[..., 1] > 0
            sides = zip(stored.shape, stored.chunks, strict=True)
            is_edge[tuple(slice(length // side) for length, side in sides)] = False
            if is_edge.any() and (table[is_edge][:, 1:] == (self._chunk_bytes, 0)).all():
                return True
        if file.has_userblock and table.any():
            # Before 1.14.4, HDF5 left the userblock out of the addresses.
            position = tuple(np.argwhere(table[..., 1])[0].tolist())
            with file.opened(path) as array:
                _, expected = array.id.read_direct_chunk(self._corner(position))
            return bool(self._file.read([tuple(table[position][:2].tolist())])[0] != expected)
        return False
