"""From whatever the user names to opened sources."""

import glob
import os
from collections.abc import Mapping
from typing import Any

from fastpipe.storage.hierarchy import Hierarchy
from fastpipe.storage.interface import Source
from fastpipe.storage.source import ZarrSource, natural_order
from fastpipe.storage.stores.folder import FolderStore


def open_sources(source: Any, storage_options: Mapping[str, Any] | None = None) -> list[Source]:
    if isinstance(source, list | tuple):
        return [opened for item in source for opened in open_sources(item, storage_options)]
    path = os.path.expanduser(os.fspath(source))
    paths = [path] if os.path.exists(path) else sorted(glob.glob(path), key=natural_order)
    hierarchies = [Hierarchy(FolderStore(path)) for path in paths]
    if not paths or any(hierarchy.node("") is None for hierarchy in hierarchies):
        raise FileNotFoundError(f"there is no Zarr store at {path}")
    return [ZarrSource(hierarchy, "") for hierarchy in hierarchies]
