"""`open_arrays` and its groups. Opened paths are remembered, so opening one again is cheap."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from fastpipe.formats.arrays.array import (
    Attributes,
    CachedArray,
    ReadOnlyNode,
    chunk_stamp,
    file_stamp,
)
from fastpipe.formats.opening import open_sources, options_of_path
from fastpipe.formats.protocol import Source, StoredArray
from fastpipe.stores.base import join
from fastpipe.support.arguments import list_choices
from fastpipe.support.cached import cached_property
from fastpipe.support.files import local_path

_MOST_TREES = 4096
_TREES: "OrderedDict[Hashable, _OpenedTree]" = OrderedDict()


def open_arrays(source: Any, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """A read-only group or array, in place of `zarr.open(source)` or `h5py.File(source)`.

    Args:
        source: A path or URL of any format that fastpipe reads, or a zarr or h5py object.
            Several files, such as a folder of HDF5 files, make a group with each under its name.
        storage_options: For a URL's file system.

    Indexing decodes only the chunks that it touches, into one bounded cache for the process.
    """
    chunk_stamp.cache_clear()
    if (options := options_of_path(source)) is not None:
        source, storage_options = str(source), {**options, **(storage_options or {})}
    if not isinstance(source, str | os.PathLike):
        return _OpenedTree(source, storage_options).find("")
    path = local_path(source)
    where = str(source) if path is None else os.path.abspath(os.path.expanduser(path))
    name = where, repr(storage_options)
    tree = _TREES.get(name)
    if tree is None:
        tree = _TREES.setdefault(name, _OpenedTree(source and where, storage_options))
        if len(_TREES) > _MOST_TREES:
            _TREES.popitem(last=False)
    return tree.find("")


class _OpenedTree:
    """Gives the same node for the same path, so that its chunks are found again in the cache.

    Where a node's files have changed, the source is opened afresh.
    """

    def __init__(self, where: Any, storage_options: Mapping[str, Any] | None) -> None:
        self._where, self._storage_options = where, storage_options
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        is_path = isinstance(self._where, str)  # h5py's objects refuse to be pickled
        return {**vars(self), "_where": self._where if is_path else None}

    def find(self, path: str) -> "ArrayGroup | CachedArray | None":
        known = self._nodes.get(path)
        if known is not None:
            node, files, stamps = known
            if self._where is None or [*map(file_stamp, files)] == stamps:
                return node
            self._open()
        if path and not isinstance(self.find(path.rpartition("/")[0]), ArrayGroup):
            return None
        source = self._source
        files = source.files_of(path)
        stamps = [*map(file_stamp, files)]
        if source.has_array(path):
            node = CachedArray(source, path, self)
        elif source.has_group(path):
            node = ArrayGroup(source, path, self)
        else:
            return None
        return self._nodes.setdefault(path, (node, files, stamps))[0]

    def renew(self, node: ReadOnlyNode) -> "ArrayGroup | CachedArray | None":
        if self._where is None or self.find(node.path) is not node:
            return None
        self._open()
        return self.find(node.path)

    def _open(self) -> None:
        stored = (found.as_stored() for found in open_sources(self._where, self._storage_options))
        sources = list({source.name: source for source in stored}.values())
        self._source = sources[0] if len(sources) == 1 else _SourcesByName(sources)
        self._nodes: dict[str, tuple[ArrayGroup | CachedArray, list[str], list[Hashable]]] = {}


class ArrayGroup(ReadOnlyNode, Mapping[str, Any]):
    """Arrays and groups, by name or by a path with slashes."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def attrs(self) -> Attributes:
        return Attributes(self._source.group_attributes(self.path))

    def __getitem__(self, path: str) -> Any:
        if (node := self._find(path)) is None:
            message = f"{join(self._source.name, self.path)} has no {path!r}."
            parent, _, name = str(path).rstrip("/").rpartition("/")
            group = self._find(parent)
            if isinstance(group, ArrayGroup) and not self._source.is_remote:
                message += f" {list_choices(name, group)}"
            raise KeyError(message)
        return node

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._find(path) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def arrays(self) -> Iterator[tuple[str, CachedArray]]:
        return (item for item in self.items() if isinstance(item[1], CachedArray))

    def groups(self) -> Iterator[tuple[str, "ArrayGroup"]]:
        return (item for item in self.items() if isinstance(item[1], ArrayGroup))

    def array_keys(self) -> Iterator[str]:
        return (name for name, _ in self.arrays())

    def group_keys(self) -> Iterator[str]:
        return (name for name, _ in self.groups())

    def visititems(self, visit: Callable[[str, Any], Any]) -> Any:
        """Call `visit(path, node)` for all below, until it returns something."""
        answers = (visit(path, node) for path, node in self._below(""))
        return next((answer for answer in answers if answer is not None), None)

    def visit(self, visit: Callable[[str], Any]) -> Any:
        return self.visititems(lambda path, _: visit(path))

    def __repr__(self) -> str:
        return f"<group {join(self._source.name, self.path)}>"

    @cached_property
    def _names(self) -> list[str]:
        return [name for name in self._source.children(self.path) if name in self]

    def _below(self, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, node in self.items():
            yield prefix + name, node
            if isinstance(node, ArrayGroup):
                yield from node._below(f"{prefix}{name}/")

    def _find(self, path: str) -> Any:
        if not isinstance(path, str):
            raise TypeError(f"{self!r} takes the name of an array or a group; got {path!r:.80}")
        parts = (path if path.startswith("/") else f"{self.path}/{path}").split("/")
        return self._tree.find("/".join(part for part in parts if part not in ("", ".")))


class _SourcesByName(Source):
    """Several files or stores as one group."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.name = os.path.dirname(sources[0].name)
        self._sources = {os.path.basename(source.name): source for source in sources}
        if len(self._sources) < len(sources):
            raise ValueError(
                f"{sources[0].name} is one of {len(sources)} sources, and some of them have the "
                "same name. Call open_arrays for each."
            )

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        return {
            join(name, path): shape
            for name, source in self._sources.items()
            for path, shape in source.array_shapes().items()
        }

    def open_array(self, path: str, missing: str = "fill") -> StoredArray:
        name, _, inner = path.partition("/")
        return self._sources[name].open_array(inner, missing)

    def has_array(self, path: str) -> bool:
        return bool(self._ask("has_array", path, False))

    def has_group(self, path: str) -> bool:
        return bool(self._ask("has_group", path, not path))

    def children(self, path: str) -> list[str]:
        return list(self._ask("children", path, self._sources))

    def group_attributes(self, path: str) -> Mapping[str, Any]:
        return dict(self._ask("group_attributes", path, {}))

    def files_of(self, path: str) -> list[str]:
        return list(self._ask("files_of", path, [self.name]))

    def _ask(self, method: str, path: str, otherwise: Any) -> Any:
        name, _, inner = path.partition("/")
        return getattr(self._sources[name], method)(inner) if name in self._sources else otherwise
