"""From whatever the user names to opened sources."""

import difflib
import itertools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from urllib.request import url2pathname

from fastpipe.errors import StoreError
from fastpipe.formats.protocol import Source
from fastpipe.formats.zarr.hierarchy import Hierarchy
from fastpipe.formats.zarr.source import Joined, ZarrSource
from fastpipe.formats.zarr.zarr_python import unwrap
from fastpipe.stores.base import Store, join
from fastpipe.stores.concurrent import map_concurrently
from fastpipe.stores.failures import located
from fastpipe.stores.folder import FolderStore
from fastpipe.stores.globs import is_pattern, match_files, match_keys, natural_order
from fastpipe.stores.redaction import scrub, without_credentials
from fastpipe.stores.remote import Connection, RemoteStore, split_options
from fastpipe.stores.zip import ZipStore
from fastpipe.stores.zip_directory import Directory
from fastpipe.support.extras import require

_URL = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+)://")
_LIBRARIES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_MOST_NEIGHBOURS = 200

Found = list[tuple[Hierarchy, str]]


def open_sources(source: Any, storage_options: Mapping[str, Any] | None = None) -> list[Source]:
    """Open a path, URL, glob, zarr object or list of these, read-only, in the order of joining."""
    places = _Opener(storage_options).open(source)
    joined = Joined(places)
    return [ZarrSource(*place, joined) for place in places]


