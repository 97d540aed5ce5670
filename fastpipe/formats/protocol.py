"""What the rest of the package sees of storage.

Everything here is read-only, safe on many threads, picklable and safe across a fork.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class Layout(NamedTuple):
    """How an array is stored, for people to read."""

    version: int
    chunk_shape: tuple[int, ...]
    shard_shape: tuple[int, ...] | None
    codecs: tuple[str, ...]
    is_tuned: bool  # False where a codec is left to numcodecs or zarr-python, with extra copies


class StoredArray(Protocol):
    """An array, read in bands. A band is the chunks (inner ones, if sharded) that share rows."""

    name: str  # for messages: the store and the path, free of credentials
    shape: tuple[int, ...]
    dtype: Any  # a numpy dtype in native byte order; object for variable-length bytes or text
    band_rows: int  # band b holds rows b * band_rows onwards; may exceed shape[0]
    is_remote: bool  # reads wait on a network, so many should be in flight

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        """Fill all of `out` with the band's first `len(out)` rows, or raise.

        `out` is C-contiguous, of this dtype and row shape, and may hold old data. `fetched` is
        this band's entry from `fetch`; without it, the bytes are read here.
        """

    def fetch(self, bands: Sequence[int]) -> list[Any]:
        """The stored bytes of each band, not decoded, with neighbours in a shard read together."""

    def request_of(self, band: int) -> int:
        """Equal for bands that `fetch` may serve with one request (those of one shard)."""

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "StoredArray":
        """The same array, keeping what it fetches from a network on disk, up to `limit` bytes."""

    def layout(self) -> Layout:
        """Reads nothing."""

    def size_of(self, fetched: Any) -> int:
        """The count of stored bytes in one entry from `fetch`."""

    def verify(self, band: int) -> Iterator[bool | Exception]:
        """Decode each chunk of the band, and yield its error, or else whether it is present."""


class Source(Protocol):
    """A group, or a lone array, whose one array then has the path ""."""

    name: str  # for messages, free of credentials
    is_array: bool
    local_path: str | None  # the folder or zip that it lies in, with links resolved

    @property
    def attributes(self) -> Mapping[str, Any]:
        """Read when first asked for."""

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """Every array below, by "/"-joined path in natural order; None if even that is unreadable.

        An array that cannot be decoded is still listed. Raises where the store cannot list.
        """

    def dimension_names(self, path: str) -> tuple[str | None, ...] | None:
        """An array's axis names, from Zarr v3 or xarray, if it has any."""

    def has_array(self, path: str) -> bool:
        """Needs no listing."""

    def has_group(self, path: str) -> bool:
        """Needs no listing."""

    def has_stray_data(self, path: str) -> bool:
        """Whether a local folder has chunks, but no metadata."""

    def open_array(self, path: str, missing: str = "fill") -> StoredArray:
        """Raises at once if the array's metadata, type or codecs cannot be read.

        `missing` is "fill", "raise", or "warn", which fills and says so once.
        """
