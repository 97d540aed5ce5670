"""The groups and arrays of a store, found through their metadata documents."""

from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from fastpipe.errors import StoreError
from fastpipe.formats.zarr.metadata import (
    ArrayMetadata,
    Document,
    parse_array,
    parse_document,
    parse_shape,
)
from fastpipe.stores import limits
from fastpipe.stores.base import Store, join
from fastpipe.stores.failures import brief, located
from fastpipe.support.cached import cached_property

_NODE_FILES = {"zarr.json": 3, ".zarray": 2, ".zgroup": 2}  # where both exist, zarr 3 takes v3
_NEVER_NODES = {*_NODE_FILES, ".zattrs", ".zmetadata", ".DS_Store", "__MACOSX", ""}


class SharedDocument(Document):
    """Parsed once for all the stores that have the same text, as episodes of one length do."""

    @cached_property
    def metadata(self) -> ArrayMetadata:
        return parse_array(self)

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        """None if it is unreadable."""
        try:
            return parse_shape(self.get("shape"), "shape")
        except StoreError:
            return None


_BY_TEXT: WeakValueDictionary[bytes, SharedDocument] = WeakValueDictionary()


class Node(NamedTuple):
    is_array: bool
    version: int
    document: SharedDocument


class Hierarchy:
    """Reads each metadata document once.

    Consolidated metadata goes stale when a store changes, so it is used only where a server
    refuses to list a folder or to serve a document.
    """

    def __init__(self, store: Store, version: int | None = None) -> None:
        self.store = store
        self._version = version  # that of the first node found; a hierarchy has only one
        self._nodes: dict[str, Node | None] = {}
        self._attributes: dict[str, Document] = {}
        self._children: dict[str, list[str]] = {}
        self._consolidated: dict[str, dict[str, Any]] = {}  # by group: documents by full key

    def node(self, path: str) -> Node | None:
        if path not in self._nodes:
            self._nodes[path] = self._find(path)
        return self._nodes[path]

    def attributes(self, path: str) -> Document:
        if path not in self._attributes:
            node = self.node(path)
            if node is not None and node.version == 3:
                found = node.document.get("attributes")
            else:
                try:
                    found = self._document(join(path, ".zattrs"))
                except PermissionError:  # S3 answers 403 for 404 without the right to list
                    if node is None or not node.is_array or not self.store.is_remote:
                        raise
                    found = None
            self._attributes[path] = found if isinstance(found, dict) else {}
        return self._attributes[path]

    def children(self, path: str) -> list[str]:
        """Names that may be nodes."""
        if path not in self._children:
            self._children[path] = self._list(path)
        return self._children[path]

    def _list(self, path: str) -> list[str]:
        try:
            names = list(self.store.children(path))
        except OSError as error:
            documents = self._consolidated_around(path)
            if not documents:
                place = f"cannot list {join(self.store.name, path)}"
                advice = ". Name the arrays with keys=, or consolidate the store's metadata"
                raise located(error, place, advice if self.store.is_remote else "") from error
            prefix = f"{path}/" if path else ""
            names = [k[len(prefix) :].split("/")[0] for k in documents if k.startswith(prefix)]
        return [name for name in dict.fromkeys(names) if name not in _NEVER_NODES]

    def _find(self, path: str) -> Node | None:
        refusal = None
        for name, version in _NODE_FILES.items():
            if self._version not in (None, version):
                continue
            try:
                document = self._document(join(path, name))
            except PermissionError as error:  # S3 answers 403 for 404 without the right to list
                refusal = refusal or error
                continue
            if document is None:
                continue
            kind = document.get("node_type") if version == 3 else name[2:]
            if kind not in ("array", "group") or document.get("zarr_format") != version:
                raise StoreError(
                    f"metadata {join(self.store.name, join(path, name))}: it is not valid, with "
                    f"zarr_format {brief(document.get('zarr_format'))} and node_type {brief(kind)}"
                )
            self._version = version
            return Node(kind == "array", version, document)
        if refusal is not None:
            raise refusal
        return None

    def _document(self, key: str) -> SharedDocument | None:
        try:
            return self._read(key)
        except PermissionError:
            documents = self._consolidated_around(key.rpartition("/")[0])
            if not documents:
                raise
        found = documents.get(key)
        return SharedDocument(found) if isinstance(found, dict) else None

    def _read(self, key: str) -> SharedDocument | None:
        try:
            if (data := self.store.read(key, limits.METADATA_BYTES)) is None:
                return None
            if (document := _BY_TEXT.get(text := bytes(data))) is None:
                document = _BY_TEXT[text] = SharedDocument(parse_document(text))
            return document
        except NotADirectoryError:  # a stray file beside the arrays
            return None
        except (OSError, StoreError) as error:
            raise located(error, f"metadata {join(self.store.name, key)}") from error

    def _consolidated_around(self, path: str) -> dict[str, Any]:
        """The consolidated documents of the nearest known group at or above `path`."""
        while self.store.is_remote:
            if self._nodes.get(path) and (documents := self._consolidated_at(path)):
                return documents
            if not path:
                break
            path = path.rpartition("/")[0]
        return {}

    def _consolidated_at(self, path: str) -> dict[str, Any]:
        if path not in self._consolidated:
            node, summary, suffix = self._nodes[path], None, ""
            if node is not None and node.version == 3:
                summary, suffix = node.document.get("consolidated_metadata"), "/zarr.json"
            else:
                with suppress(PermissionError):
                    summary = self._read(join(path, ".zmetadata"))
            listed = summary.get("metadata") if isinstance(summary, dict) else None
            items = listed.items() if isinstance(listed, dict) else ()
            self._consolidated[path] = {join(path, key + suffix): value for key, value in items}
        return self._consolidated[path]
