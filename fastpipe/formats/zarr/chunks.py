"""Where an array's chunks are stored, and fetching their bytes."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fastpipe.errors import StoreError
from fastpipe.formats.protocol import Position
from fastpipe.formats.zarr.metadata import ArrayMetadata
from fastpipe.formats.zarr.shards import Shards
from fastpipe.stores.base import ByteRange, Store, join, too_long
from fastpipe.stores.failures import located

Place = tuple[str, ByteRange | None]  # a key, and the part of its value if not the whole


class Chunks:
    """An array's chunks (inner ones, if it has shards), each known by its position in the grid."""

    def __init__(self, store: Store, path: str, metadata: ArrayMetadata) -> None:
        self._store, self._path, self._metadata = store, path, metadata
        self.shards = Shards(store, metadata) if Shards.can_split(metadata.codecs) else None
        self.shape = (self.shards or metadata).chunk_shape
        self.codecs = (self.shards or metadata).codecs
        self.grid = tuple(-(-n // c) for n, c in zip(metadata.shape, self.shape, strict=True))
        self._key_format = join(path.replace("%", "%%"), metadata.key_format)
        first_in_band = metadata.key_format.replace("%d", "0").replace("0", "%d", 1)
        self._band_key_format = join(path.replace("%", "%%"), first_in_band)
        self._other_axes = (0,) * (len(self.grid) - 1)

    def in_band(self, band: int) -> Iterator[Position]:
        if not self.grid:
            return iter([()])
        return itertools.product([band], *map(range, self.grid[1:]))

    def key(self, position: Position) -> str:
        """The key of a chunk, in an array with no shards."""
        return self._key_format % position

    def locate_band(self, band: int) -> Place | None:
        """`locate` for the first chunk of a band, in a fraction of the time."""
        if self.shards is None:
            return self._band_key_format % band, None
        outer, inner = divmod(band, self.shards.grid[0])
        key = self._band_key_format % outer
        span = self.shards.span(key, (inner, *self._other_axes))
        return span and (key, span)

    def locate(self, position: Position) -> Place | None:
        """None where a shard's index shows that the chunk is absent."""
        if self.shards is None:
            return self._key_format % position, None
        outer, inner = self.shards.split(position)
        key = self._key_format % outer
        span = self.shards.span(key, inner)
        return span and (key, span)

    def failed(self, error: OSError | StoreError, position: Position) -> Exception:
        """`error`, with the array and the chunk named."""
        array, key_format = join(self._store.name, self._path), self._metadata.key_format
        if self.shards is None:
            return located(error, f"array {array}, chunk {key_format % position}")
        outer, inner = self.shards.split(position)
        return located(error, f"array {array}, shard {key_format % outer}, chunk {list(inner)}")

    def read(self, place: Place, limit: int) -> memoryview | None:
        key, span = place
        return (
            self._store.read(key, limit)
            if span is None
            else self._read_spans(key, [span], limit)[0]
        )

    def fetch(self, positions: Iterable[Position], limit: int) -> dict[Position, memoryview]:
        """The bytes of those chunks that are present, by as few requests as will do."""
        by_key: dict[Position, list[Position]] = {}
        for position in positions:
            outer = self.shards.split(position)[0] if self.shards else position
            by_key.setdefault(outer, []).append(position)
        found = self._store.map(
            lambda wanted: self._fetch_from_one(wanted, limit), [*by_key.values()]
        )
        return {position: data for part in found for position, data in part.items()}

    def forget(self, position: Position) -> None:
        with suppress(OSError, StoreError):
            if place := self.locate(position):
                self._store.forget(*place)

    def are_all_absent(self) -> bool:
        """False also where the store cannot say."""
        first_name = self._metadata.key_format.split("/")[0]
        pattern = re.compile(re.escape(first_name).replace("%d", r"\d+"))
        try:
            return not any(map(pattern.fullmatch, self._store.children(self._path)))
        except (OSError, StoreError):
            return False

    def _fetch_from_one(self, positions: list[Position], limit: int) -> dict[Position, memoryview]:
        try:
            places = {position: place for position in positions if (place := self.locate(position))}
            if self.shards is None or not places:
                found = {position: self.read(place, limit) for position, place in places.items()}
                return {position: data for position, data in found.items() if data is not None}
            key, spans = next(iter(places.values()))[0], [s for _, s in places.values() if s]
            return dict(zip(places, self._read_spans(key, spans, limit), strict=True))
        except (OSError, StoreError) as error:
            raise self.failed(error, positions[0]) from error

    def _read_spans(self, key: str, spans: list[ByteRange], limit: int) -> list[memoryview]:
        if any(length > limit for _, length in spans):
            raise too_long(limit)
        found = []
        for span, data in zip(spans, self._store.read_ranges(key, spans), strict=True):
            if data is None or len(data) != span[1]:
                self._store.forget(key, span)
                raise StoreError("it is truncated, or has changed while being read")
            found.append(data)
        return found
