"""Finding an inner chunk in its shard, with each index read once while its shard is unchanged."""

import itertools
from collections.abc import Sequence
from operator import floordiv, mod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.zarr.decoder import IndexDecoder, axis_order
from fastpipe.formats.zarr.metadata import ArrayMetadata, Named
from fastpipe.formats.zarr.shard_layout import ABSENT, parse_layout
from fastpipe.stores.base import END, NO_BYTES, ByteRange, Reply, Store, Wanted
from fastpipe.support.lru import LeastRecentlyUsed


class ShardIndex(NamedTuple):
    table: NDArray[np.uint64] | None  # None for an absent shard
    about: Reply  # the shard's size and stamp when this was read

    def span(self, position: tuple[int, ...]) -> ByteRange | None:
        """The start and length of an inner chunk, or None if it or its shard is absent."""
        if self.table is None:
            return None
        start, length = self.table[position].tolist()
        return None if start == ABSENT else (start, length)


# One for the process, so that ten thousand arrays hold no more than one does. It has room for
# four million inner chunks.
_INDEXES = LeastRecentlyUsed[ShardIndex](64 * 2**20)
_OWNERS = itertools.count()


class Shards:
    """The shards of one array. Shapes and positions are in the array's own axis order."""

    def __init__(self, store: Store, metadata: ArrayMetadata) -> None:
        self._store, self._owner = store, next(_OWNERS)
        *transposes, sharding = metadata.codecs
        order = tuple(range(len(metadata.shape)))
        for codec in transposes:
            order = tuple(order[axis] for axis in axis_order(codec.configuration, len(order)))
        self._axes = [order.index(axis) for axis in range(len(order))]
        shape = tuple(metadata.chunk_shape[axis] for axis in order)
        self.layout = layout = parse_layout(sharding.configuration, shape)  # in the stored order
        self._decoder = IndexDecoder(layout, 1)
        self._index_span = (END if layout.index_is_last else 0, self._decoder.nbytes)
        self.chunk_shape = tuple(layout.chunk_shape[axis] for axis in self._axes)
        self.grid = tuple(layout.grid[axis] for axis in self._axes)
        # To transpose a shard is to transpose each of its chunks, and its grid.
        self.codecs = (*transposes, *layout.codecs)

    @staticmethod
    def can_split(codecs: Sequence[Named]) -> bool:
        """Whether the stored values are shards whose inner chunks can be read one by one."""
        names = [codec.name for codec in codecs]
        return names[-1:] == ["sharding_indexed"] and set(names[:-1]) <= {"transpose"}

    def split(self, position: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The position of a chunk's shard, and the chunk's position within it."""
        return tuple(map(floordiv, position, self.grid)), tuple(map(mod, position, self.grid))

    async def index(self, key: str) -> ShardIndex:
        name = self._owner, key
        entry = _INDEXES.entry(name)
        if (index := entry.value) is None:
            # Remote reads take turns on one thread, and local ones run on many.
            async with self._store.lock("index", key):
                with entry.lock:
                    index = entry.value or await self._read_index(key)
                    _INDEXES.fill(name, entry, index, self._decoder.nbytes)
        return index

    def forget(self, key: str, index: ShardIndex) -> None:
        entry = _INDEXES.entry((self._owner, key))
        if entry.value is index:  # else another reader has seen to it
            entry.value = None
            self._store.forget(key, self._index_span)

    async def _read_index(self, key: str) -> ShardIndex:
        reply = await self._store.get(key, Wanted(*self._index_span))
        if reply is None:
            return ShardIndex(None, Reply(NO_BYTES))
        try:
            size = reply.size if self.layout.index_is_last else None
            table = self._decoder.decode(reply.data, size)
        except StoreError:
            self._store.forget(key, self._index_span)
            raise
        about = reply._replace(data=NO_BYTES)
        return ShardIndex(table.transpose(*self._axes, len(self._axes)), about)
