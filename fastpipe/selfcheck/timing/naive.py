"""The Dataset that people write by hand: `array[i]` for each key, through the format's library."""

import os
import warnings
from bisect import bisect_right
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.image_files import ImageFiles
from fastpipe.formats.codecs.images import pillow
from fastpipe.formats.npy import NpySource
from fastpipe.formats.zarr.source import ZarrSource
from fastpipe.selfcheck.timing.measure import measure
from fastpipe.support.cpus import usable_cores
from fastpipe.support.fitting import fitted
from fastpipe.support.per_process import PerProcess

_MOST_OPEN = 256


def library_of(dataset: ChunkDataset) -> str | None:
    """The library that such data is usually read with, if that is a general one."""
    source = dataset.table.sources[0]
    if isinstance(source, ZarrSource | NpySource):
        return "numpy" if isinstance(source, NpySource) else "zarr-python"
    return "h5py" if os.path.isfile(source.local_path or "") else None


class NaiveDataset(Dataset[Any]):
    """The samples of `like`, whose sources are local and whose windows are unpadded ranges."""

    def __init__(self, like: ChunkDataset) -> None:
        self._like, self._library = like, library_of(like)
        self._columns = [(f.column, f.window.offsets) for f in like.fields if f.column is not None]
        self._first_rows = self._columns[0][0].grid.row_offsets.tolist()
        self._opened: PerProcess[dict[str, Any]] = PerProcess()

    def __len__(self) -> int:
        return len(self._like)

    def __getitem__(self, sample: int) -> Any:
        row = int(self._like.index.locate(np.array([sample], np.int64)).rows[0])
        source = bisect_right(self._first_rows, row) - 1
        row, values = row - self._first_rows[source], []
        for column, offsets in self._columns:
            rows = row if offsets is None else slice(row + offsets[0], row + offsets[-1] + 1)
            value = np.asarray(self._array(column.arrays[source].name)[rows])
            if value.dtype.kind in "OSUT":
                values.append(value.tolist())
            else:
                native = value.dtype.newbyteorder("=")
                values.append(torch.from_numpy(np.require(value, native, "W")))
        return self._like.build_batch(values)

    def _array(self, name: str) -> Any:
        """Kept open in each worker."""
        opened = self._opened.get(dict)
        if name not in opened:
            if len(opened) == _MOST_OPEN:
                opened.clear()
            holder = next(path for path in (Path(name), *Path(name).parents) if path.exists())
            inner = "/".join(Path(name).relative_to(holder).parts)
            if self._library == "numpy":
                opened[name] = np.load(name, mmap_mode="r")
            elif self._library == "h5py":
                import h5py

                opened[name] = h5py.File(holder, "r")[inner]
            else:
                import zarr

                store = zarr.storage.ZipStore(holder, mode="r") if holder.is_file() else str(holder)
                opened[name] = zarr.open_array(store=store, path=inner, mode="r")
        return opened[name]


class NaiveImages(Dataset[Any]):
    """The samples of `like`, which covers a square of `side`, through Pillow."""

    def __init__(self, like: ImageFiles, side: int) -> None:
        self._paths, self._targets, self._side = like.paths, getattr(like, "targets", None), side

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, sample: int) -> Any:
        with pillow().open(self._paths[sample]) as file:
            scaled, kept, _ = fitted(file.size[::-1], (self._side, self._side), "cover")
            image = file.convert("RGB").resize(scaled[::-1], pillow().Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)[kept])
        return (pixels, torch.tensor(self._targets[sample])) if self._targets else pixels


def worker_counts() -> list[int]:
    """The numbers of workers that are worth trying for a baseline on this machine."""
    cores = min(usable_cores(), 16)
    return sorted({0, cores, min(2 * cores, 16)})


def loader_with_workers(
    dataset: Any, batch_size: int, shuffle: bool, workers: int, *, pins: bool = True
) -> Any:
    """Persistent workers. Pinning speeds a copy to a GPU, and only slows loading by itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        return DataLoader(
            dataset,
            batch_size,
            shuffle,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pins and torch.cuda.is_available(),
        )


def best_worker_count(dataset: Any, batch_size: int, shuffle: bool) -> int:
    """The fastest count, each tried for a second. At least one, so loading overlaps the step."""

    def rate(workers: int) -> float:
        def make() -> Any:
            return loader_with_workers(dataset, batch_size, shuffle, workers)

        return measure(make, 1, lambda _: None).samples_per_second

    return max(filter(None, worker_counts()), key=rate)
