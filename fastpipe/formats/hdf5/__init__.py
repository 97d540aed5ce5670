"""HDF5 and netCDF-4. h5py finds where the values lie, and we read them without its lock.

Recognising a file needs no h5py. The modules that import it are loaded only once there is one.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.formats.hdf5.signature import SUFFIXES, find_superblock, require_superblock, suffix_of
from fastpipe.formats.protocol import Format, Source
from fastpipe.stores.base import Store, join
from fastpipe.stores.failures import locating
from fastpipe.stores.globs import natural_order
from fastpipe.stores.local.folder import FolderStore
from fastpipe.stores.stored_file import StoredFile
from fastpipe.support.extras import is_from, require
from fastpipe.support.parallel import map_concurrently

_MOST_SUFFIXES_TRIED = 16


class Hdf5Format(Format):
    def open_file(self, file: StoredFile, inner: str) -> Sequence[Source] | None:
        return None if find_superblock(file) is None else _open(file, inner)

    def open_folder(self, store: Store, path: str) -> Sequence[Source] | None:
        try:
            # macOS adds "._" files.
            names = {name for name in store.children(path) if not name.startswith(".")}
        except OSError:
            return None
        keys = [join(path, name) for name in sorted(names, key=natural_order)]
        suffixes = {*SUFFIXES, *_unusual_suffixes(store, keys)}
        wanted = [key for key in keys if suffix_of(key) in suffixes]
        opened = map_concurrently(lambda key: _open_key(store, key, ""), wanted, store.is_remote)
        return [source for found in opened for source in found] or None

    def open_object(self, value: Any) -> Sequence[Source] | None:
        if not is_from(type(value), "h5py"):
            return None
        from fastpipe.formats.hdf5.layouts import place_of

        place = place_of(value)
        if place is None:
            return None
        folder, name = os.path.split(place[0])
        return _open_key(FolderStore(folder), name, place[1])


def _open(file: StoredFile, inner: str) -> Sequence[Source]:
    require("h5py", extra="hdf5", purpose=f"Reading {file.name}")
    from fastpipe.formats.hdf5.layouts import sources_in

    return sources_in(file, inner)


def _open_key(store: Store, key: str, inner: str) -> Sequence[Source]:
    with locating(join(store.name, key)):
        file = StoredFile.find(store, key)
        if file is not None:
            require_superblock(file)  # a pointer or netCDF-3 is named before h5py is asked for
    return [] if file is None else _open(file, inner)


def _unusual_suffixes(store: Store, keys: Sequence[str]) -> Iterator[str]:
    """If no file has a usual HDF5 suffix, the suffixes whose first file is HDF5 by content."""
    firsts = {suffix_of(key): key for key in reversed(keys)}
    if firsts.keys() & set(SUFFIXES) or len(firsts) > _MOST_SUFFIXES_TRIED:
        return
    for suffix, key in firsts.items():
        with suppress(OSError, StoreError):
            if (file := StoredFile.find(store, key)) and find_superblock(file) is not None:
                yield suffix
