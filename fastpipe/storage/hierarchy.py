"""The groups and arrays of a store, found through their metadata documents."""

from typing import Any, NamedTuple

from fastpipe.errors import StoreError
from fastpipe.storage import limits
from fastpipe.storage.failures import brief, located
from fastpipe.storage.metadata import Document, parse_document
from fastpipe.storage.stores.base import Store, join

_FILES = {".zarray": 2, ".zgroup": 2, "zarr.json": 3}


class Node(NamedTuple):
    is_array: bool
    version: int
    document: Document


class Hierarchy:
    """Remembers what it has read. Sources in one store share one of these."""

    def __init__(self, store: Store, version: int | None = None) -> None:
        self.store = store
        self._version = version  # that of the first node found; a hierarchy has only one
        self._nodes: dict[str, Node | None] = {}
        self._consolidated: dict[str, Any] = {}  # documents by key

    def node(self, path: str) -> Node | None:
        if path not in self._nodes:
            self._nodes[path] = self._find(path)
        return self._nodes[path]

    def attributes(self, path: str) -> Document:
        node = self.node(path)
        if node is not None and node.version == 3:
            found = node.document.get("attributes")
            return found if isinstance(found, dict) else {}
        return self._document(join(path, ".zattrs")) or {}

    def children(self, path: str) -> list[str]:
        """Names that may be nodes. A listing comes first, since it cannot be out of date."""
        try:
            names = self.store.children(path)
        except OSError as error:
            if not (self.store.is_remote and (self._consolidated or self._consolidate(path))):
                raise located(error, f"cannot list {join(self.store.name, path)}") from error
            prefix = f"{path}/" if path else ""
            below = (key[len(prefix) :] for key in self._consolidated if key.startswith(prefix))
            names = [key.split("/")[0] for key in below]
        ignored = (*_FILES, ".zattrs", ".zmetadata", ".DS_Store", "__MACOSX", "")
        return [name for name in dict.fromkeys(names) if name not in ignored]

    def _find(self, path: str) -> Node | None:
        for name, version in sorted(_FILES.items(), key=lambda item: item[0] != "zarr.json"):
            if self._version not in (None, version):
                continue
            document = self._document(join(path, name))
            if document is None:
                continue
            kind = document.get("node_type") if version == 3 else name[2:]
            if kind not in ("array", "group") or document.get("zarr_format") != version:
                raise StoreError(
                    f"{join(self.store.name, join(path, name))} is not valid metadata: zarr_format "
                    f"is {brief(document.get('zarr_format'))} and the node type {brief(kind)}"
                )
            self._version = version
            return Node(kind == "array", version, document)
        return None

    def _document(self, key: str) -> Document | None:
        if isinstance(known := self._consolidated.get(key), dict):
            return known
        try:
            data = self.store.read(key, limits.METADATA_BYTES)
            return None if data is None else parse_document(data)
        except NotADirectoryError:  # a stray file beside the arrays
            return None
        except (OSError, StoreError) as error:
            raise located(error, f"metadata {join(self.store.name, key)}") from error

    def _consolidate(self, path: str) -> bool:
        """Take in the group's consolidated metadata, if it has any."""
        node = self.node(path)
        if node is not None and node.version == 3:
            summary, suffix = node.document.get("consolidated_metadata"), "/zarr.json"
        else:
            summary, suffix = self._document(join(path, ".zmetadata")), ""
        documents = summary.get("metadata") if isinstance(summary, dict) else None
        if not isinstance(documents, dict):
            return False
        self._consolidated.update({join(path, k + suffix): v for k, v in documents.items()})
        return True
