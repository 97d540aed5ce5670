"""Uncompressed rows that lie one after another in a file, and so can be cut into any bands."""

import copy
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Describable, Fetchable, Storage
from fastpipe.formats.protocol import Position, StoredArray
from fastpipe.native.chunk_map import ChunkMap, InRows, swapped_width
from fastpipe.plan import Integers
from fastpipe.stores.base import ByteRange
from fastpipe.stores.failures import located
from fastpipe.stores.stored_file import StoredFile

# Saved loader states record the length of bands, so these never change.
_BAND_BYTES = 4096  # a disk reads no less
_REMOTE_BAND_BYTES = 256 * 1024

_REQUEST_BYTES = 4 * 2**20
_LARGE_BAND_BYTES, _SLAB_BYTES = 2 * 2**20, 256 * 1024


class ContiguousArray(StoredArray, Fetchable, Describable):
    is_raw = True
    order: Literal["C", "F"] = "C"  # of the cells in a row

    def __init__(
        self, name: str, file: StoredFile, start: int, shape: tuple[int, ...], stored: np.dtype[Any]
    ) -> None:
        """`stored` is the type in the file's byte order, and `start` the offset of row 0."""
        self.name, self.shape, self.dtype = name, shape, stored.newbyteorder("=")
        self._file, self._start, self._stored = file, start, stored
        self.is_remote = file.store.is_remote
        self._row_bytes = math.prod(shape[1:]) * stored.itemsize
        band_bytes = _REMOTE_BAND_BYTES if self.is_remote else _BAND_BYTES
        self.band_rows = max(1, band_bytes // max(1, self._row_bytes))

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """A large band is cut into slabs of consecutive cells, so that a patch reads little."""
        if self.band_rows * self._row_bytes <= _LARGE_BAND_BYTES:
            return super().chunk_shape
        sides, left = list(self.shape[1:]), _SLAB_BYTES // (self.band_rows * self.dtype.itemsize)
        for axis in range(len(sides))[:: -1 if self.order == "C" else 1]:
            sides[axis], left = max(1, min(sides[axis], left)), left // sides[axis]
        return (self.band_rows, *sides)

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        self._fill(int(band) * self.band_rows, 0, out, fetched)

    def read_from(self, row: int, out: NDArray[Any]) -> None:
        """Fills `out` with the rows from `row` on, through any number of bands."""
        self._fill(row, 0, out, None)

    def read_rows(
        self, band: int, places: Integers, out: NDArray[Any], targets: Integers, fetched: Any = None
    ) -> None:
        out[targets] = self.new_band(band, fetched)[places]

    def read_chunk(self, position: Position, fetched: Any = None) -> NDArray[Any]:
        if (sides := self.chunk_shape[1:]) == self.shape[1:]:
            return super().read_chunk(position, fetched)
        corner, out = tuple(np.multiply(position[1:], sides)), self.room_for_chunk(position)
        cell = np.ravel_multi_index(corner, self.shape[1:], order=self.order)
        self._fill(position[0] * self.band_rows, int(cell), out, None)
        return out

    def chunk_map(self) -> ChunkMap | None:
        if self._file.path is None or self._file.stamp is None:
            return None
        where = InRows(self._file.path, self._file.stamp, self._start)
        return ChunkMap(where, super().chunk_shape, swap=swapped_width(self._stored))

    def fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        return self._file.fetch(list(map(self._range_of, bands)))

    def request_of(self, band: int) -> int:
        return band * self.band_rows * self._row_bytes // _REQUEST_BYTES

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "ContiguousArray":
        array = copy.copy(self)
        array._file = self._file.with_cache_dir(cache_dir, limit)
        return array

    def storage(self) -> Storage:
        return Storage("raw" if self._stored.isnative else "raw, byte-swapped")

    def stored_bytes(self, band: int) -> int:
        return self._range_of(band)[1]

    def _range_of(self, band: int) -> ByteRange:
        rows = self.rows_of(band)
        return self._start + rows.start * self._row_bytes, len(rows) * self._row_bytes

    def _fill(self, row: int, cell: int, out: NDArray[Any], fetched: Any) -> None:
        """`cell` is the first that is wanted of each row."""
        if not out.size:
            return
        try:
            self._read(row, cell, out, fetched)
        except (OSError, StoreError) as error:
            raise located(error, f"array {self.name}, row {row}") from error
        if not self._stored.isnative:
            out.byteswap(inplace=True)

    def _read(self, row: int, cell: int, out: NDArray[Any], fetched: Any) -> None:
        room = out.reshape(-1).view(np.uint8).data
        if fetched is None:
            start = self._start + row * self._row_bytes + cell * self.dtype.itemsize
            self._file.read_into(room, start)
        else:
            room[:] = fetched[: len(room)]
