"""Values that only h5py can read, a band at a time and under its lock."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Describable, Storage
from fastpipe.formats.hdf5.filters import encoding_of, require_filters
from fastpipe.formats.hdf5.handles import borrowed_by_path
from fastpipe.formats.hdf5.nodes import ArrayNode, encoded
from fastpipe.formats.hdf5.tree import LazyAttributes, TreeEntry
from fastpipe.formats.protocol import Position, StoredArray
from fastpipe.stores.failures import located
from fastpipe.stores.local.stamps import Stamp

# Enough to be worth a call of h5py. Orders depend on both figures.
_BAND_BYTES, _BAND_ITEMS_OF_ANY_LENGTH = 256 * 1024, 16


class LibraryArray(StoredArray, Describable):
    def __init__(
        self, name: str, entry: TreeEntry, node: ArrayNode, as_stored: bool, missing: str
    ) -> None:
        """With `as_stored`, items of variable length stay as h5py gives them."""
        self.name, self.shape, self.dtype = name, node.shape, _native(node.dtype)
        self._entry, self._node, self._as_stored = entry, node, as_stored
        self._is_elsewhere = node.layout in ("virtual", "external")
        items = _BAND_BYTES // max(1, self.dtype.itemsize)
        if self.dtype.hasobject:
            items = _BAND_ITEMS_OF_ANY_LENGTH
        self.band_rows = max(1, items // max(1, math.prod(self.shape[1:])))
        if node.chunks:
            self.band_rows = node.chunks[0]
        self.times = node.dtype.newbyteorder("=") if node.dtype.kind in "mM" else None
        self._item_type = None if as_stored else _item_type(node.dtype)
        self._missing = missing
        self.other_files: list[str | None] = []  # that hold its values
        self._check()

    @property
    def attributes(self) -> Mapping[str, Any]:
        return LazyAttributes(self._entry, self._as_stored)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self._node.chunks or super().chunk_shape

    def read_chunk(self, position: Position, fetched: Any = None) -> NDArray[Any]:
        out = self.room_for_chunk(position)
        try:
            self._read_with_h5py(self._corner(position), out)
        except (OSError, StoreError) as error:
            raise self._failed(error, position) from error
        return out

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        first = int(band) * self.band_rows
        try:
            self._read_with_h5py((first, *[0] * (out.ndim - 1)), out)
        except (OSError, StoreError) as error:
            raise located(error, f"array {self.name}, row {first}") from error

    def identity(self, band: int) -> str | None:
        file, path, _ = self._entry
        if self._is_elsewhere or file.stored.path is None:
            return None
        with file.stored.opened() as descriptor:  # which refuses a file that has changed
            written = Stamp.of(descriptor).version
        return f"{file.stored.path} {written} {path} {self.shape} {self._missing}"

    def storage(self) -> Storage:
        encoding = encoding_of(self._node.filters) if self._node.chunks else self._node.layout
        return Storage(f"{encoding}, through h5py", is_tuned=False)

    def stored_bytes(self, band: int) -> int:
        return len(self.rows_of(band)) * math.prod(self.shape[1:]) * self.dtype.itemsize

    def _read_with_h5py(self, corner: tuple[int, ...], out: NDArray[Any]) -> None:
        if not out.size:
            return
        file, path, _ = self._entry
        box = tuple(slice(at, at + count) for at, count in zip(corner, out.shape, strict=True))
        if self._is_elsewhere:
            with borrowed_by_path(file.stored) as handle:
                _copy(handle[encoded(path)], box, out)
        else:
            with file.opened(path) as array:
                rows = max(0, len(array) - corner[0]) if self._node.layout == "short" else None
                if rows is not None:
                    out[rows:] = array.attrs.get("_FillValue", self.masked_value or array.fillvalue)
                _copy(array, box, out if rows is None else out[:rows])
        if self._item_type is not None:
            items = [bytes(item) for item in out.flat]
            is_text = self._item_type is str
            out.flat[:] = np.array(
                [i.decode(errors="replace") if is_text else i for i in items], "O"
            )

    def _corner(self, position: Position) -> tuple[int, ...]:
        return tuple(at * side for at, side in zip(position, self.chunk_shape, strict=True))

    def _failed(self, error: OSError | StoreError, position: Position) -> Exception:
        return located(error, f"array {self.name}, chunk at {list(self._corner(position))}")

    def _check(self) -> None:
        """Raise now for what would stop us from reading."""
        require_filters(self._node.filters)
        if self._is_elsewhere:
            self._check_other_files()
        elif self._missing == "raise" and not self._is_all_written():
            raise StoreError('some of it was never written, and missing="raise"')

    def _is_all_written(self) -> bool:
        if self._node.layout == "short":
            return False
        if not self._node.chunks:
            return self._node.layout != "unwritten" or 0 in self.shape
        with self._entry.file.opened(self._entry.path) as array:
            return bool(array.id.get_num_chunks() >= math.prod(self._node.grid))

    def _check_other_files(self) -> None:
        if self._entry.file.stored.path is None:
            raise StoreError(
                f"its storage is {self._node.layout}, which can be read only from a local folder"
            )
        parts, seen = [self._entry], set()
        for part in parts:  # a source may itself be virtual or external
            place, layout = (part.file.stored.path, part.path), getattr(part.node, "layout", "")
            if place in seen:
                continue
            seen.add(place)
            self.other_files.append(place[0])
            # With either prefix set, HDF5 would complete the names.
            if layout == "virtual" and "HDF5_VDS_PREFIX" not in os.environ:
                parts += self._virtual_sources(part)
            elif layout == "external" and "HDF5_EXTFILE_PREFIX" not in os.environ:
                self._check_external_files(part)

    def _virtual_sources(self, entry: TreeEntry) -> Iterator[TreeEntry]:
        """HDF5 would read the fill value where one has gone."""
        file, path, _ = entry
        with file.opened(path) as array:
            settings = array.id.get_create_plist()
            patterns = {
                (settings.get_virtual_filename(at), settings.get_virtual_dsetname(at))
                for at in range(settings.get_virtual_count())
            }
        for pattern in sorted(patterns):
            is_series = _numbered(pattern, 0) != _numbered(pattern, 1)
            for number in itertools.count() if is_series else [0]:
                name, inner = _numbered(pattern, number)
                if is_series and name != "." and file.neighbour(name) is None:
                    # The series ends here, until this file is made.
                    self.other_files.append(os.path.join(os.path.dirname(file.name), name))
                    break
                holder = file if name == "." else file.linked(name, path)
                if (part := holder.root.find(inner)) is not None:
                    yield part
                elif is_series:
                    self.other_files.append(holder.stored.path)
                    break
                else:
                    raise StoreError(f"it is made of {inner} in {name}, which is missing")

    def _check_external_files(self, entry: TreeEntry) -> None:
        """HDF5 would read zeros past the end of one that is cut short."""
        with entry.file.opened(entry.path) as array:
            parts, left = array.external, array.size * array.id.get_type().get_size()
        for name, start, most in parts:
            length = min(most, left)
            left -= length
            self.other_files.append(os.path.abspath(name))
            if length and not os.path.exists(name):
                raise StoreError(f"its values lie in {os.path.abspath(name)}, which is missing")
            if length and (size := os.path.getsize(name)) < start + length:
                raise StoreError(
                    f"its values lie in {name}, which is cut short: it has {size:,} bytes, and "
                    f"needs {start + length:,}. Copy it again, or pass keys= to leave the array out"
                )


def _numbered(patterns: Sequence[str], number: int) -> list[str]:
    """In the names of a virtual array's source, %b stands for its number, and %% for a %."""
    return [
        "%".join(part.replace("%b", str(number)) for part in pattern.split("%%"))
        for pattern in patterns
    ]


def _copy(array: Any, box: tuple[slice, ...], out: NDArray[Any]) -> None:
    if array.ndim:
        # Where an item is itself an array, its axes follow those that HDF5 knows.
        out[...] = array[box[: array.ndim]][(..., *box[array.ndim :])]
    elif array.dtype.shape:
        out[...] = array[()][box]
    else:
        out.flat[0] = array[()]


def _native(stored: np.dtype[Any]) -> np.dtype[Any]:
    if stored.kind in "mM":
        return np.dtype("i8")
    # Without the notes that h5py attaches, which `np.save` and others warn of.
    return (stored if stored.names else np.dtype(stored.str)).newbyteorder("=")


def _item_type(stored: np.dtype[Any]) -> type | None:
    """What a sample holds for an item of variable length."""
    if not stored.hasobject:
        return None
    item = h5py.check_vlen_dtype(stored)
    if item is str:
        return str
    if item is bytes or (item is not None and item == np.uint8):
        return bytes
    kind = "references or records" if item is None else f"lists of {item}"
    raise StoreError(
        f"it holds {kind} of variable length, and only text and bytes may vary in a batch. "
        "Pass keys= to leave it out"
    )
