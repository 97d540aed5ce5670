"""Where an array's chunks are stored, and fetching their bytes."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.step import Size
from fastpipe.formats.protocol import Position
from fastpipe.formats.zarr.metadata import ArrayMetadata
from fastpipe.formats.zarr.shards import Shards
from fastpipe.stores.base import ByteRange, Reply, Store, Wanted, join, too_long
from fastpipe.stores.failures import located
from fastpipe.stores.foreign_files import POINTER_BYTES, refuse_pointer
from fastpipe.stores.local.files import below
from fastpipe.stores.local.folder import FolderStore

Fetched = dict[Position, memoryview]  # chunks, less the absent ones

_SHARD_TRIES = 4


class Chunks:
    """An array's chunks (inner ones, if it has shards), each known by its position in the grid."""

    def __init__(self, store: Store, path: str, metadata: ArrayMetadata) -> None:
        self._store, self._path = store, path
        self.shards = Shards(store, metadata) if Shards.can_split(metadata.codecs) else None
        self.shape = (self.shards or metadata).chunk_shape
        self.codecs = (self.shards or metadata).codecs
        self.grid = tuple(-(-n // c) for n, c in zip(metadata.shape, self.shape, strict=True))
        self._name_keys_by(metadata)

    def in_band(self, band: int) -> Iterator[Position]:
        if not self.grid:
            return iter([()])
        return itertools.product([band], *map(range, self.grid[1:]))

    def key(self, position: Position) -> str:
        """The key of a chunk, or of its shard."""
        return self._key_format % (self.shards.split(position)[0] if self.shards else position)

    def read(self, position: Position, size: Size) -> memoryview | None:
        """A chunk's bytes, valid until this thread's next call. None if it is absent."""
        store = self._store
        if self.shards or self.metadata.may_be_nested or not isinstance(store, FolderStore):
            return store.wait(self._fetch_neighbours([position], size)).get(position)
        try:
            return store.borrow(self._key_format % position, size.most)
        except (OSError, StoreError) as error:
            raise store.wait(self.failed(error, position)) from error

    async def fetch(self, positions: Iterable[Position], size: Size) -> Fetched:
        """The bytes of those chunks that are present, by as few requests as will do."""
        by_key: dict[str, list[Position]] = {}
        for position in positions:
            by_key.setdefault(self.key(position), []).append(position)
        found = await self._store.each(
            lambda wanted: self._fetch_neighbours(wanted, size), [*by_key.values()]
        )
        return {position: data for part in found for position, data in part.items()}

    async def _fetch_neighbours(self, positions: list[Position], size: Size) -> Fetched:
        """`fetch` for chunks that have one key."""
        try:
            if self.shards is not None:
                return await self._from_shard(self.shards, positions, size)
            reply = await self.get(positions[0], Wanted(None, size.most))
            return {} if reply is None else {positions[0]: reply.data}
        except (OSError, StoreError) as error:
            raise await self.failed(error, positions[0]) from error

    async def get(self, position: Position, wanted: Wanted) -> Reply | None:
        """Bytes of an unsharded chunk. Its key is tried with "/" too, if that may be right."""
        metadata = self.metadata
        reply = await self._store.get(self._key_format % position, wanted)
        if reply is None and metadata.may_be_nested:
            metadata = metadata.nested()
            with suppress(NotADirectoryError):
                key = join(self._path, metadata.key_format % position)
                reply = await self._store.get(key, wanted)
        if reply is not None and self.metadata.may_be_nested:
            self._name_keys_by(metadata._replace(may_be_nested=False))
        return reply

    async def failed(self, error: OSError | StoreError, position: Position) -> Exception:
        """`error`, with the array and the chunk named."""
        if isinstance(error, StoreError):
            error = await self._pointer_at(position) or error
        array, key_format = join(self._store.name, self._path), self.metadata.key_format
        if self.shards is None:
            return located(error, f"array {array}, chunk {key_format % position}")
        outer, inner = self.shards.split(position)
        return located(error, f"array {array}, shard {key_format % outer}, chunk {list(inner)}")

    async def forget(self, position: Position) -> None:
        """Drop what has been kept of a chunk that would not decode."""
        key = self.key(position)
        if self.shards is None:
            self._store.forget(key, None)
            return
        with suppress(OSError, StoreError):
            index = await self.shards.index(key)
            self._store.forget(key, index.span(self.shards.split(position)[1]))
            self.shards.forget(key, index)

    def are_all_absent(self) -> bool:
        """False also where the store cannot say."""
        if isinstance(self._store, FolderStore):  # listing costs more, the more chunks there are
            first = self._key_format % ((0,) * len(self.grid))
            if os.access(below(self._store.local_path, first), os.F_OK):
                return False
        first_name = re.escape(self.metadata.key_format.split("/")[0]).replace("%d", r"\d+")
        pattern = re.compile(first_name + (r"|(\d+)" if self.metadata.may_be_nested else ""))
        try:
            found = next(
                filter(None, map(pattern.fullmatch, self._store.children(self._path))), None
            )
        except (OSError, StoreError):
            return False
        if found and found.lastindex:  # so that the native core learns of it too
            with suppress(OSError, StoreError):
                if any(self._store.children(join(self._path, found[0]))):
                    self._name_keys_by(self.metadata.nested())
        return found is None

    def _name_keys_by(self, metadata: ArrayMetadata) -> None:
        self._key_format = join(self._path.replace("%", "%%"), metadata.key_format)
        self.metadata = metadata

    async def _pointer_at(self, position: Position) -> StoreError | None:
        try:
            head = await self._store.get(self.key(position), Wanted(0, POINTER_BYTES))
        except (OSError, StoreError):
            return None
        self._store.forget(self.key(position), (0, POINTER_BYTES))
        try:
            refuse_pointer(head.data if head else b"")
        except StoreError as pointer:
            return pointer
        return None

    async def _from_shard(self, shards: Shards, positions: list[Position], size: Size) -> Fetched:
        """Reads the index again if the shard has changed, since an append moves its chunks."""
        key, inner = self.key(positions[0]), [shards.split(p)[1] for p in positions]
        index = await shards.index(key)
        for attempt in range(_SHARD_TRIES):
            places = list(map(index.span, inner))
            spans = {p: span for p, span in zip(positions, places, strict=True) if span}
            if any(length > size.most for _, length in spans.values()):
                raise too_long(size.most)
            replies = await self._store.get_ranges(key, [*spans.values()])
            likeness = {reply is not None and index.about.is_like(reply) for reply in replies}
            # Without stamps, compressed chunks are trusted: from a stale index, none decodes.
            if likeness <= {True} or (False not in likeness and not size.is_exact):
                return self._whole(key, spans, replies)
            for span in spans.values():
                self._store.forget(key, span)
            shards.forget(key, index)
            index = await shards.index(key)
            # Bytes that were fetched between two readings of the same index are right too.
            if (attempt or False not in likeness) and places == list(map(index.span, inner)):
                return self._whole(key, spans, replies)
            if index.table is None:
                break
        raise _changing()

    def _whole(
        self, key: str, spans: dict[Position, ByteRange], replies: list[Reply | None]
    ) -> Fetched:
        found = {}
        for (position, span), reply in zip(spans.items(), replies, strict=True):
            if reply is None or len(reply.data) != span[1]:
                self._store.forget(key, span)
                raise _changing()
            found[position] = reply.data
        return found


def _changing() -> StoreError:
    return StoreError("it is truncated, or has changed while being read")
