"""A group or a lone array, opened for reading."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.storage import limits
from fastpipe.storage.array import Array
from fastpipe.storage.failures import located
from fastpipe.storage.globs import natural_order
from fastpipe.storage.hierarchy import Hierarchy, Node
from fastpipe.storage.metadata import parse_array, parse_shape
from fastpipe.storage.sliced import SlicedArray, should_slice
from fastpipe.storage.stores.base import join
from fastpipe.support.arguments import one_of


class ZarrSource:
    """See `Source`."""

    def __init__(self, hierarchy: Hierarchy, path: str, warned: set[str]) -> None:
        """`warned` is shared by joined sources, so that an empty array is reported once."""
        self._hierarchy, self._path, self._warned = hierarchy, path, warned
        self.local_path = hierarchy.store.local_path
        self.name = join(hierarchy.store.name, path)
        node = hierarchy.node(path)
        self.is_array = node is not None and node.is_array

    def __repr__(self) -> str:
        return f"<{'array' if self.is_array else 'group'} {self.name}>"

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._hierarchy.attributes(self._path)

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        found = {"": _shape(self._node(""))} if self.is_array else dict(self._walk(""))
        return {path: found[path] for path in sorted(found, key=natural_order)}

    def dimension_names(self, path: str) -> tuple[str | None, ...] | None:
        try:
            node = self._node(path)
            names = node and node.document.get("dimension_names")
            if node and not names:
                names = self._hierarchy.attributes(join(self._path, path)).get("_ARRAY_DIMENSIONS")
        except (OSError, StoreError):  # opening the array is what reports that
            return None
        is_valid = isinstance(names, list | tuple) and all(isinstance(n, str | None) for n in names)
        return tuple(names) if is_valid and names else None

    def has_array(self, path: str) -> bool:
        node = self._node(path)
        return node is not None and node.is_array

    def has_group(self, path: str) -> bool:
        node = self._node(path)
        return node is not None and not node.is_array

    def open_array(self, path: str, missing: str = "fill") -> Array:
        one_of(missing, "missing", ("fill", "raise"))
        node = self._node(path)
        if node is None or not node.is_array:
            raise FileNotFoundError(f"{self.name} has no array {path!r}")
        store, full_path = self._hierarchy.store, join(self._path, path.strip("/"))
        try:
            metadata = parse_array(node.document)
            kind = SlicedArray if should_slice(metadata) else Array
            array = kind(store, full_path, metadata, missing)
        except StoreError as error:
            raise located(error, f"array {join(store.name, full_path)}") from error
        if not store.is_remote and path not in self._warned and array.warn_if_empty():
            self._warned.add(path)
        return array

    def _node(self, path: str) -> Node | None:
        path = path.strip("/")
        if path and (self.is_array or "\0" in path or {"", ".", ".."} & set(path.split("/"))):
            return None
        return self._hierarchy.node(join(self._path, path))

    def _walk(self, group: str) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        if group.count("/") >= limits.GROUP_NESTING:
            raise StoreError(
                f"the groups of {self.name} nest deeper than the limit of {limits.GROUP_NESTING}: "
                f"does a symbolic link loop back? See {group}"
            )
        paths = [join(group, name) for name in self._hierarchy.children(join(self._path, group))]
        for path, node in zip(paths, self._hierarchy.store.map(self._try_node, paths), strict=True):
            if isinstance(node, Exception):
                yield path, None
            elif node is not None and node.is_array:
                yield path, _shape(node)
            elif node is not None:
                yield from self._walk(path)

    def _try_node(self, path: str) -> Node | Exception | None:
        try:
            return self._node(path)
        except (PermissionError, StoreError) as error:
            return error


def _shape(node: Node | None) -> tuple[int, ...] | None:
    try:
        return parse_shape(node and node.document.get("shape"), "shape")
    except StoreError:
        return None
