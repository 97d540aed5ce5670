"""The Dataset that people write by hand: `array[i]` for each key, through zarr-python."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fastpipe.datasets.chunked import ZarrDataset
from fastpipe.datasets.discovery import find_array
from fastpipe.support.cpus import usable_cores


class NaiveDataset(Dataset[dict[str, Any]]):
    """The samples of `like`, a flat dict from one store whose windows are unpadded ranges."""

    def __init__(self, path: str | os.PathLike[str], like: ZarrDataset) -> None:
        self._path, self._index = os.fspath(path), like.index
        self._keys = [
            (field.name, find_array(like.table.sources[0], field.column.name), field.window.offsets)
            for field in like.fields
            if field.column is not None
        ]
        self._opened: tuple[int, Mapping[str, Any]] | None = None

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, sample: int) -> dict[str, Any]:
        row = int(self._index.locate(np.array([sample], np.int64)).rows[0])
        arrays, values = self._arrays(), {}
        for name, _, offsets in self._keys:
            rows = row if offsets is None else slice(row + offsets[0], row + offsets[-1] + 1)
            value = np.asarray(arrays[name][rows])
            if value.dtype.kind in "OSUT":
                values[name] = value.tolist()
            else:
                native = value.dtype.newbyteorder("=")
                values[name] = torch.from_numpy(np.require(value, native, "W"))
        return values

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    def _arrays(self) -> Mapping[str, Any]:
        """Opened once in each worker."""
        if self._opened is None or self._opened[0] != os.getpid():
            import zarr

            store: Any = self._path
            if os.path.isfile(store):
                store = zarr.storage.ZipStore(store, mode="r")
            arrays = {n: zarr.open_array(store=store, path=p, mode="r") for n, p, _ in self._keys}
            self._opened = os.getpid(), arrays
        return self._opened[1]


def worker_counts() -> list[int]:
    """Those worth trying for a baseline on this machine."""
    cores = min(usable_cores(), 16)
    return sorted({0, cores, min(2 * cores, 16)})


def naive_loader(dataset: Dataset[Any], batch_size: int, workers: int, shuffle: bool = True) -> Any:
    return DataLoader(
        dataset, batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0
    )
