"""How the values of a batch map to arrays."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.batches.likeness import BatchChecker
from fastpipe.batches.nested import Path, leaves_with_paths, map_with_paths, path_name
from fastpipe.batches.tensors import as_tensor

RowBlock = list[NDArray[Any]]  # consecutive rows of every column

# Large enough that opening a file costs little; small enough that the loader's default memory
# holds hundreds of chunks of each of several cameras, and so mixes well.
CHUNK_BYTES = 2**20
_LONGEST_NAME = 100
_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class ArrayToWrite:
    """One array of the store."""

    array: str
    shape: tuple[int, ...]  # of one row
    dtype: Any  # numpy's, or `str` or `bytes`

    def __str__(self) -> str:
        return f"{getattr(self.dtype, '__name__', self.dtype)} of shape {self.shape}"


class Columns:
    """The arrays of the store, as the first batch defines them.

    `names` chooses the array's name for a path in the sample, where the path will not do.
    """

    def __init__(self, batch: Any, names: Mapping[Path, str]) -> None:
        self._checker = BatchChecker()
        self._by_path: dict[Path, ArrayToWrite] = {}
        taken: set[str] = set()
        for path, leaf in leaves_with_paths(batch):
            values, dtype = _to_numpy(leaf, path)
            name = _array_name(names.get(path) or "_".join(map(str, path)) or "value", taken)
            self._by_path[path] = ArrayToWrite(f"data/{name}", values.shape[1:], dtype)
        self.paths = list(self._by_path)
        self.all = list(self._by_path.values())
        self.keys = _plain(map_with_paths(lambda path, _: self._by_path[path].array, batch))

    def block(self, batch: Any, rows: range) -> RowBlock:
        """The batch's values on the host, checked against the first batch."""
        values = self._checker.values(batch, rows)
        return [_to_numpy(values[at], at, array.dtype)[0] for at, array in self._by_path.items()]


def count_bytes(values: NDArray[Any]) -> int:
    return sum(map(len, values)) if values.dtype == object else values.nbytes


def chunk_rows(values: NDArray[Any], total_rows: int | None) -> int:
    """A power of two, so that the chunk edges of different arrays coincide."""
    # Text is capped more tightly: its first rows say little about the later ones.
    least_row_bytes = 1024 if values.dtype == object else 1
    row_bytes = max(least_row_bytes, count_bytes(values) / len(values))
    rows = 1 << max(0, math.floor(math.log2(CHUNK_BYTES / row_bytes)))
    return min(rows, total_rows or rows)


def same_values(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Bit for bit, so that NaN equals NaN."""
    if one.dtype.kind not in "biufc":
        return bool(one.tolist() == other.tolist())
    return one.tobytes() == other.tobytes()


def _to_numpy(leaf: Any, path: Path, expected: Any = None) -> tuple[NDArray[Any], Any]:
    """The values and their type. `expected` is the type of the array that they go into."""
    leaf = as_tensor(leaf)
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
        # Zarr has no bfloat16 or float8, and float32 holds them exactly.
        is_narrow = leaf.is_floating_point() and leaf.itemsize <= 2 and leaf.dtype != torch.half
        dtype = torch.float32 if is_narrow else leaf.dtype
        # A copy, since a transform may write its next result to the same memory.
        host = leaf.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        return host.numpy(), host.numpy().dtype
    if (kind := _text_type(leaf)) and expected in (None, kind):
        return np.fromiter(map(kind, leaf), object, len(leaf)), kind
    raise TypeError(
        f"{path_name(path)} cannot be stored: it is {type(leaf).__name__} {leaf!r:.60}. A batch "
        "may hold dense tensors, numeric arrays, and lists with a str for every sample or bytes "
        "for every sample: give each string a dict key of its own."
    )


def _text_type(leaf: Any) -> Any:
    if isinstance(leaf, list | tuple):
        for kind in (str, bytes):
            if all(isinstance(item, kind) for item in leaf):
                return kind
    return None


def _array_name(wanted: str, taken: set[str]) -> str:
    """A folder name that is safe, and distinct, on every file system."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", wanted)[:_LONGEST_NAME].strip("._") or "value"
    if stem == "zarr.json" or _WINDOWS_DEVICES.fullmatch(stem.partition(".")[0]):
        stem = f"array_{stem}"
    name, count = stem, 1
    while name.lower() in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name.lower())
    return name


def _plain(tree: Any) -> Any:
    """Dicts and tuples only: a store cannot name the user's classes."""
    if isinstance(tree, str):
        return tree
    if dataclasses.is_dataclass(tree):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if not tree:
        raise ValueError(f"An empty {type(tree).__name__} cannot be stored. Leave it out.")
    if not isinstance(tree, Mapping):
        return tuple(map(_plain, tree))
    for name in tree:
        if not isinstance(name, str | int):
            raise TypeError(f"The key {name!r} cannot be stored. Use strings or integers as keys.")
    return {name: _plain(child) for name, child in tree.items()}
