"""An array that is indexed like zarr's and h5py's, out of the process's cache of decoded chunks."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastpipe.formats.arrays.large_reads import is_large, read_large
from fastpipe.formats.arrays.selection import (
    AxisPart,
    Places,
    apply_rest,
    narrowed,
    parts_of,
    split_index,
)
from fastpipe.formats.cache import CACHE, ON_READ
from fastpipe.formats.protocol import Position, Source, StoredArray
from fastpipe.stores.failures import FileChangedError
from fastpipe.stores.local.stamps import Stamp
from fastpipe.support.cached import cached_property
from fastpipe.support.parallel import map_concurrently

_NodeT = TypeVar("_NodeT", bound="ReadOnlyNode")
_CHUNKS_OF_ROOM = 9  # outside a loader: enough to read eight cameras and small arrays in order


def file_stamp(path: str) -> Hashable:
    """Changes when the file or folder is written, replaced, made or deleted."""
    try:
        return Stamp.of(path)
    except OSError:
        return None


@lru_cache(maxsize=4096)
def chunk_stamp(array: StoredArray, position: Position) -> Hashable:
    """Cached until the next `open_arrays`, since a stat costs as much as a cache hit."""
    file = array.file_of(position)
    return file and file_stamp(file)


class Attributes(dict[str, Any]):
    """The caller's own copy."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        super().__init__(copy.deepcopy(dict(stored or {})))

    def asdict(self) -> dict[str, Any]:
        return dict(self)


class Tree(Protocol):
    def find(self, path: str) -> Any:
        """The node that an opening would give now."""

    def renew(self, node: "ReadOnlyNode") -> Any:
        """Reopens the source and gives the new node. None if that has been done already."""


class ReadOnlyNode:
    """What a group and an array have in common. No file is held open, so none needs closing."""

    def __init__(self, source: Source, path: str, tree: Tree) -> None:
        self._source, self._tree, self.path, self.name = source, tree, path, f"/{path}"

    def close(self) -> None:
        pass

    def __enter__(self: _NodeT) -> _NodeT:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __bool__(self) -> bool:
        return True  # as an open h5py object is, even an empty one

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("open_arrays only reads. To write, open the store with zarr or h5py")


class CachedArray(ReadOnlyNode):
    """Indexing decodes only the chunks that it touches, and gives arrays that the caller owns."""

    @cached_property
    def _stored(self) -> StoredArray:
        """Opened on first use, so that a group can list an array that cannot be decoded."""
        return self._source.open_array(self.path)

    @cached_property
    def _room(self) -> int:
        return _CHUNKS_OF_ROOM * math.prod(self.chunks) * self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._stored.dtype if self._stored.times is None else self._stored.times

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._stored.chunk_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def attrs(self) -> Attributes:
        return Attributes(self._stored.attributes)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._stored.name} is a scalar, with no length: read it with [()]")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self._stored.name} is stored, so reading it makes a copy")
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._read(index)
        except FileChangedError:  # an array may have too many files to check at each opening
            if not isinstance(successor := self._tree.renew(self), CachedArray):
                raise
        self.__dict__ = vars(successor)  # so that no later read gives the old chunks
        return self._read(index)

    def _read(self, index: Any) -> Any:
        # One row of one chunk is the commonest read by far, and the general way costs more than
        # copying a frame does.
        rows = self._rows_in_chunk
        is_row = type(index) is int and rows and 0 <= index < self._stored.shape[0]
        if is_row and ON_READ.get() is None and not CACHE.has_disk:
            chunk, row = divmod(index, rows)
            return self._chunk((chunk, *self._corner))[row].copy()
        places, rest = split_index(index, self._stored.shape)
        result = apply_rest(self._gather(places), rest)
        # torch.from_numpy refuses the negative strides of a reversed slice.
        is_reversed = isinstance(result, np.ndarray) and min(result.strides, default=0) < 0
        return result.copy() if is_reversed else result

    def astype(self, dtype: DTypeLike) -> "ConvertedArray":
        return ConvertedArray(self, lambda values: values.astype(dtype))

    def asstr(self, encoding: str = "utf-8", errors: str = "strict") -> "ConvertedArray":
        """Reads give str where the file holds bytes, as in h5py."""

        def decode(text: str | bytes) -> str:
            return text.decode(encoding, errors) if isinstance(text, bytes) else text

        return ConvertedArray(self, np.frompyfunc(decode, 1, 1))

    def __repr__(self) -> str:
        return repr(self._stored)

    @cached_property
    def _starts(self) -> list[Sequence[int]]:
        """For each axis, the first place of each chunk."""
        stored = self._stored
        sides = zip(stored.shape, stored.chunk_shape, strict=True)
        starts: list[Sequence[int]] = [range(0, size, max(1, side)) for size, side in sides]
        if stored.band_edges is not None:
            starts[0] = stored.band_edges[:-1].tolist()
        return starts

    @cached_property
    def _whole_axes(self) -> list[list[AxisPart]]:
        """The parts of each whole axis but the first, which may have millions of chunks."""
        return [*map(parts_of, map(range, self.shape[1:]), self._starts[1:])]

    @cached_property
    def _rows_in_chunk(self) -> int:
        """0 unless chunks are equal runs of whole rows, of numbers."""
        stored = self._stored
        is_plain = stored.band_edges is None and self.dtype.kind in "biufc" and stored.shape
        return stored.chunk_shape[0] if is_plain and self.chunks[1:] == self.shape[1:] else 0

    @cached_property
    def _corner(self) -> Position:
        return (0,) * (self.ndim - 1)

    def _chunk(self, position: Position) -> NDArray[Any]:
        stored = self._stored
        name = stored, position, chunk_stamp(stored, position)
        return CACHE.get(name, partial(stored.read_chunk, position), self._room)

    def _gather(self, places: list[Places]) -> NDArray[Any]:
        stored = self._stored
        places = places or [*map(range, stored.shape[:1])]
        if (on_read := ON_READ.get()) is not None:
            on_read(stored, places)
        if places and (block := CACHE.rows_from_disk(stored, places[0])) is not None:
            part = narrowed(block, [range(len(block)), *places[1:]])
            block = part.copy() if part.size < block.size else block
        elif is_large(stored, places, CACHE.limit):
            CACHE.reads += 1
            block = read_large(stored, places)
        else:
            block = self._from_chunks(places)
        return np.asarray(block if stored.times is None else block.view(stored.times))

    def _from_chunks(self, places: list[Places]) -> NDArray[Any]:
        stored = self._stored
        block = np.empty((*map(len, places), *stored.shape[len(places) :]), stored.dtype)
        axes = [*map(parts_of, places, self._starts), *self._whole_axes[len(places) - 1 :]]
        if stored.is_remote and math.prod(map(len, axes)) > 1:
            map_concurrently(partial(self._copy_part, block), list(product(*axes)))
        else:
            for parts in product(*axes):
                self._copy_part(block, parts)
        return block

    def _copy_part(self, block: NDArray[Any], parts: tuple[AxisPart, ...]) -> None:
        position, taken, placed = zip(*parts, strict=True) if parts else ((), (), ())
        values = self._chunk(position)
        for axis, within in enumerate(taken):
            if not isinstance(within, slice):  # one at a time: numpy would pair two arrays up
                values = values.take(within, axis)
                taken = (*taken[:axis], slice(None), *taken[axis + 1 :])
        block[(*placed, ...)] = values[(*taken, ...)]


class ConvertedArray:
    def __init__(self, array: CachedArray, convert: Callable[[Any], Any]) -> None:
        self._array, self._convert, self.shape = array, convert, array.shape

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._convert(self._array[index])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)
