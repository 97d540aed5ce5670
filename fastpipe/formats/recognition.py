"""Which format a folder, a file or an object holds, judged by its content."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.formats.hdf5 import Hdf5Format
from fastpipe.formats.lerobot import LeRobotFormat
from fastpipe.formats.npy import NpyFormat
from fastpipe.formats.protocol import Format, Source
from fastpipe.formats.zarr.source import ZarrFormat
from fastpipe.stores.access import Access
from fastpipe.stores.base import Store, join
from fastpipe.stores.concurrent import map_concurrently
from fastpipe.stores.failures import located
from fastpipe.stores.globs import is_pattern, match_keys, natural_order
from fastpipe.stores.stored_file import StoredFile

# Asked in this order. Those that need a folder listed come last.
FORMATS: tuple[type[Format], ...] = (
    ZarrFormat,
    LeRobotFormat,
    Hdf5Format,
    NpyFormat,
)
_MOST_NEIGHBOURS = 200

Found = Sequence[Source]


def is_zip_name(path: str) -> bool:
    return path.lower().endswith(".zip")


class Recogniser:
    """A zip is no format: it holds a folder, which is recognised like any other."""

    def __init__(self, access: Access) -> None:
        self._access, self._formats = access, [kind(access) for kind in FORMATS]

    def open_object(self, value: Any) -> Found:
        if found := self._ask(lambda format: format.open_object(value)):
            return found
        raise TypeError(
            "a source is a path, a URL, a glob, a zarr group, array or store, an h5py object, or a "
            f"list of these, not a {type(value).__name__}. For data in memory, use PreloadedLoader"
        )

    def open_folder(self, store: Store, path: str) -> Found:
        if found := self._folder(store, path):
            return found
        raise self._explain_folder(store, path)

    def open_file(self, store: Store, key: str, inner: str) -> Found:
        if found := self._file(store, key, inner):
            return found
        return self._zip(store, key, inner)  # which may begin with anything, and explains itself

    def open_files(self, files: Sequence[tuple[Store, str]], inner: str) -> Found:
        """A glob's matches, without the strays: those named unlike any that a format knows."""
        if any(store.is_remote for store, _ in files):
            opened = map_concurrently(lambda file: self._file(*file, inner), files)
        else:
            opened = [self._file(*file, inner) for file in files]
        suffixes = [os.path.splitext(key)[1] for _, key in files]
        wanted = {suffix for suffix, found in zip(suffixes, opened, strict=True) if found}
        return [
            source
            for file, suffix, found in zip(files, suffixes, opened, strict=True)
            if suffix in wanted
            for source in found or self.open_file(*file, inner)
        ]

    def probe_file(self, store: Store, key: str, inner: str) -> Found | None:
        """For a name on a server that may be no file at all."""
        try:
            file = StoredFile.find(store, key)
        except (OSError, StoreError):
            return None
        return file and self._known_file(file, inner)

    def open_remote(self, store: Store, path: str) -> Found:
        """`path` may hold globs, and may lead into a file."""
        parts = path.split("/")
        cut = next((at + 1 for at, part in enumerate(parts) if is_zip_name(part)), len(parts))
        outer, inner = "/".join(parts[:cut]), "/".join(parts[cut:])
        if not is_pattern(outer) or ("*" not in outer and self._folder(store, outer)):
            return self._folder_or_zip(store, outer, inner)
        try:
            paths = _matches(store, outer)
            opened = store.map(lambda match: self._folder_or_zip(store, match, inner), paths)
            return [source for found in opened for source in found]
        except OSError:
            for at in (at for at, part in enumerate(parts, 1) if "." in part or at == len(parts)):
                files = []
                with suppress(OSError):
                    files = [(store, key) for key in _matches(store, "/".join(parts[:at]))]
                if files and self.probe_file(*files[0], "/".join(parts[at:])):
                    return self.open_files(files, "/".join(parts[at:]))
            raise

    def _ask(self, ask: Callable[[Format], Found | None]) -> Found | None:
        return next(filter(None, map(ask, self._formats)), None)

    def _folder(self, store: Store, path: str) -> Found | None:
        return self._ask(lambda format: format.open_folder(store, path))

    def _file(self, store: Store, key: str, inner: str) -> Found | None:
        try:
            file = StoredFile.find(store, key)
        except (OSError, StoreError) as error:
            raise located(error, join(store.name, key)) from error
        return file and self._known_file(file, inner)

    def _known_file(self, file: StoredFile, inner: str) -> Found | None:
        if file.head.startswith(b"PK\x03\x04"):
            return self._zip(file.store, file.key, inner)
        return self._ask(lambda format: format.open_file(file, inner))

    def _folder_or_zip(self, store: Store, path: str, inner: str) -> Found:
        return self._zip(store, path, inner) if is_zip_name(path) else self.open_folder(store, path)

    def _zip(self, container: Store, key: str, inner: str) -> Found:
        store, root = self._access.zip(container, key), ""
        # Zipping a store's folder, rather than its contents, puts the store one level down.
        while len(names := _visible(store, root)) == 1 and not self._folder(store, root):
            if inner.split("/")[0] == names[0] or not _visible(store, join(root, names[0])):
                break
            root = join(root, names[0])
        path = join(root, inner)
        if is_pattern(inner) and not self._folder(store, path):
            return [s for match in _matches(store, path) for s in self.open_folder(store, match)]
        return self.open_folder(store, path)

    def _explain_folder(self, store: Store, path: str) -> OSError:
        name, below = join(store.name, path), []
        with suppress(OSError, StoreError):
            names = itertools.islice(store.children(path), _MOST_NEIGHBOURS)
            below = [n for n in names if is_zip_name(n) or self._folder(store, join(path, n))]
        if not below:
            return FileNotFoundError(
                f"there is no store at {name}: it has no zarr.json, .zgroup or .zarray, and no "
                "files of another format that fastpipe reads. If it was copied, were the files "
                "that start with a dot left behind?"
            )
        below.sort(key=natural_order)
        suffixes = {os.path.splitext(child)[1] for child in below}
        pattern = f"{name}/*{suffixes.pop() if len(suffixes) == 1 else ''}"
        return FileNotFoundError(
            f"{name} is not a store itself, but holds some, such as {below[0]}. "
            f'Name one of them, or join them all with the glob "{pattern}"'
        )


def _visible(store: Store, path: str) -> list[str]:
    return [name for name in store.children(path) if name not in (".DS_Store", "__MACOSX")]


def _matches(store: Store, pattern: str) -> list[str]:
    try:
        paths = [path for path in match_keys(store, pattern) if not path.endswith("zarr.json")]
    except OSError as error:
        raise located(error, f"cannot list {join(store.name, pattern)}") from error
    if not paths:
        raise FileNotFoundError(f"no store matches {join(store.name, pattern)}")
    return paths
