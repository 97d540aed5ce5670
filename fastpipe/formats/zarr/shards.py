"""Finding an inner chunk in its shard, with each index read once while its shard is unchanged."""

import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from operator import floordiv, mod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.zarr.decoder import IndexDecoder, axis_order
from fastpipe.formats.zarr.direct import DirectReader
from fastpipe.formats.zarr.metadata import ArrayMetadata, Named
from fastpipe.formats.zarr.shard_layout import ABSENT, parse_layout
from fastpipe.stores.base import END, NO_BYTES, ByteRange, Reply, Store, Wanted

_CACHE_BYTES = 64 * 2**20  # four million inner chunks, over all arrays
_ENTRY_BYTES = 512  # Python's share of an entry


class ShardIndex(NamedTuple):
    table: NDArray[np.uint64] | None  # None for an absent shard
    about: Reply  # the shard's size and stamp when this was read

    def span(self, position: tuple[int, ...]) -> ByteRange | None:
        """The start and length of an inner chunk, or None if it or its shard is absent."""
        if self.table is None:
            return None
        start, length = self.table[position].tolist()
        return None if start == ABSENT else (start, length)


class _IndexEntry:
    __slots__ = ("index", "lock", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.index: ShardIndex | None = None
        self.lock, self.nbytes = threading.Lock(), nbytes + _ENTRY_BYTES


class _IndexCache:
    """One for the process, so that ten thousand arrays hold no more than one does."""

    def __init__(self) -> None:
        # Owners that are gone. The garbage collector adds to this, so it can take no lock.
        self.retired: list[int] = []
        self.clear()

    def clear(self) -> None:
        self._entries: OrderedDict[tuple[int, str], _IndexEntry] = OrderedDict()
        self._lock, self._held = threading.Lock(), 0

    def entry(self, name: tuple[int, str], nbytes: int) -> _IndexEntry:
        with self._lock:
            if entry := self._entries.get(name):
                self._entries.move_to_end(name)
                return entry
            if self.retired:
                gone = {self.retired.pop() for _ in range(len(self.retired))}
                for old in [old for old in self._entries if old[0] in gone]:
                    self._held -= self._entries.pop(old).nbytes
            entry = self._entries[name] = _IndexEntry(nbytes)
            self._held += entry.nbytes
            while self._held > _CACHE_BYTES and len(self._entries) > 1:
                self._held -= self._entries.popitem(last=False)[1].nbytes
            return entry


_CACHE = _IndexCache()
_OWNERS = itertools.count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_CACHE.clear)  # another thread may have held a lock


class Shards:
    """The shards of one array. Shapes and positions are in the array's own axis order."""

    def __init__(self, store: Store, metadata: ArrayMetadata) -> None:
        self._store, self._owner, self._has_entries = store, next(_OWNERS), False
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
        entry = _CACHE.entry((self._owner, key), self._decoder.nbytes)
        if (index := entry.index) is None:
            # Remote reads take turns on one thread, and local ones run on many.
            async with self._store.lock("index", key):
                with entry.lock:
                    index = entry.index = entry.index or await self._read_index(key)
        return index

    def forget(self, key: str, index: ShardIndex) -> None:
        entry = _CACHE.entry((self._owner, key), self._decoder.nbytes)
        if entry.index is index:  # else another reader has seen to it
            entry.index = None
            self._store.forget(key, self._index_span)

    def read_directly(
        self, direct: DirectReader, key: str, position: tuple[int, ...], out: memoryview
    ) -> bool:
        """Declines, as `direct` does, if the shard has changed since its index was read."""
        entry, wait = _CACHE.entry((self._owner, key), self._decoder.nbytes), self._store.wait
        index = entry.index or wait(self.index(key))
        span = index.span(position)
        if span is None or not direct.read(out, key, span):
            return False
        return wait(self._store.stamp(key)) == index.about.stamp

    async def _read_index(self, key: str) -> ShardIndex:
        if not self._has_entries:
            self._has_entries = True
            weakref.finalize(self, _CACHE.retired.append, self._owner)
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
