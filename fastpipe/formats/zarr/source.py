"""A group or a lone array, opened for reading."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import methodcaller
from typing import Any

from fastpipe.errors import StoreError, warn
from fastpipe.formats.zarr.array import Array
from fastpipe.formats.zarr.hierarchy import Hierarchy, Node
from fastpipe.formats.zarr.metadata import parse_array, parse_shape
from fastpipe.formats.zarr.sliced import SlicedArray, should_slice
from fastpipe.stores import limits
from fastpipe.stores.base import join
from fastpipe.stores.concurrent import map_concurrently
from fastpipe.stores.failures import located
from fastpipe.stores.globs import natural_order
from fastpipe.support.arguments import one_of

_CHUNK_OR_METADATA = re.compile(r"c|\d+(\.\d+)*|zarr\.json|\.zarray|\.zgroup")
_NAMES_TRIED = 8


class Joined:
    """What the sources that are joined end to end share."""

    def __init__(self, places: Sequence[tuple[Hierarchy, str]] = ()) -> None:
        self.warned: set[str] = set()  # so that an empty array is reported once
        self._remote = [place for place in places if place[0].store.is_remote]
        self._asked_first: dict[tuple[str, ...], str | None] = {}

    def note(self, asked: str, method: str, *arguments: str) -> None:
        """Once two sources get the same question, put it to all at once, so that they remember.

        Callers go through the sources in turn, which would cost a round trip for each.
        """
        question = (method, *arguments)
        if not self._remote or self._asked_first.setdefault(question, asked) in (asked, None):
            return
        self._asked_first[question] = None
        ask = methodcaller(method, *arguments)
        with suppress(OSError, StoreError):  # raised again when that source's turn comes
            map_concurrently(lambda place: ask(ZarrSource(*place, Joined())), self._remote)


class ZarrSource:
    """See `Source`."""

    def __init__(self, hierarchy: Hierarchy, path: str, joined: Joined) -> None:
        self._hierarchy, self._path, self._joined = hierarchy, path, joined
        self.local_path = hierarchy.store.local_path
        self.name = join(hierarchy.store.name, path)
        node = hierarchy.node(path)
        self.is_array = node is not None and node.is_array

    def __repr__(self) -> str:
        return f"<{'array' if self.is_array else 'group'} {self.name}>"

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._attributes()

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        self._joined.note(self.name, "array_shapes")
        found = {"": _shape(self._node(""))} if self.is_array else dict(self._walk(""))
        return {path: found[path] for path in sorted(found, key=natural_order)}

    def dimension_names(self, path: str) -> tuple[str | None, ...] | None:
        self._joined.note(self.name, "dimension_names", path)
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
        self._joined.note(self.name, "_node", path)
        node = self._node(path)
        return node is not None and node.is_array

    def has_group(self, path: str) -> bool:
        self._joined.note(self.name, "_node", path)
        node = self._node(path)
        return node is not None and not node.is_array

    def has_stray_data(self, path: str) -> bool:
        return self._node(path) is None and self._holds_data(join(self._path, path))

    def open_array(self, path: str, missing: str = "fill") -> Array:
        one_of(missing, "missing", ("fill", "warn", "raise"))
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
        if not store.is_remote and path not in self._joined.warned and array.warn_if_empty():
            self._joined.warned.add(path)
        return array

    def _attributes(self) -> Mapping[str, Any]:
        self._joined.note(self.name, "_attributes")
        return self._hierarchy.attributes(self._path)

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
            elif path not in self._joined.warned and self._holds_data(join(self._path, path)):
                self._joined.warned.add(path)
                warn(
                    f"{join(self.name, path)} holds Zarr data, but is left out: it has no "
                    "metadata in the format of its group. Was it written or copied in full?"
                )

    def _holds_data(self, path: str) -> bool:
        """Whether a folder that is no node has chunks or nodes in it."""
        store = self._hierarchy.store
        if not store.is_remote:  # to list a stray file, a web server would send all of it
            with suppress(OSError, StoreError):
                return any(
                    _CHUNK_OR_METADATA.fullmatch(name) or Hierarchy(store).node(join(path, name))
                    for name in islice(store.children(path), _NAMES_TRIED)
                )
        return False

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
