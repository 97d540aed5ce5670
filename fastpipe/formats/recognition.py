"""Which format a folder, a file or an object holds, judged by its content."""

import errno
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.formats.hdf5 import Hdf5Format
from fastpipe.formats.hdf5.signature import SUFFIXES as HDF5_SUFFIXES
from fastpipe.formats.images.source import ImageFormat
from fastpipe.formats.lerobot import LeRobotFormat
from fastpipe.formats.npy import NpyFormat
from fastpipe.formats.protocol import Format, Source
from fastpipe.formats.zarr.source import ZarrFormat
from fastpipe.stores.access import Access
from fastpipe.stores.base import Store, join
from fastpipe.stores.failures import located, locating
from fastpipe.stores.foreign_files import OTHER_FORMATS, is_pointer, refuse_lookalike
from fastpipe.stores.globs import is_pattern, match_keys, natural_order
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.parallel import map_concurrently

# Tried in this order. Those that must list a folder come last.
FORMATS: tuple[type[Format], ...] = (
    ZarrFormat,
    LeRobotFormat,
    Hdf5Format,
    NpyFormat,
    ImageFormat,
)
_MOST_NEIGHBOURS = 200
_TEXT_BYTES = bytes([9, 10, 13, *range(32, 256)])
# Content decides the format. A suffix only says what to try first, which saves round trips.
_FILE_SUFFIXES = (".npy", ".npz", *HDF5_SUFFIXES)

Found = Sequence[Source]


def is_zip_name(path: str) -> bool:
    return path.lower().endswith(".zip")


def is_file_name(path: str) -> bool:
    return path.lower().endswith(_FILE_SUFFIXES)


def is_outage(error: OSError) -> bool:
    """Whether a server failed, and so said nothing of what it holds."""
    return error.errno in (errno.EIO, errno.ETIMEDOUT)


