"""What `to_zarr` reads: rows, by way of the user's transform."""

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fastpipe.datasets.bulk import SampleReader
from fastpipe.datasets.chunked import ZarrDataset
from fastpipe.device import Transform, move_blocking
from fastpipe.engine.budget import least_memory
from fastpipe.errors import warn
from fastpipe.loaders.chunked import ZarrChunkLoader

_READ_AHEAD = 256 * 2**20
_SEARCH_DEPTH, _SEARCH_WIDTH = 6, 20_000
_RANDOM_ADVICE = (
    "to_zarr keeps one draw for ever. Write the data without augmentation, and augment each batch "
    "with MultiCameraPipeline or a loader's transform."
)


class RowReader:
    """Batches of consecutive rows. A ZarrDataset is read without its windows."""

    def __init__(
        self,
        dataset: Any,
        transform: Transform | None,
        batch_size: int,
        num_workers: int,
        device: torch.device,
    ) -> None:
        self._transform, self.batch_size, self._device = transform, batch_size, device
        if isinstance(dataset, str | os.PathLike) or _is_from_zarr(dataset):
            dataset = ZarrDataset(dataset)
        self.dataset = dataset
        # A subclass with its own __getitem__ has samples that only it can make.
        is_zarr = getattr(type(dataset), "__getitem__", None) is ZarrDataset.__getitem__
        self.zarr: ZarrDataset | None = dataset if is_zarr else None
        self._reader = dataset.unwindowed() if is_zarr else SampleReader(dataset, num_workers)

    def __len__(self) -> int:
        return len(self._reader)

    def warn_if_unrepeatable(self) -> None:
        if isinstance(self._reader, SampleReader):
            self._reader.warn_if_random(_RANDOM_ADVICE)
        if isinstance(self._transform, torch.nn.Module) and any(
            module.training and ("Dropout" in name or "BatchNorm" in name)
            for module in self._transform.modules()
            for name in [type(module).__name__]
        ):
            warn(
                "transform is in training mode, where dropout is random and BatchNorm mixes the "
                "rows of a batch. Call .eval() on it first."
            )

    def batches(self, start: int, stop: int) -> Generator[tuple[range, Any], None, None]:
        """Rows `start` to `stop`, each batch with its rows. Close it to stop reading."""
        if start >= stop:
            return
        with closing(self._read(start, stop)) as batches:
            for at, batch in zip(range(start, stop, self.batch_size), batches, strict=True):
                if self._transform is not None:
                    with torch.no_grad():
                        batch = self._transform(move_blocking(batch, self._device))
                yield range(at, min(stop, at + self.batch_size)), batch

    def batch(self, start: int, stop: int) -> tuple[range, Any]:
        """The first of those batches."""
        (only,) = self.batches(start, min(stop, start + self.batch_size))
        return only

    def _read(self, start: int, stop: int) -> Generator[Any, None, None]:
        rows = self._reader
        if isinstance(rows, SampleReader):
            yield from rows.batches(self.batch_size, start, stop)
            return
        memory = _READ_AHEAD + 2 * least_memory(rows.fields, rows.index)
        wanted = range(start, stop)
        with ZarrChunkLoader(rows, self.batch_size, sampler=wanted, memory=memory) as loader:
            yield from loader


def parts_of(dataset: Any) -> Iterator[Any]:
    """The dataset and what it refers to, nearest first. Large datasets are searched in part."""
    level = [dataset]
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH):
        level = [part for part in level if id(part) not in seen]
        seen.update(map(id, level))
        yield from level
        level = list(islice((inner for part in level for inner in _inside(part)), _SEARCH_WIDTH))


def paths_read(dataset: Any) -> Iterator[Path]:
    """The files and folders on this machine that the dataset refers to."""
    found: set[str] = set()
    for part in parts_of(dataset):
        if isinstance(part, ZarrDataset):
            found.update(source.local_path or "" for source in part.table.sources)
        elif isinstance(part, str | os.PathLike):
            found.add(os.fsdecode(part))
        elif _is_from_zarr(part):
            store = getattr(part, "store", part)
            found.add(str(getattr(store, "root", None) or getattr(store, "path", "")))
    return (Path(path).resolve() for path in map(os.path.expanduser, found) if os.path.exists(path))


def _inside(part: Any) -> Iterator[Any]:
    if isinstance(part, ZarrDataset | torch.nn.Module | type) or _is_from_zarr(part):
        return iter(())
    if isinstance(part, dict):
        return islice(part.values(), _SEARCH_WIDTH // 10)
    if isinstance(part, list | tuple):
        return islice(part, _SEARCH_WIDTH // 10)
    attributes = getattr(part, "__dict__", None)
    return iter(list(attributes.values()) if isinstance(attributes, Mapping) else ())


def _is_from_zarr(part: Any) -> bool:
    return str(type(part).__module__).partition(".")[0] == "zarr"
