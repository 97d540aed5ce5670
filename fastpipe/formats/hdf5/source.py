"""A group or an array of an HDF5 file, as a source."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.formats.cf import NETCDF_FILLS
from fastpipe.formats.contiguous import ContiguousArray
from fastpipe.formats.hdf5.chunked import ChunkedArray
from fastpipe.formats.hdf5.library import LibraryArray
from fastpipe.formats.hdf5.nodes import ArrayNode, GroupNode
from fastpipe.formats.hdf5.tree import LazyAttributes, TreeEntry
from fastpipe.formats.protocol import Shapes, StoredArray
from fastpipe.formats.zarr.conventions import GroupSource
from fastpipe.stores import limits
from fastpipe.stores.base import join
from fastpipe.stores.failures import locating
from fastpipe.stores.globs import natural_order

_JPEG_LENGTHS = "compress_len"  # ALOHA's, of shape (cameras, rows)
_RENAMED = "_nc4_non_coord_"  # before a netCDF variable's name, if a dimension has that name too


class Hdf5Source(GroupSource):
    def __init__(self, name: str, entry: TreeEntry, is_as_stored: bool = False) -> None:
        """With `is_as_stored`, all is as h5py shows it. Otherwise it is as netCDF means it."""
        self.name, self._entry, self._is_as_stored = name, entry, is_as_stored
        self.is_array = isinstance(entry.node, ArrayNode)
        self._found: dict[str, TreeEntry | None] = {}
        self._array_nodes: dict[str, ArrayNode | None] = {}
        file = entry.file.stored
        self.is_remote, self.local_path = file.store.is_remote, file.path or file.store.local_path

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.group_attributes("")

    def as_stored(self) -> "Hdf5Source":
        return Hdf5Source(self.name, self._entry, is_as_stored=True)

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        found = dict(self._walk("", ()))
        return {path: found[path] for path in sorted(found, key=natural_order)}

    def frame_shapes(self) -> Shapes:
        """Without scalars and ALOHA's JPEG lengths."""
        shapes = super().frame_shapes()
        return {
            name: shape
            for name, shape in shapes.items()
            if shape and (name != _JPEG_LENGTHS or len(shapes) == 1)
        }

    def has_array(self, path: str) -> bool:
        return self._array_node(path) is not None

    def may_hold(self, names: Sequence[str]) -> Sequence[str]:
        return (
            names if "data" in self._entry.names else [n for n in names if n in self._entry.names]
        )

    def has_group(self, path: str) -> bool:
        found = self._find(path)
        return found is not None and found.is_group

    def children(self, path: str) -> list[str]:
        found = self._find(path)
        return [] if found is None else list(found.names)

    def group_attributes(self, path: str) -> Mapping[str, Any]:
        found = self._find(path)
        return {} if found is None else LazyAttributes(found, self._is_as_stored)

    def files_of(self, path: str) -> list[str]:
        found = self._find(path) or self._entry
        files = [self.local_path, found.file.stored.path]
        if isinstance(found.node, ArrayNode) and found.node.layout in ("virtual", "external"):
            with suppress(StoreError):  # reading it explains
                files += LibraryArray(path, found, found.node, True, "fill").other_files
        return list(filter(None, dict.fromkeys(files)))

    def dimension_names(self, path: str) -> tuple[str | None, ...] | None:
        node = self._array_node(path)
        return node and node.dimension_names

    def open_array(self, path: str, missing: str = "fill") -> StoredArray:
        name, entry, node = join(self.name, path), self._find(path), self._array_node(path)
        if entry is None or node is None:
            raise FileNotFoundError(f"{self.name} has no array {path!r}")
        array: StoredArray
        with locating(f"array {name}"):
            if node.layout == "chunked":
                array = ChunkedArray(name, entry, node, self._is_as_stored, missing)
            elif node.layout == "contiguous" and node.is_plain:
                array = _ContiguousDataset(name, entry, node, self._is_as_stored)
            else:
                array = LibraryArray(name, entry, node, self._is_as_stored, missing)
        if node.has_scales:
            array.masked_value = NETCDF_FILLS.get(array.dtype.str[1:])
        return array

    def _find(self, path: str) -> TreeEntry | None:
        if path not in self._found:
            found = self._entry.find(path)
            node = found and found.node
            if isinstance(node, ArrayNode) and node.is_bare_dimension and not self._is_as_stored:
                group, _, name = path.rpartition("/")
                found = self._entry.find(join(group, _RENAMED + name))
            self._found[path] = found
        return self._found[path]

    def _array_node(self, path: str) -> ArrayNode | None:
        if path not in self._array_nodes:
            self._array_nodes[path] = self._find_array(path)
        return self._array_nodes[path]

    def _find_array(self, path: str) -> ArrayNode | None:
        found = self._find(path)
        if found is None or not isinstance(node := found.node, ArrayNode):
            return None
        if node.unlimited and not self._is_as_stored:
            rows = found.file.length_of_dimension(node.unlimited)
            if rows > node.shape[0]:
                return node._replace(shape=(rows, *node.shape[1:]), layout="short")
        return node

    def _walk(
        self, path: str, above: tuple[object, ...]
    ) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        try:
            entry, node = self._find(path), self._array_node(path)
        except StoreError:  # `open_array` will report the cause
            yield path, None
            return
        if node is not None:
            yield path, node.shape
        elif entry is not None and isinstance(entry.node, GroupNode):
            place = (entry.file.stored.path or entry.file.name, entry.node.address)
            if len(above) > limits.GROUP_NESTING:
                raise StoreError(
                    f"the groups of {self.name} nest deeper than the limit of "
                    f"{limits.GROUP_NESTING}: see {path}"
                )
            if place not in above:  # a link may lead back up
                for name in entry.names:
                    if self._is_as_stored or not name.startswith(_RENAMED):
                        yield from self._walk(join(path, name), (*above, place))


class _ContiguousDataset(ContiguousArray):
    def __init__(self, name: str, entry: TreeEntry, node: ArrayNode, as_stored: bool) -> None:
        super().__init__(name, entry.file.stored, node.start, node.shape, np.dtype(node.dtype.str))
        self._attributes = LazyAttributes(entry, as_stored)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._attributes