class Recogniser:
    """Finds the format that opens a source. A zip is treated as the folder that it holds."""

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
        try:
            self._access.zip(store, key)  # a zip is known by its end, and may begin with anything
        except StoreError:
            if is_zip_name(key) and not _lookalike(store, key):
                raise
            raise explain_file(store, key) from None
        return self._zip(store, key, inner)

    def open_files(self, files: Sequence[tuple[Store, str]], inner: str) -> Found:
        """Opens a glob's matches. A file is skipped if no file with its suffix is a source."""
        is_remote = any(store.is_remote for store, _ in files)
        opened = map_concurrently(lambda file: self._file(*file, inner), files, is_remote)
        suffixes = [os.path.splitext(key)[1] for _, key in files]
        wanted = {suffix for suffix, found in zip(suffixes, opened, strict=True) if found}
        return [
            source
            for file, suffix, found in zip(files, suffixes, opened, strict=True)
            if suffix in wanted
            for source in found or self.open_file(*file, inner)
        ]

    def probe_file(self, store: Store, key: str, inner: str) -> Found | None:
        """Opens a name on a server as a file. None if it is no file, and so may be a folder."""
        try:
            file = StoredFile.find(store, key)
        except (OSError, StoreError) as error:
            if is_file_name(key) and (isinstance(error, StoreError) or is_outage(error)):
                raise located(error, join(store.name, key)) from error
            return None
        if file is None:
            return None
        if found := self._known_file(file, inner):
            return found
        # A server may answer for a folder with an index page, which is text, or with nothing.
        if file.head.translate(None, _TEXT_BYTES) or is_pointer(file.head):
            raise explain_file(store, key)
        return None

    def open_remote(self, store: Store, path: str) -> Found:
        """`path` may hold globs, and may lead into a file."""
        parts = path.split("/")
        cut = next((at + 1 for at, part in enumerate(parts) if is_zip_name(part)), len(parts))
        outer, inner = "/".join(parts[:cut]), "/".join(parts[cut:])
        if not is_pattern(outer) or ("*" not in outer and self._folder(store, outer)):
            return self._folder_or_zip(store, outer, inner)

        def open_matches() -> Found:
            paths = _matches(store, outer)
            opened = map_concurrently(
                lambda match: self._folder_or_zip(store, match, inner), paths, store.is_remote
            )
            return [source for found in opened for source in found]

        return folder_or_file(
            parts[:cut], open_matches, lambda at: self._in_files(store, parts, at)
        )

    def _in_files(self, store: Store, parts: Sequence[str], at: int) -> Found | None:
        """Tries `parts[at]` as the name of files, and the later parts as a path inside them."""
        outer, inner = "/".join(parts[: at + 1]), "/".join(parts[at + 1 :])
        try:
            files = [(store, key) for key in _matches(store, outer)]
        except OSError:
            return None
        first = self.probe_file(*files[0], inner)
        return self.open_files(files, inner) if first and len(files) > 1 else first

    def _ask(self, ask: Callable[[Format], Found | None]) -> Found | None:
        return next(filter(None, map(ask, self._formats)), None)

    def _folder(self, store: Store, path: str) -> Found | None:
        return self._ask(lambda format: format.open_folder(store, path))

    def _file(self, store: Store, key: str, inner: str) -> Found | None:
        with locating(join(store.name, key)):
            file = StoredFile.find(store, key)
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
        parts = path.split("/")

        def open_folders() -> Found:
            if is_pattern(inner) and not self._folder(store, path):
                return [
                    s for match in _matches(store, path) for s in self.open_folder(store, match)
                ]
            return self.open_folder(store, path)

        return folder_or_file(parts, open_folders, lambda at: self._in_files(store, parts, at))

    def _explain_folder(self, store: Store, path: str) -> OSError:
        name, names, below = join(store.name, path), [], []
        with suppress(OSError, StoreError):
            names = sorted(itertools.islice(store.children(path), _MOST_NEIGHBOURS))
            below = [n for n in names if is_zip_name(n) or self._folder(store, join(path, n))]
        if {"snapshots", "manifests"} <= set(names):
            return FileNotFoundError(
                f"{name} is an Icechunk repository: open a session, and pass its `store`"
            )
        if not below:
            return FileNotFoundError(
                f"there is no store at {name}: it has no zarr.json, .zgroup or .zarray, and no "
                "files of another format that fastpipe reads. If it was copied, were the files "
                f"that start with a dot left behind? {OTHER_FORMATS}"
            )
        below.sort(key=natural_order)
        suffixes = {os.path.splitext(child)[1] for child in below}
        pattern = f"{name}/*{suffixes.pop() if len(suffixes) == 1 else ''}"
        return FileNotFoundError(
            f"{name} is not a store itself, but holds some, such as {below[0]}. "
            f'Name one of them, or join them all with the glob "{pattern}"'
        )


def folder_or_file(
    names: Sequence[str], as_folder: Callable[[], Found], as_file: Callable[[int], Found | None]
) -> Found:
    """Opens a path on a server or in a zip, where any of its `names` may turn out to be a file.

    `as_file(at)` tries `names[at]` as one. Names with a known suffix are tried first, then the
    whole path as a folder, then the other names.
    """
    likely = [at for at, name in enumerate(names) if is_file_name(name)]
    if found := next(filter(None, map(as_file, likely)), None):
        return found
    try:
        return as_folder()
    except OSError as error:
        if is_outage(error):
            raise
        possible = (at for at, name in enumerate(names) if "." in name or at == len(names) - 1)
        others = (at for at in possible if at not in likely and not is_zip_name(names[at]))
        if found := next(filter(None, map(as_file, others)), None):
            return found
        raise


def explain_file(store: Store, key: str) -> Exception:
    """The error for a file that none of our formats knows."""
    cause = f"it is not a zip, a .npy file or HDF5. {OTHER_FORMATS}"
    if is_file_name(key):
        cause = "it is empty, damaged, or not in the format that its name suggests"
    return located(_lookalike(store, key) or StoreError(cause), join(store.name, key))


def _lookalike(store: Store, key: str) -> StoreError | None:
    try:
        with suppress(OSError):
            refuse_lookalike(bytes(store.read_range(key, 0, 512) or b""))
    except StoreError as error:
        return error
    return None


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
