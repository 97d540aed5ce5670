"""Recognising a Zarr group or lone array, and opening it for reading."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.formats.protocol import Format, Source, StoredEpisodes
from fastpipe.formats.zarr.array import ZarrArray
from fastpipe.formats.zarr.conventions import EPISODE_ENDS, GroupSource
from fastpipe.formats.zarr.hierarchy import Hierarchy, Node
from fastpipe.formats.zarr.sliced import SlicedArray, should_slice
from fastpipe.formats.zarr.written import ATTRIBUTE, SELECTION, stored_keys
from fastpipe.formats.zarr.zarr_python import unwrap
from fastpipe.plan import Integers
from fastpipe.stores import limits
from fastpipe.stores.access import Access
from fastpipe.stores.base import Store, join
from fastpipe.stores.failures import located
from fastpipe.stores.globs import natural_order
from fastpipe.stores.local.files import below
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.stored_file import StoredFile
from fastpipe.stores.zip.store import ZipStore
from fastpipe.support.parallel import map_concurrently

_CHUNK_OR_METADATA = re.compile(r"c|\d+(\.\d+)*|zarr\.json|\.zarray|\.zgroup")
_NAMES_TRIED = 8
_NOT_NAMES = frozenset({"", ".", ".."})


class ZarrFormat(Format):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self._zips: dict[Store, Hierarchy] = {}  # so that groups in one zip share its metadata
        self._warned: set[str] = set()  # so that joined sources give each warning only once

    def open_folder(self, store: Store, path: str) -> list[Source] | None:
        return self._open(store, path, None)

    def open_file(self, file: StoredFile, inner: str) -> None:
        if file.key in ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"):
            raise StoreError(
                f"{file.name} is a store's metadata: name its folder, {file.store.name}"
            )
        is_like_chunk = file.path is not None and _CHUNK_OR_METADATA.fullmatch(file.key)
        if is_like_chunk and StoredFile.find(file.store, ".zarray"):
            raise StoreError(
                f"{file.name} is a chunk, not a zip or a store: name its folder, {file.store.name}"
            )

    def open_object(self, value: Any) -> list[Source] | None:
        found = unwrap(value)
        if found is None:
            return None
        backing, path = found.backing, found.path.strip("/")
        if isinstance(backing, tuple):
            system, backing = backing
            if type(system).__name__ != "LocalFileSystem":
                url = backing if "://" in backing else system.unstrip_protocol(backing)
                backing = self.access.on_file_system(system, backing, url)
        if isinstance(backing, str):
            is_zip = os.path.isfile(backing)
            backing = (
                self.access.local_zip(backing, found.open_zip) if is_zip else FolderStore(backing)
            )
        if sources := self._open(backing, path, found.version):
            return sources
        raise FileNotFoundError(
            f"there is no store at {join(backing.name, path)}: it has no zarr.json, .zgroup "
            "or .zarray"
        )

    def _open(self, store: Store, path: str, version: int | None) -> list[Source] | None:
        hierarchy = Hierarchy(store, version)
        if isinstance(store, ZipStore):
            hierarchy = self._zips.setdefault(store, hierarchy)
        return None if hierarchy.node(path) is None else [ZarrSource(hierarchy, path, self._warned)]


class ZarrSource(GroupSource):
    def __init__(self, hierarchy: Hierarchy, path: str, warned: set[str]) -> None:
        self._hierarchy, self._path, self._warned = hierarchy, path, warned
        self.local_path, self.is_remote = hierarchy.store.local_path, hierarchy.store.is_remote
        self.name = join(hierarchy.store.name, path)
        self._without_metadata: set[str] = set()  # folders of chunks, as a listing finds them
        node = hierarchy.node(path)
        self.is_array = node is not None and node.is_array

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._hierarchy.attributes(self._path)

    def default_keys(self) -> Any:
        written = stored_keys(self.attributes, self.name)
        return super().default_keys() if written is None else written

    def episodes(self) -> StoredEpisodes | None:
        if not self.is_remote and not self.may_hold(["meta"]):
            return None
        path = join(self._path, EPISODE_ENDS)
        if self._node(EPISODE_ENDS) is None and self._holds_data(path):  # windows would cross ends
            raise StoreError(
                f"{self.name}/{EPISODE_ENDS} holds chunks, but no metadata in the store's format. "
                "Copy it again in full, or pass the ends, or None, as episodes=."
            )
        return super().episodes()

    def may_hold(self, names: Sequence[str]) -> Sequence[str]:
        """By listing the group, which costs less than trying each name's metadata files."""
        if self.is_array:
            return []
        try:
            listed = set(self._hierarchy.children(self._path))
            if "data" in listed and self.has_group("data"):
                listed.update(self._hierarchy.children(join(self._path, "data")))
        except OSError:
            return names
        return [name for name in names if name in listed]

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        if self.is_array and (node := self._node("")):
            return {"": node.document.shape}
        found = dict(self._walk(""))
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

    def children(self, path: str) -> list[str]:
        if not self.has_group(path):
            return []
        names = self._hierarchy.children(join(self._path, path.strip("/")))
        nodes = map_concurrently(self._try_node, [join(path, n) for n in names], self.is_remote)
        found = (name for name, node in zip(names, nodes, strict=True) if node is not None)
        return sorted(found, key=natural_order)

    def group_attributes(self, path: str) -> Mapping[str, Any]:
        return self._hierarchy.attributes(join(self._path, path.strip("/")))

    def files_of(self, path: str) -> list[str]:
        store = self._hierarchy.store
        if not isinstance(store, FolderStore):
            return super().files_of(path)
        folder, node = below(store.local_path, join(self._path, path.strip("/"))), self._node(path)
        names = ["zarr.json"] if node and node.version == 3 else [".zarray", ".zattrs"]
        return [folder, *(below(folder, name) for name in names)]

    def open_array(self, path: str, missing: str = "fill") -> ZarrArray:
        node = self._node(path)
        store, full_path = self._hierarchy.store, join(self._path, path.strip("/"))
        if node is None and path in self._without_metadata:
            raise StoreError(
                f"{join(self.name, path)} holds Zarr data, but no metadata in the format of its "
                "group. Write or copy it again in full, or pass keys= to leave it out."
            )
        if node is None or not node.is_array:
            raise FileNotFoundError(f"{self.name} has no array {path!r}")
        if missing == "fill" and self._written().get("complete") is True:
            missing = "lost"  # to_zarr writes every chunk
        try:
            metadata = node.document.metadata
            kind = SlicedArray if should_slice(metadata) else ZarrArray
            array = kind(store, full_path, metadata, missing, self._hierarchy)
        except StoreError as error:
            raise located(error, f"array {join(store.name, full_path)}") from error
        if not store.is_remote and path not in self._warned and array.warn_if_empty():
            self._warned.add(path)
        return array

    def selection(self) -> Integers | None:
        return self.open_array(SELECTION).read_all() if self._written().get("selects") else None

    def _written(self) -> Mapping[str, Any]:
        """What to_zarr recorded, if it wrote this store."""
        try:
            record = self.attributes.get(ATTRIBUTE)
        except (OSError, StoreError):  # reported to whoever asks for the attributes themselves
            return {}
        return record if isinstance(record, Mapping) else {}

    def _node(self, path: str) -> Node | None:
        path = path.strip("/")
        if path and (self.is_array or "\0" in path or not _NOT_NAMES.isdisjoint(path.split("/"))):
            return None
        return self._hierarchy.node(join(self._path, path))

    def _walk(self, group: str) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        if group.count("/") >= limits.GROUP_NESTING:
            raise StoreError(
                f"the groups of {self.name} nest deeper than the limit of {limits.GROUP_NESTING}: "
                f"does a symbolic link loop back? See {group}"
            )
        paths = [join(group, name) for name in self._hierarchy.children(join(self._path, group))]
        nodes = map_concurrently(self._try_node, paths, self.is_remote)
        for path, node in zip(paths, nodes, strict=True):
            if isinstance(node, Exception):
                yield path, None
            elif node is not None and node.is_array:
                yield path, node.document.shape
            elif node is not None:
                yield from self._walk(path)
            elif self._holds_data(join(self._path, path)):
                self._without_metadata.add(path)
                yield path, None

    def _holds_data(self, path: str) -> bool:
        """Whether a folder without metadata of its own holds chunks, groups or arrays."""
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
