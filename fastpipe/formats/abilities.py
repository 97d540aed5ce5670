"""What a format's arrays may offer beyond reading. Each is optional, and none needs another."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from fastpipe.formats.protocol import StoredArray
from fastpipe.plan import Integers


class Fetchable(ABC):
    """Its stored bytes can be fetched apart from decoding them, so a network keeps no core idle."""

    @abstractmethod
    def fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        """Start fetching each band, with neighbours read together. It never waits on a network."""

    @abstractmethod
    def request_of(self, band: int) -> int:
        """Equal for bands that `fetch` may serve with one request."""

    @abstractmethod
    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> StoredArray:
        """The same array, keeping what it fetches from a network on disk, up to `limit` bytes."""


class FilePerRow(ABC):
    """Each band is one row and one local file. There may be millions, so many are asked at once."""

    @abstractmethod
    def read_files(self, rows: Integers) -> list[Any]:
        """Their bytes. In an array of objects, those are the rows' values."""

    @abstractmethod
    def stamps(self, rows: Integers) -> Integers:
        """For each, four numbers that change with the file, or zeros if it is not found.

        `decoded_dir` joins these to `identity`, which is the same for every band.
        """


class Storage(NamedTuple):
    """How an array is stored, for people to read."""

    encoding: str  # such as "v3 zstd+crc32c"
    shard_shape: tuple[int, ...] | None = None
    is_tuned: bool = True  # False where decoding is left to a general library, with extra copies


class Describable(ABC):
    """`fastpipe inspect` can say how it is stored."""

    @abstractmethod
    def storage(self) -> Storage:
        """Reads nothing."""

    @abstractmethod
    def stored_bytes(self, band: int) -> int:
        """The room that a band takes in the store."""


class Verifiable(ABC):
    """It can report on each of its chunks. Other arrays are verified a whole band at a time."""

    @abstractmethod
    def verify(self, band: int) -> Iterator[bool | Exception]:
        """Decode each chunk of the band, and yield its error, or else whether it is present."""
