"""Notices an edit to any row of a dataset, without computing its samples."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from zlib_ng import zlib_ng

from fastpipe.convert.target import is_store
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import is_from_a_format
from fastpipe.datasets.fingerprint import fingerprint
from fastpipe.formats import Source, open_sources
from fastpipe.formats.arrays.array import ReadOnlyNode
from fastpipe.formats.images.source import ImageSource
from fastpipe.stores.local.stamps import Stamp
from fastpipe.support.extras import is_from
from fastpipe.support.files import local_path

_DEPTH = 10
_BLOCK_BYTES = 2**24
_SHORT = 32  # so short a container is cheaper to walk again than to remember


class _Stored(str):
    """A file of stored data, or a folder that holds nothing else."""


def stamp_of(dataset: Any, output: Path) -> str:
    """A hash of the arrays and lists that it holds, and the sizes and times of the files it names.

    Folders whose path begins with `output` are passed over, since the caller writes to those.
    """
    digest, named = hashlib.sha256(), set[str]()
    for value in _values(dataset, {}, _DEPTH):
        if isinstance(value, _Stored):
            named.add(value)
        elif isinstance(value, str | os.PathLike):
            digest.update(f"{str(value)!a},".encode())
            if (path := local_path(value)) and (os.path.isfile(path) or is_store(path)):
                named.add(path)
        else:
            digest.update(value if isinstance(value, bytes) else f"{value},".encode())
    for file in sorted({file for path in named for file in _files_at(path, str(output))}):
        with suppress(OSError):
            digest.update(f"{file!a} {Stamp.of(file).version},".encode())
    return digest.hexdigest()


def _values(part: Any, seen: dict[int, tuple[int, Any]], depth: int) -> Iterator[Any]:
    """`seen` numbers the parts that have been walked, and holds them so that no id is reused."""
    if isinstance(part, str | bytes | int | float | np.generic | os.PathLike):
        yield part
    elif id(part) in seen:
        yield seen[id(part)][0]
    elif depth and (inside := _inside(part)) is not None:
        if not (isinstance(part, dict | list | tuple) and len(part) <= _SHORT):
            seen[id(part)] = len(seen), part
        for inner in inside:
            yield from _values(inner, seen, depth - 1)


def _inside(part: Any) -> Iterable[Any] | None:
    if isinstance(part, dict | list | tuple):
        return part.values() if isinstance(part, dict) else part
    if isinstance(part, np.memmap) and part.filename:
        return [part.filename]
    if is_from(type(part), "pandas") or (isinstance(part, np.ndarray) and part.dtype.hasobject):
        return [np.asarray(part).tolist()]
    if isinstance(part, np.ndarray | torch.Tensor):
        return _checksums(part)
    if isinstance(part, ChunkDataset):
        return _stored(part)
    if isinstance(part, ImageSource):
        return part.files.stamps(np.arange(len(part.files))), part.labels
    if isinstance(part, Source):
        return map(_Stored, part.files_of(""))
    if is_from_a_format(part):
        with suppress(OSError, TypeError, ValueError):
            return open_sources(part)
        return None
    attributes = list(getattr(part, "__dict__", {}).values())
    if isinstance(part, ReadOnlyNode):
        return [value for value in attributes if isinstance(value, Source)]
    if hasattr(type(part), "__getitem__"):
        # A dataset's own numbers are counters, or settings that show in any recomputed batch.
        return [value for value in attributes if not isinstance(value, int | float)]
    return attributes if dataclasses.is_dataclass(type(part)) else None


def _checksums(values: Any) -> Iterator[int]:
    is_tensor = torch.is_tensor(values)
    if is_tensor and (values.layout is not torch.strided or values.is_meta or values.is_nested):
        return
    values = values if values.ndim else values[None]
    step = max(1, _BLOCK_BYTES // max(1, values[:1].nbytes))
    for start in range(0, len(values), step):
        block = values[start : start + step]
        if is_tensor:
            block = torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block.detach())
            block = block.view(torch.uint8).numpy()
        yield zlib_ng.crc32(block.tobytes())


def _stored(dataset: ChunkDataset) -> Iterator[Any]:
    yield fingerprint(dataset.fields, dataset.index)
    yield [values.values for values in dataset.table.episode_values.values()]
    for name, column in dataset.table.columns.items():
        for source, array in zip(dataset.table.sources, column.arrays, strict=True):
            if isinstance(source, ImageSource):
                yield source
            elif files := source.files_of(source.path_of(name) or ""):
                yield from map(_Stored, files)
            elif not array.is_remote:  # which would cost a request for each chunk
                for band in range(array.band_count):
                    yield array.identity(band) or list(_values(array.new_band(band), {}, _DEPTH))


def _files_at(path: str, output: str) -> Iterator[str]:
    path = os.path.realpath(path)
    if not os.path.isdir(path):
        yield path
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not os.path.join(parent, name).startswith(output)]
        yield from (os.path.join(parent, name) for name in names)
