"""Where an array's chunks are stored, and fetching their bytes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastpipe.errors import StoreError
from fastpipe.storage.failures import located
from fastpipe.storage.metadata import ArrayMetadata
from fastpipe.storage.shards import Shards
from fastpipe.storage.stores.base import Store, join, too_long

Position = tuple[int, ...]

_MOST_GAP = 2**14  # unwanted bytes that are cheaper to read than to step over
_MOST_MERGED = 16 * 2**20


class Place(NamedTuple):
    key: str
    start: int = 0
    length: int | None = None  # None for the whole value


class _Request(NamedTuple):
    place: Place
    parts: list[tuple[Position, Place]]


class Chunks:
    """An array's chunks (inner ones, if it has shards), each known by its position in the grid."""

    def __init__(self, store: Store, path: str, metadata: ArrayMetadata) -> None:
        self._store, self._metadata, self._name = store, metadata, join(store.name, path)
        self._prefix = f"{path}/" if path else ""
        self.shards = Shards(store, metadata) if Shards.can_split(metadata.codecs) else None
        self.shape = (self.shards or metadata).chunk_shape
        self.codecs = (self.shards or metadata).codecs
        self.grid = tuple(-(-n // c) for n, c in zip(metadata.shape, self.shape, strict=True))

    def in_band(self, band: int) -> Iterator[Position]:
        if not self.grid:
            return iter([()])
        return itertools.product([band], *map(range, self.grid[1:]))

    def locate(self, position: Position) -> Place | None:
        """None where a shard's index shows that the chunk is absent."""
        if self.shards is None:
            return Place(self._prefix + self._metadata.chunk_key(position))
        key, inner = self._in_shard(position)
        span = self.shards.span(self._prefix + key, inner)
        return span and Place(self._prefix + key, *span)

    def describe(self, position: Position) -> str:
        if self.shards is None:
            return f"array {self._name}, chunk {self._metadata.chunk_key(position)}"
        key, inner = self._in_shard(position)
        return f"array {self._name}, shard {key}, inner chunk {list(inner)}"

    def read(self, place: Place, limit: int) -> memoryview | None:
        if place.length is None:
            return self._store.read(place.key, limit)
        if place.length > limit:
            raise too_long(limit)
        data = self._store.read_range(place.key, place.start, place.length)
        if data is None or len(data) != place.length:
            raise StoreError("the shard is truncated, or has changed since its index was read")
        return data

    def fetch(self, positions: Sequence[Position], limit: int) -> dict[Position, memoryview]:
        """The bytes of those chunks that are present, by as few requests as will do."""

        def locate(position: Position) -> Place | None:
            try:
                place = self.locate(position)
                if place and (place.length or 0) > limit:
                    raise too_long(limit)
            except (OSError, StoreError) as error:
                raise located(error, self.describe(position)) from error
            return place

        def read(request: _Request) -> memoryview | None:
            try:
                return self.read(request.place, request.place.length or limit)
            except (OSError, StoreError) as error:
                raise located(error, self.describe(request.parts[0][0])) from error

        if self.shards is not None:  # so that the indexes of several shards arrive together
            one_each = {self._in_shard(position)[0]: position for position in positions}
            self._store.map(locate, list(one_each.values()))
        requests = _merge([(p, place) for p in positions if (place := locate(p))])
        found = {}
        for request, data in zip(requests, self._store.map(read, requests), strict=True):
            if data is not None:
                for position, place in request.parts:
                    found[position] = data[place.start - request.place.start :][: place.length]
        return found

    def _in_shard(self, position: Position) -> tuple[str, Position]:
        assert self.shards is not None
        outer = tuple(map(int.__floordiv__, position, self.shards.grid))
        return self._metadata.chunk_key(outer), tuple(map(int.__mod__, position, self.shards.grid))


def _merge(wanted: list[tuple[Position, Place]]) -> list[_Request]:
    requests: list[_Request] = []
    for position, place in sorted(wanted, key=lambda item: item[1][:2]):
        if requests and place.length is not None and requests[-1].place.key == place.key:
            (key, start, length), parts = requests[-1]
            end = start + (length or 0)
            merged = max(end, place.start + place.length) - start
            if place.start - end <= _MOST_GAP and merged <= _MOST_MERGED:
                parts.append((position, place))
                requests[-1] = _Request(Place(key, start, merged), parts)
                continue
        requests.append(_Request(place, [(position, place)]))
    return requests
