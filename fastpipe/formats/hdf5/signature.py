"""Recognising an HDF5 file without h5py."""

import os

from fastpipe.errors import StoreError
from fastpipe.stores.foreign_files import refuse_lookalike
from fastpipe.stores.stored_file import StoredFile

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# A file with one of these that is not HDF5 is reported as damaged. Others are judged by content.
SUFFIXES = (".h5", ".hdf5", ".he5", ".hdf", ".nc", ".nc4")


def suffix_of(key: str) -> str:
    return os.path.splitext(key)[1].lower()


def find_superblock(file: StoredFile) -> int | None:
    """Where HDF5's own bytes begin: at 0, or after a userblock of 512, 1024, 2048... bytes."""
    start = 0
    while True:
        if start < len(file.head):
            found = file.head[start : start + len(_SIGNATURE)]
        elif file.path is not None or suffix_of(file.key) in SUFFIXES:
            found = bytes(file.store.read_range(file.key, start, len(_SIGNATURE)) or b"")
        else:
            return None
        if len(found) < len(_SIGNATURE):
            return None
        if found == _SIGNATURE:
            return start
        start = 2 * start or 512


def require_superblock(file: StoredFile) -> int:
    start = find_superblock(file)
    if start is None:
        refuse_lookalike(file.head)
        raise StoreError("it is empty, damaged or not HDF5. Copy it again, or move it away")
    return start
