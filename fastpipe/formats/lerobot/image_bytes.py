"""The stored bytes of the images in a column of the tables."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.tables import FrameTables
from fastpipe.plan import Integers, offsets_of, segment_of
from fastpipe.stores.spill import shared_spill
from fastpipe.support.per_process import PerProcess

_BANDS_IN_A_GROUP, _ROWS_OF_AN_EPISODE = 4, 1024  # a row group within either is read in place
_STEP = 64
_WITHOUT_SPILL = "write the tables with a row group for each episode, or pass decoded_dir="


class ImageBytes:
    """A row group can only be read from its start, so a long one is copied to a temporary file."""

    def __init__(self, tables: FrameTables, column: str) -> None:
        self._tables, self._column, self._spill = tables, column, shared_spill()
        self._offsets: dict[tuple[str, int], Integers] = {}  # by file and row group
        self._lock: PerProcess[threading.Lock] = PerProcess()

    def read_in_place(self, episode: int, rows: Integers) -> Iterator[bytes]:
        """`rows` ascend. An image that is not embedded has no bytes."""
        first, count = int(rows[0]), int(rows[-1] - rows[0]) + 1
        if (cells := self._tables.read(episode, self._column, first, count)) is None:
            raise StoreError("the table has no such column")
        return (_bytes_in(cells[row - first]) for row in rows.tolist())

    def read(self, episode: int, rows: Integers, band_rows: int) -> Iterator[bytes | memoryview]:
        folder, run = self._tables.catalogue.folder, self._tables.locate(episode)
        with self._tables.opened(episode) as (table, _):
            edges, is_there = folder.row_groups(run.key), self._column in table.schema_arrow.names
        groups = segment_of(edges, run.first + rows)
        longest = max(_BANDS_IN_A_GROUP * band_rows, min(run.length, _ROWS_OF_AN_EPISODE))
        if not is_there or (edges[groups + 1] - edges[groups]).max() <= longest:
            yield from self.read_in_place(episode, rows)
            return
        file = folder.find(run.key)
        for group, at in zip(groups.tolist(), run.first + rows - edges[groups], strict=True):
            images = partial(self._whole_group, run.key, group)
            with self._lock.get(threading.Lock):
                if (offsets := self._offsets.get((run.key, group))) is None:
                    offsets = offsets_of(np.fromiter(map(len, images()), np.int64))
                    self._offsets[run.key, group] = offsets
            name = file.store.address(file.key), (file.stamp, file.about, self._column, group)
            span = int(offsets[at]), int(offsets[at + 1] - offsets[at])
            yield self._spill.read(name, int(offsets[-1]), span, images, _WITHOUT_SPILL)

    def _whole_group(self, key: str, group: int) -> Iterator[bytes]:
        with self._tables.catalogue.folder.parquet(key) as file:
            for batch in file.iter_batches(_STEP, [group], [self._column], use_threads=False):
                yield from map(_bytes_in, batch.column(0))


def _bytes_in(cell: Any) -> bytes:
    data = cell.as_py()
    data = data.get("bytes") if isinstance(data, dict) else data
    return data if isinstance(data, bytes) else b""
