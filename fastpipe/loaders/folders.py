"""The arguments `cache_dir` and `decoded_dir`: where they may lie, and whether they apply."""

import os
from collections.abc import Iterable
from pathlib import Path

from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.engine.costs import sampled_bands
from fastpipe.errors import warn
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.support.sizes import parse_size

Folder = str | os.PathLike[str] | None
_MARKERS = ("zarr.json", ".zgroup", ".zarray", "meta/info.json")  # of a store's own folders


def outside_any_store(decoded_dir: Folder, cache_size: int | str) -> DecodedDir | None:
    """For a dataset whose sources are not known."""
    if decoded_dir is None:
        return None
    path = Path(decoded_dir).expanduser().resolve()
    stores = [str(at) for at in (path, *path.parents) if any((at / n).exists() for n in _MARKERS)]
    _check_apart("decoded_dir", decoded_dir, stores)
    return DecodedDir(decoded_dir, parse_size(cache_size, "cache_size"))


def _check_apart(
    argument: str, folder: str | os.PathLike[str], sources: Iterable[str | None]
) -> None:
    path = Path(folder).expanduser().resolve()
    for source in set(map(str, (path, *path.parents))).intersection(sources):
        raise ValueError(
            f"{argument}={os.fspath(folder)!r} lies inside {source}, and a source is never written "
            "to. Choose a folder elsewhere."
        )


def with_folders(
    dataset: ChunkDataset, cache_dir: Folder, decoded_dir: Folder, cache_size: int | str
) -> tuple[list[Field], DecodedDir | None]:
    """The dataset's fields as they read through `cache_dir`, and `decoded_dir` opened."""
    limit, disk = parse_size(cache_size, "cache_size"), None
    columns = [field.column for field in dataset.fields if field.column]
    for argument, folder in {"cache_dir": cache_dir, "decoded_dir": decoded_dir}.items():
        if folder is not None:
            _check_apart(argument, folder, [source.local_path for source in dataset.table.sources])
    if decoded_dir is not None:
        disk = DecodedDir(decoded_dir, limit)
        if not any(disk.key(*band) for column in columns for band in sampled_bands(column)):
            warn(
                "decoded_dir has no effect on this data. It keeps only local, compressed arrays of "
                "numbers, LeRobot's cameras, and ImageFiles that have resize=. For remote chunks "
                "there is cache_dir."
            )
    if cache_dir is None:
        return dataset.fields, disk
    if not any(column.is_remote for column in columns):
        warn(
            "cache_dir has no effect on this data. It keeps only remote Zarr, HDF5 and .npy data. "
            "For LeRobot's cameras and local chunks there is decoded_dir."
        )
    return dataset.with_cache_dir(cache_dir, limit).fields, disk
