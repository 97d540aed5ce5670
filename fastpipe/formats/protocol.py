"""What a format provides: how to know it, what its arrays and episodes are, and how to read a band.

Everything here is read-only, safe on many threads, picklable and safe across a fork. What a
format may add to that is in `abilities.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.native import calls
from fastpipe.native.chunk_map import ChunkMap
from fastpipe.plan import Integers
from fastpipe.stores.access import Access
from fastpipe.stores.base import Store
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.allocation import BAND, STORED, aligned_empty
from fastpipe.support.cached import cached_property
from fastpipe.support.parallel import map_concurrently

Position = tuple[int, ...]  # of a chunk, in its array's grid of chunks
Shapes = dict[str, tuple[int, ...]]
_Answer = TypeVar("_Answer")
# Kept outside the arrays, so that those stay picklable.
_DESCRIBED: "WeakKeyDictionary[StoredArray, calls.Described | None]" = WeakKeyDictionary()


class StoredArray(ABC):
    """An array whose first axis is the row, read in bands: the chunks that share some rows."""

    name: str  # for messages: the store and the path, free of credentials
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # in native byte order; object for variable-length bytes or text
    # Band b holds rows b * band_rows onwards. Saved states record it, so it never changes.
    band_rows: int
    # Where bands differ in length: each one's first row, then shape[0]. band_rows is the longest.
    band_edges: Integers | None = None
    is_remote = False  # reads wait on a network, so many should be in flight
    is_raw = False  # its values are stored as they are, so a cache spares no decoding
    times: np.dtype[Any] | None = None  # the datetime64 or timedelta64 that its int64s stand for
    masked_value: Any = None  # what the format itself says marks a missing value

    @abstractmethod
    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        """Fill all of `out` with the band's first `len(out)` rows, or raise.

        `out` is C-contiguous, of this dtype and row shape, and may hold old data. `fetched` is
        this band's entry from `Fetchable.fetch`; without it, the bytes are read here.
        """

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """The shape of the smallest part that can be decoded by itself."""
        return (self.band_rows, *self.shape[1:]) if self.shape else ()

    @cached_property
    def keyframe_edges(self) -> Integers | None:
        """Of a video: the first row of each group of pictures, then the count of rows."""
        return None

    @property
    def decoding_bytes(self) -> int:
        """What `read_rows` holds at a time: a chunk, or one frame of a video."""
        shape = self.chunk_shape if self.keyframe_edges is None else self.shape[1:]
        return math.prod(shape) * self.dtype.itemsize

    def read_chunk(self, position: Position, fetched: Any = None) -> NDArray[Any]:
        """One chunk in fresh memory, cut at the array's edges. Its first coordinate is its band."""
        return self.new_band(position[0], fetched) if position else self.new_band(0).reshape(())

    def read_rows(
        self, band: int, places: Integers, out: NDArray[Any], targets: Integers, fetched: Any = None
    ) -> None:
        """`out[targets] = the_band[places]`, with no more than a chunk decoded at a time."""
        sides = self.chunk_shape[1:]
        if sides == self.shape[1:] and not self.dtype.hasobject:
            values = self.new_band(band, fetched, BAND.empty)
            wanted = STORED.empty((len(places), *sides), self.dtype)  # free again by now
            out[targets] = values.take(places, 0, wanted, "clip")  # the default mode copies twice
            return
        across = (range(-(-n // side)) for n, side in zip(self.shape[1:], sides, strict=True))
        for position in product(*across):
            cuts = (slice(at * n, at * n + n) for at, n in zip(position, sides, strict=True))
            part = out[(slice(None), *cuts)]
            part[targets] = self.read_chunk((band, *position), fetched)[places]

    def chunk_map(self) -> ChunkMap | None:
        """What the native core needs in order to fill bands by itself, if it can. Asked once."""
        return None

    def described(self) -> calls.Described | None:
        """The native core's record of this array, if the core reads it."""
        if calls.core is None or self.dtype.hasobject:
            return None
        if self not in _DESCRIBED:
            try:
                chunks = self.chunk_map()
            except (OSError, StoreError):  # reading a band in Python explains it
                return None
            layout = self.shape, self.band_rows, self.dtype.itemsize
            _DESCRIBED.setdefault(self, chunks and calls.describe(chunks, *layout))
        return _DESCRIBED[self]

    def identity(self, band: int) -> str | None:
        """Text that changes whenever the band's values may. None keeps it out of `decoded_dir`."""
        return None

    def file_of(self, position: Position) -> str | None:
        """A chunk's local file, where that can be written again with no change to `files_of`."""
        return None

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {}

    @property
    def as_recorded(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The type and row shape by which loader states know it. A release never changes them."""
        return np.dtype(self.dtype), tuple(self.shape[1:])

    @property
    def band_count(self) -> int:
        if self.band_edges is not None:
            return len(self.band_edges) - 1
        return -(-(self.shape or (1,))[0] // self.band_rows)

    def rows_of(self, band: int) -> range:
        if self.band_edges is not None:
            return range(self.band_edges[band], self.band_edges[band + 1])
        first = band * self.band_rows
        return range(first, min(first + self.band_rows, (self.shape or (1,))[0]))

    def new_band(
        self, band: int, fetched: Any = None, empty: Callable[..., NDArray[Any]] = aligned_empty
    ) -> NDArray[Any]:
        """One band, in memory from `empty`. A scalar counts as one row."""
        out = empty((len(self.rows_of(band)), *self.shape[1:]), self.dtype)
        described = self.described() if fetched is None else None
        if not (described and calls.read_band(described, band, out)):
            self.read_band(band, out, fetched)
        return out

    def room_for_chunk(self, position: Position) -> NDArray[Any]:
        sides = zip(position, self.chunk_shape, self.shape, strict=True)
        return np.empty([min(side, end - at * side) for at, side, end in sides], self.dtype)

    def read_all(self) -> NDArray[Any]:
        """For small arrays."""
        bands = [self.new_band(band) for band in range(self.band_count)]
        return (np.concatenate(bands) if bands else np.empty(0, self.dtype)).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<array {self.name}: {self.shape} {self.dtype}>"


class StoredEpisodes(NamedTuple):
    """The episodes that a source itself records."""

    ends: Integers  # exclusive, in the source's own rows
    numbers: Integers | None = None  # ascending; None counts from 0


class Source(ABC):
    """Arrays that share their rows; or a lone array, which then has the path ""."""

    name: str  # for messages, free of credentials
    is_array = False
    is_remote = False
    local_path: str | None = None  # the folder or file that it lies in, with links resolved
    item = 0  # which entry of the user's list it came from

    @abstractmethod
    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """Every array below, by "/"-joined path in natural order; None if even that is unreadable.

        An array that cannot be decoded is still listed. Raises where the store cannot list.
        """

    @abstractmethod
    def open_array(self, path: str, missing: str = "fill") -> StoredArray:
        """Raises at once if the array's metadata, type or codecs cannot be read.

        `missing` says what an absent chunk does: "fill", "raise", or "ignore", which also fills
        where the chunk is known to be lost.
        """

    def has_array(self, path: str) -> bool:
        return path in self.array_shapes()

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {}

    def dimension_names(self, path: str) -> tuple[str | None, ...] | None:
        """An array's axis names, if it has any."""
        return None

    def episodes(self) -> StoredEpisodes | None:
        """What `episodes="auto"` means. None makes the whole source one episode."""
        return None

    def selection(self) -> Integers | None:
        """For a stored selection, (n, 2): each anchor, and that anchor clamped to its episode."""
        return None

    def subsets(self) -> Mapping[str, NDArray[np.bool_]]:
        """Named choices of episodes, such as "train": a flag for each of this source's."""
        return {}

    def check_episodes(self, chosen: Integers, paths: Sequence[str]) -> None:  # noqa: B027
        """Raise if these arrays are known to lack the episodes at these places in `episodes()`."""

    def default_keys(self) -> Any:
        """What `keys=None` means, where the source says so itself. Else None."""
        return "" if self.is_array else None

    def frame_shapes(self) -> Shapes:
        """The arrays that `keys=None` chooses among, by the names that a sample gives them."""
        return {
            # An array whose shape is unreadable might hold frames: opening it says what is wrong.
            path: self.open_array(path).shape if shape is None else shape
            for path, shape in self.array_shapes().items()
        }

    def path_of(self, name: str) -> str | None:
        """The array that a user means by a name, if there is one."""
        return name.strip("/") if self.has_array(name.strip("/")) else None

    def short_name(self, name: str) -> str:
        """The name without what a user may leave out of it."""
        return name

    # What follows serves `open_arrays`, which shows a source as a tree.

    def as_stored(self) -> "Source":
        """The tree that was named, as its own library shows it: not cut into episodes."""
        return self

    def children(self, path: str) -> list[str]:
        """The names of the arrays and groups, empty ones too, directly inside a group."""
        prefix = f"{path}/" if path else ""
        inside = (p[len(prefix) :] for p in self.array_shapes() if p.startswith(prefix))
        return list(dict.fromkeys(p.split("/")[0] for p in inside))

    def has_group(self, path: str) -> bool:
        return bool(self.children(path)) if path else not self.is_array

    def group_attributes(self, path: str) -> Mapping[str, Any]:
        return {} if path else self.attributes

    def files_of(self, path: str) -> list[str]:
        """Local files or folders, present or not, one of which changes with a node's metadata."""
        return [self.local_path] if self.local_path else []

    def __repr__(self) -> str:
        return f"<{'array' if self.is_array else 'group'} {self.name}>"


class Format:
    """Knows its own data by content. Each method gives None for what is another format's.

    One is made for each opening, so that the sources opened together can share what they read.
    """

    def __init__(self, access: Access) -> None:
        self.access = access

    def open_folder(self, store: Store, path: str) -> Sequence[Source] | None:
        return None

    def open_file(self, file: StoredFile, inner: str) -> Sequence[Source] | None:
        """`inner` is a path or a glob inside the file, or ""."""
        return None

    def open_object(self, value: Any) -> Sequence[Source] | None:
        """For an object of the format's own library."""
        return None


def ask_each(sources: Sequence[Source], ask: Callable[[Source], _Answer]) -> list[_Answer]:
    """Remote sources are asked together: in turn, each would cost a round trip."""
    return map_concurrently(ask, sources, any(source.is_remote for source in sources))