class _Opener:
    """Lets the sources of one call share their zips' directories and their connections."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options, self._patience = split_options(storage_options)
        self._zips: dict[str, Hierarchy] = {}
        self._connections: dict[Any, Connection] = {}

    def open(self, source: Any) -> Found:
        if isinstance(source, list | tuple):
            if not source:
                raise ValueError("the list of sources is empty")
            are_urls = all(isinstance(item, str) and _URL.match(item) for item in source)
            opened = map_concurrently(self.open, source) if are_urls else map(self.open, source)
            return [place for found in opened for place in found]
        if type(source).__module__.startswith(("upath", "cloudpathlib")):
            source = str(source)
        if isinstance(source, str | os.PathLike):
            text = os.fsdecode(source)
            if text.startswith("file://"):
                return self._local(url2pathname(text.removeprefix("file://")))
            return self._url(text) if _URL.match(text) else self._local(text)
        return self._object(source)

    def _object(self, source: Any) -> Found:
        found = unwrap(source)
        if found is None:
            raise TypeError(
                "a source is a path, a URL, a glob, a zarr group, array or store, or a list of "
                f"these, not a {type(source).__name__}. For data in memory, use PreloadedLoader"
            )
        backing, path = found.backing, found.path.strip("/")
        if isinstance(backing, tuple):
            system, root = backing
            if type(system).__name__ != "LocalFileSystem":
                url = root if "://" in root else system.unstrip_protocol(root)
                backing = RemoteStore(self._connection(system), root, url)
            else:
                backing = root
        if isinstance(backing, Store):
            return [_existing(Hierarchy(backing, found.version), path)]
        if os.path.isfile(backing):
            return [_existing(self._local_zip(backing, found.open_zip), path)]
        return [_existing(Hierarchy(FolderStore(backing), found.version), path)]

    def _local(self, text: str) -> Found:
        if not text:
            raise FileNotFoundError("the path of the store is empty")
        path = text if os.path.lexists(text) else os.path.expanduser(text)
        if os.path.isdir(path):
            return [_existing(Hierarchy(FolderStore(path)), "")]
        for file in (Path(path), *Path(path).parents):
            if file.is_file():
                return _inside_zip(self._local_zip(str(file)), Path(path).relative_to(file).parts)
        if not is_pattern(path):
            raise _no_such_path(path)
        outer, inner = _split_at_zip(path)
        # A stray file among the matches is passed over. A stray folder may be a lost episode.
        matches = [m for m in match_files(outer) if not os.path.isfile(m) or _is_zip_name(m)]
        if not matches:
            raise FileNotFoundError(f"no store matches {os.path.abspath(path)}")
        return [place for match in matches for place in self._local(join(match, inner))]

    def _local_zip(self, path: str, unfinished: Any = None) -> Hierarchy:
        folder, name = os.path.split(os.path.abspath(path))
        if name in ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"):
            raise StoreError(f"{path} is a store's metadata: name its folder, {folder}")
        directory = unfinished and Directory(unfinished.infolist())
        return self._zip(ZipStore(FolderStore(folder), name, directory))

    def _zip(self, store: ZipStore) -> Hierarchy:
        if store.name not in self._zips:
            try:
                store.children("")
            except (OSError, StoreError) as error:
                raise located(error, store.name) from error
            self._zips[store.name] = Hierarchy(store)
        return self._zips[store.name]

    def _url(self, url: str) -> Found:
        protocol = url.partition("://")[0]
        is_http = protocol in ("http", "https")
        if protocol in _LIBRARIES and not is_http and without_credentials(url) != url:
            raise ValueError(f"{without_credentials(url)}: put its credentials in storage_options")
        base, mark, query = url.partition("?") if is_http else (url, "", "")
        parts = base.rstrip("/").split("/")
        special = (i for i, p in enumerate(parts) if i > 2 and (is_pattern(p) or _is_zip_name(p)))
        cut = len(parts) if "::" in url and not is_http else next(special, len(parts))
        rest = unquote("/".join(parts[cut:])) if is_http else "/".join(parts[cut:])
        store = self._remote("/".join(parts[:cut]) + mark + query)
        outer, inner = _split_at_zip(rest)
        paths = [outer]
        if is_pattern(outer) and ("*" in outer or Hierarchy(store).node(outer) is None):
            paths = _matches(store, outer)

        def open_path(path: str) -> Found:
            if _is_zip_name(path):
                return _inside_zip(self._zip(ZipStore(store, path)), inner.split("/"))
            return [_existing(Hierarchy(store), path)]

        return [place for found in store.map(open_path, paths) for place in found]

    def _remote(self, url: str) -> RemoteStore:
        purpose = f"Reading {without_credentials(url)}"
        fsspec = require("fsspec", extra="remote", purpose=purpose)
        if library := _LIBRARIES.get(url.partition("://")[0]):
            require(library, extra="remote", purpose=purpose)
        try:
            system, root = fsspec.core.url_to_fs(url, **self._options)
            return RemoteStore(self._connection(system), root, url)
        except ImportError:
            raise
        except Exception as error:
            cause = scrub(f"{type(error).__name__}: {error}", [url, self._options])
        raise ValueError(f"cannot open {without_credentials(url)}: {cause}")

    def _connection(self, system: Any) -> Connection:
        name = (type(system), repr(system.storage_args), repr(system.storage_options))
        return self._connections.setdefault(name, Connection(system, self._patience))


def _is_zip_name(path: str) -> bool:
    return path.lower().endswith(".zip")


def _split_at_zip(path: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*?\.zip)[/\\](.*)", path, re.IGNORECASE)
    return (match[1], match[2]) if match else (path, "")


def _inside_zip(hierarchy: Hierarchy, parts: tuple[str, ...] | list[str]) -> Found:
    root, inner = "", "/".join(parts)
    # Zipping a store's folder, rather than its contents, puts the store one level down.
    while hierarchy.node(root) is None and len(names := hierarchy.children(root)) == 1:
        if inner.split("/")[0] == names[0]:
            break
        root = join(root, names[0])
    path = join(root, inner)
    if is_pattern(inner) and hierarchy.node(path) is None:
        return [_existing(hierarchy, match) for match in _matches(hierarchy.store, path)]
    return [_existing(hierarchy, path)]


def _matches(store: Store, pattern: str) -> list[str]:
    try:
        paths = [path for path in match_keys(store, pattern) if not path.endswith("zarr.json")]
    except OSError as error:
        raise located(error, f"cannot list {join(store.name, pattern)}") from error
    if not paths:
        raise FileNotFoundError(f"no store matches {join(store.name, pattern)}")
    return paths


def _existing(hierarchy: Hierarchy, path: str) -> tuple[Hierarchy, str]:
    if hierarchy.node(path) is not None:
        return hierarchy, path
    store = hierarchy.store
    name, below = join(store.name, path), []
    with suppress(OSError, StoreError):
        names = itertools.islice(store.children(path), _MOST_NEIGHBOURS)
        below = [n for n in names if _is_zip_name(n) or Hierarchy(store).node(join(path, n))]
    if not below:
        raise FileNotFoundError(
            f"there is no Zarr store at {name}: it has no zarr.json, .zgroup or .zarray. "
            "If it was copied, were the files that start with a dot left behind?"
        )
    below.sort(key=natural_order)
    suffixes = {os.path.splitext(child)[1] for child in below}
    pattern = f"{name}/*{suffixes.pop() if len(suffixes) == 1 else ''}"
    raise FileNotFoundError(
        f"{name} is not a Zarr store itself, but holds some, such as {below[0]}. "
        f'Name one of them, or join them all with the glob "{pattern}"'
    )


def _no_such_path(path: str) -> OSError:
    absent = Path(os.path.abspath(path))
    message = f"there is no Zarr store at {absent}: the path does not exist."
    while not absent.parent.exists() and absent.parent != absent:
        absent = absent.parent
    with suppress(OSError):
        for nearest in difflib.get_close_matches(absent.name, os.listdir(absent.parent), n=1):
            message += f" Did you mean {absent.parent / nearest}?"
    return FileNotFoundError(message)
