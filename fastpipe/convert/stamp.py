"""What a dataset reads, found without computing a sample: its folders, and a hash of its data."""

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
from fastpipe.loaders.preloaded import PreloadedDataset
from fastpipe.loaders.stage import Stage, StageIterator
from fastpipe.stores.local.stamps import Stamp
from fastpipe.support.extras import is_from
from fastpipe.support.files import local_path
from fastpipe.support.held import SCALARS, objects_held_by, parts_of

_DEPTH = 10
_BLOCK_BYTES = 2**24


class _Stored(str):
    """A file of stored data, or a folder that holds nothing else."""


def folders_read(dataset: Any) -> Iterator[Path]:
    """The folders on this machine that the dataset refers to."""
    found: set[str] = set()
    for part in _everything_in(dataset):
        if isinstance(part, str | os.PathLike):
            found.add(local_path(part) or "")
        elif isinstance(part, ChunkDataset):
            found.update(source.local_path or "" for source in part.table.sources)
        elif isinstance(part, Source):
            found.add(part.local_path or "")
        elif not isinstance(part, (*SCALARS, tuple)) and is_from_a_format(part):
            store = getattr(part, "store", part)
            found.add(str(getattr(store, "root", None) or getattr(store, "path", "")))
    return (Path(path).resolve() for path in map(os.path.expanduser, found) if os.path.isdir(path))


def stamp_of(dataset: Any, output: Path) -> str:
    """A hash of the arrays and lists that it holds, and the sizes and times of the files it names.

    Folders whose path begins with `output` are passed over, since the caller writes to those.
    """
    digest, named = hashlib.sha256(), set[str]()
    for value in _facts_in(dataset):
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


def _everything_in(dataset: Any) -> Iterator[Any]:
    return objects_held_by(dataset, _DEPTH, _inside, most=None)


def _inside(part: Any) -> Iterable[Any]:
    """`parts_of`, with a dict's keys, and without what changes while the data does not."""
    if type(part) in (list, tuple):
        return list(part)
    if isinstance(part, dict):
        return [*part, *parts_of(part)]
    if isinstance(part, np.ndarray):
        return part.flat if part.dtype.hasobject else ()
    if is_from(type(part), "pandas") and hasattr(type(part), "to_numpy"):
        return [np.asarray(part)]
    if isinstance(part, torch.nn.Module) or is_from_a_format(part):
        return ()  # other weights show in any recomputed batch
    if isinstance(part, ReadOnlyNode):
        return [value for value in vars(part).values() if isinstance(value, Source)]
    if isinstance(part, PreloadedDataset):
        return vars(part.table).values()
    if isinstance(part, Stage | StageIterator):  # a stream may take its samples from a loader
        return vars(part).values()
    if hasattr(type(part), "__getitem__") and not isinstance(part, list | tuple):
        # A dataset's own numbers are counters, or settings that show in any recomputed batch.
        return [value for value in parts_of(part) if not isinstance(value, int | float | None)]
    return parts_of(part)


def _facts_in(dataset: Any) -> Iterator[Any]:
    """Numbers, text and paths, one of which changes with an edit to the dataset."""
    for part in _everything_in(dataset):
        if part is None or isinstance(part, SCALARS):
            yield part
        elif type(part) in (dict, list, tuple):
            yield len(part)
        elif isinstance(part, np.memmap) and part.filename:
            yield part.filename
        elif isinstance(part, np.ndarray | torch.Tensor):
            yield from _checksums(part)
        elif isinstance(part, ChunkDataset):
            yield from _facts_in(list(_stored(part)))
        elif isinstance(part, ImageSource):
            yield from _facts_in([part.files.stamps(np.arange(len(part.files))), part.labels])
        elif isinstance(part, Source):
            yield from map(_Stored, part.files_of(""))
        elif is_from_a_format(part):
            with suppress(OSError, TypeError, ValueError):
                yield from _facts_in(open_sources(part))


def _checksums(values: Any) -> Iterator[int]:
    is_tensor = torch.is_tensor(values)
    if is_tensor and (values.layout is not torch.strided or values.is_meta or values.is_nested):
        return
    if not is_tensor and values.dtype.hasobject:  # its items are visited in their turn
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
                    yield array.identity(band) or list(_facts_in(array.new_band(band)))


def _files_at(path: str, output: str) -> Iterator[str]:
    path = os.path.realpath(path)
    if not os.path.isdir(path):
        yield path
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not os.path.join(parent, name).startswith(output)]
        yield from (os.path.join(parent, name) for name in names)
