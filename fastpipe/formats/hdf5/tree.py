"""One file's groups and arrays, each described once, with its links followed."""

import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from fastpipe.errors import StoreError
from fastpipe.formats.hdf5.handles import (
    H5PY_ERRORS,
    borrowed,
    borrowed_by_path,
    opened_briefly,
    refuse_if_being_written,
)
from fastpipe.formats.hdf5.nodes import (
    ArrayNode,
    GroupNode,
    NeedsPathError,
    attribute_names,
    describe,
    dimension_length,
    encoded,
    plain_value,
)
from fastpipe.formats.hdf5.signature import require_superblock
from fastpipe.stores.base import join
from fastpipe.stores.failures import locating
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.stored_file import StoredFile

_MOST_LINKS = 16  # on the way to one node, as in HDF5
_NODES_AHEAD = 16  # opening a file costs as much as describing four
_TYPED = ("scale_factor", "add_offset")  # their numpy type decides that of the decoded values


class Hdf5File:
    def __init__(self, file: StoredFile) -> None:
        self.name = file.name
        with locating(self.name):
            superblock, size = require_superblock(file), file.size()
            if size is None:
                raise StoreError("its server does not tell its size. Download it")
            refuse_if_being_written(file, superblock)
        self.has_userblock, self.size = superblock > 0, size
        self.stored = file._replace(head=b"")  # thousands of these are pickled for each worker
        self._nodes: dict[str, GroupNode | ArrayNode | None] = {}
        self._linked: dict[str, Hdf5File] = {}
        self._lengths: dict[str, int] = {}
        if file.path is not None:
            self._describe_ahead(file.path)

    @property
    def root(self) -> "TreeEntry":
        return TreeEntry(self, "", self.node(""))

    @contextmanager
    def opened(self, path: str) -> Iterator[Any]:
        """h5py's object at a path that has no links in it."""
        with borrowed(self.stored, self.size) as handle:
            yield handle[encoded(path)]

    def node(self, path: str) -> GroupNode | ArrayNode | None:
        if path not in self._nodes:
            with locating(join(self.name, path)):
                self._nodes[path] = self._describe(path)
        return self._nodes[path]

    def _describe(self, path: str) -> GroupNode | ArrayNode | None:
        try:
            with borrowed(self.stored, self.size) as handle:
                return describe(handle.id, path)
        except NeedsPathError:
            if self.stored.path is None:
                raise
        with borrowed_by_path(self.stored) as handle:
            return describe(handle.id, path, has_path=True)

    def _describe_ahead(self, local_path: str) -> None:
        """The first few nodes. Among thousands of files, each would be opened again for them."""
        paths = [""]
        # Damage is left for `node` to explain, if that node is ever wanted.
        with suppress(*H5PY_ERRORS), opened_briefly(local_path) as file:
            for path in paths:
                node = self._nodes[path] = describe(file, path)
                if isinstance(node, GroupNode) and len(paths) + len(node.links) <= _NODES_AHEAD:
                    paths += [join(path, name) for name, link in node.links.items() if not link]

    def length_of_dimension(self, path: str) -> int:
        if path not in self._lengths:
            with locating(join(self.name, path)), self.opened(path) as scale:
                self._lengths[path] = dimension_length(scale)
        return self._lengths[path]

    def neighbour(self, name: str) -> StoredFile | None:
        """A file that this one names. As HDF5 does, it is also sought beside this one."""
        store, folder = self.stored.store, posixpath.dirname(self.stored.key)
        if self.stored.path is None:
            relative = posixpath.basename(name) if posixpath.isabs(name) else name
            key = posixpath.normpath(join(folder, relative))
            return None if key.startswith("..") else StoredFile.find(store, key)
        folders = (os.path.dirname(self.name), os.path.dirname(self.stored.path), os.getcwd())
        names = (name, os.path.basename(name)) if os.path.isabs(name) else (name,)
        for path in (os.path.join(folder, name) for name in names for folder in folders):
            if os.path.isfile(path):
                return StoredFile.find(FolderStore(os.path.dirname(path)), os.path.basename(path))
        return None

    def linked(self, name: str, link: str) -> "Hdf5File":
        if name not in self._linked:
            file = self.neighbour(name)
            if file is None:
                raise StoreError(
                    f"{join(self.name, link)} links to the file {name}, which is missing"
                )
            self._linked[name] = Hdf5File(file)
        return self._linked[name]


class TreeEntry(NamedTuple):
    """A group or an array, with its file and path after links have been followed."""

    file: Hdf5File
    path: str
    node: GroupNode | ArrayNode | None

    @property
    def is_group(self) -> bool:
        return isinstance(self.node, GroupNode)

    @property
    def names(self) -> Mapping[str, object]:
        return self.node.links if isinstance(self.node, GroupNode) else {}

    def find(self, path: str, links_left: int = _MOST_LINKS) -> "TreeEntry | None":
        """Links are followed here, since HDF5 cannot reach another file from a file object."""
        entry: TreeEntry | None = self
        for name in path.split("/"):
            if entry is not None and name not in ("", "."):
                entry = entry._member(name, links_left)
        return entry

    def _member(self, name: str, links_left: int) -> "TreeEntry | None":
        if not isinstance(self.node, GroupNode) or name not in self.node.links:
            return None
        path, link = join(self.path, name), self.node.links[name]
        if link is None:
            return TreeEntry(self.file, path, self.file.node(path))
        if not links_left:
            raise StoreError(f"{join(self.file.name, path)} is a link that leads in a circle")
        file = self.file if link.file is None else self.file.linked(link.file, path)
        start = file.root if link.file or link.path.startswith("/") else self
        found = start.find(link.path, links_left - 1)
        if found is None:
            raise StoreError(
                f"{join(self.file.name, path)} links to {link.path} in {file.name}, "
                "which is missing"
            )
        return found


class LazyAttributes(Mapping[str, Any]):
    """Read one at a time, since robomimic keeps a whole scene in one for each episode."""

    def __init__(self, entry: TreeEntry, as_stored: bool) -> None:
        self._entry, self._as_stored = entry, as_stored
        node = entry.node
        self._known = (isinstance(node, ArrayNode) and node.attributes) or {}
        is_unlisted = isinstance(node, GroupNode) and node.has_attributes
        self._names = None if is_unlisted else list(self._known)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        if self._as_stored or (value := self._known.get(name)) is None:
            with self._opened() as stored:
                value = stored.attrs[name]
        if self._as_stored:
            return value
        is_typed = name in _TYPED and np.asarray(value).dtype.kind == "f"
        return np.squeeze(value)[()] if is_typed else plain_value(value)

    def __contains__(self, name: object) -> bool:
        return name in self._listed()

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def _listed(self) -> list[str]:
        if self._names is None:
            with self._opened() as stored:
                self._names = attribute_names(stored)
        return self._names

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        file, path, _ = self._entry
        with locating(f"the attributes of {join(file.name, path)}"), file.opened(path) as stored:
            yield stored
