"""Decides whether a store may be written at a path."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import numcodecs

from fastpipe.convert.columns import RowBlock, count_bytes
from fastpipe.errors import warn
from fastpipe.support.files import local_path
from fastpipe.support.sizes import format_size

_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_OTHER_METADATA = (".zattrs", ".zmetadata", ".DS_Store", "Thumbs.db", "desktop.ini")
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*(\.\w+\.partial)?")  # a kill leaves zarr's .partial
_COMPRESSION_SAMPLE = 2**22


def local_folder(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with links followed."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the folder to write, as str or Path; got {path!r:.80}")
    if (text := local_path(path)) is None or text.lower().endswith(".zip"):
        # Not quoted, since a URL may hold credentials.
        raise ValueError(
            "to_zarr writes a local folder, and path is a URL or a zip. Write to a folder such as "
            '"cache.zarr", then upload or zip that.'
        )
    return Path(text).expanduser().resolve()


def check_apart(target: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if _is_within(source, target) or (is_store(source) and _is_within(target, source)):
            raise ValueError(
                f"Writing to {target} would change {source}, which the dataset reads. Choose a "
                "path outside it."
            )


def check_replaceable(target: Path, overwrite: bool) -> None:
    if not target.exists():
        return
    if not is_store(target):
        raise FileExistsError(
            f"{target} exists and is not a Zarr store, so to_zarr will not replace it, even with "
            "overwrite=True. Choose a path that does not exist yet."
        )
    if not overwrite:
        raise FileExistsError(
            f"{target} exists. Open it with ChunkDataset, or pass overwrite=True to replace it."
        )
    if stray := _stray_file(target):
        raise FileExistsError(
            f"Replacing {target} would delete {stray}, which is no part of the Zarr store. Move "
            "that away, or choose another path."
        )


def check_space(folder: Path, sample: RowBlock, rows: int) -> None:
    """Refuse if `rows` rows would not fit, supposing that they compress as `sample` does."""
    free = shutil.disk_usage(folder).free
    sizes = [count_bytes(values) / len(values) * rows for values in sample]
    if sum(sizes) <= free:
        return
    likely = 0.0
    for size, values in zip(sizes, sample, strict=True):
        if values.dtype == object or not values.size:
            likely += size
        else:
            some = values.reshape(-1)[:_COMPRESSION_SAMPLE]
            likely += size * len(numcodecs.Blosc("lz4").encode(some)) / some.nbytes
    facts = (
        f"The {rows:,} rows to write hold {format_size(sum(sizes))}, about {format_size(likely)} "
        f"compressed, and {folder.parent} has {format_size(free)} free."
    )
    if likely > free:
        raise OSError(
            errno.ENOSPC,
            f"{facts} Make room, choose another disk, or store smaller values (uint8 images take "
            "a quarter of the space of float32).",
        )
    warn(f"{facts} If the disk fills up, make room and run to_zarr again: it will carry on.")


def is_store(path: str | Path) -> bool:
    return any(os.path.isfile(os.path.join(path, marker)) for marker in _MARKERS)


def _is_within(inner: Path, outer: Path) -> bool:
    """By `samefile`, since on some file systems names that differ in case are one folder."""
    return outer.exists() and any(
        folder.exists() and folder.samefile(outer) for folder in (inner, *inner.parents)
    )


def _stray_file(folder: Path) -> Path | None:
    """A file that is neither metadata nor a chunk. `zarr.open` marks any folder as a group."""
    is_array = _is_array(folder)
    for entry in folder.iterdir():
        if is_array and _CHUNK_NAME.fullmatch(entry.name):
            continue
        if entry.is_dir() and not entry.is_symlink():
            if stray := _stray_file(entry):
                return stray
        elif entry.name not in _MARKERS + _OTHER_METADATA:
            return entry
    return None


def _is_array(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array")
    except (OSError, ValueError, KeyError, TypeError):
        return (folder / ".zarray").is_file()
