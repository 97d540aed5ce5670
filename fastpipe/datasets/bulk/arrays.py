"""Data that is in columns already, and so needs no work per sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from fastpipe.batches.nested import leaves_with_paths, path_name
from fastpipe.batches.stacking import Stack, assemble
from fastpipe.batches.tensors import as_tensor


class Arrays:
    """A tensor or an array, or a tuple or dict of these, with one row per sample."""

    def __init__(self, data: Any, rows: Any = None) -> None:
        self._data = _with_array_lists(data)
        self._rows = rows  # a Subset's indices
        self._columns = leaves_with_paths(self._data)
        if not self._columns:
            raise ValueError(f"there is no data in {data!r}")
        for path, column in self._columns:
            if not isinstance(column, list) and not getattr(column, "shape", ()):
                raise TypeError(
                    f"{path_name(path, 'data')} must be a tensor, an array or a list, with one "
                    f"row per sample; got {type(column).__name__} {column!r:.60}"
                )
        lengths = {path_name(path, "data"): _length(column) for path, column in self._columns}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"every array needs one row per sample, but {listed}")

    @classmethod
    def find(cls, source: Any) -> "Arrays | None":
        """The arrays behind the source, if reading them is the same as reading its samples."""
        if type(source) is TensorDataset:
            return cls(tuple(source.tensors))
        if type(source) is Subset:
            whole = cls.find(source.dataset)
            if whole is None or not all(torch.is_tensor(column) for _, column in whole._columns):
                return None
            rows = torch.as_tensor(source.indices, dtype=torch.int64, device="cpu")
            return cls(whole._data, rows if whole._rows is None else whole._rows[rows])
        if isinstance(source, torch.utils.data.Dataset):
            return None
        if isinstance(source, Mapping | tuple | torch.Tensor) or _is_array(source):
            return cls(source)
        return None

    def __len__(self) -> int:
        return _length(self._columns[0][1] if self._rows is None else self._rows)

    def tensors_on(self, device: torch.device) -> Any:
        ready = self._rows is None and all(
            type(column) is torch.Tensor and column.device == device and column.is_contiguous()
            for _, column in self._columns
        )
        return self._data if ready else None

    def batch(self, start: int, stop: int) -> Any:
        """Those rows, as copies: a transform may work in place."""
        rows = slice(start, stop) if self._rows is None else self._rows[start:stop]
        copies = (_copy(column[rows], path) for path, column in self._columns)
        return assemble(self._data, [path for path, _ in self._columns], copies)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _length(column: Any) -> int:
    return len(column) if isinstance(column, list) else int(column.shape[0])


def _with_array_lists(node: Any) -> Any:
    """Turns lists into arrays, since a list here is a column with a row for each sample."""
    if isinstance(node, Mapping):
        return {key: _with_array_lists(value) for key, value in node.items()}
    if isinstance(node, tuple | list) and node and all(type(v) in (str, bytes) for v in node):
        return list(node)
    if isinstance(node, tuple):
        return getattr(type(node), "_make", tuple)(map(_with_array_lists, node))
    if isinstance(node, list | range):
        rows: list[Any] = list(node)
        return torch.stack(rows) if rows and torch.is_tensor(rows[0]) else _as_array(rows)
    return node


def _as_array(rows: list[Any]) -> Any:
    """Text stays objects: numpy's string types drop trailing zeros, and turn numbers to text."""
    array = np.asarray(rows)
    if array.dtype.kind not in "SU":
        return array
    exact = np.array(rows, object)
    return array if all(isinstance(item, np.character) for item in exact.flat) else exact


def _copy(rows: Any, path: tuple[Any, ...]) -> Stack:
    if isinstance(rows, list):
        return rows
    if isinstance(rows, torch.Tensor):
        return rows.detach().clone(memory_format=torch.contiguous_format)
    array = np.array(rows, order="C")
    if isinstance(tensor := as_tensor(array), torch.Tensor):
        return tensor
    if array.ndim <= 2 and all(isinstance(item, str | bytes) for item in array.flat):
        return list(array.tolist())
    raise TypeError(
        f"{path_name(path, 'data')} has dtype {array.dtype}, which is neither numbers nor text: "
        "convert it, or leave it out"
    )
