"""Stacks samples into columns, and refuses those that do not fit the first one."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastpipe.device import Path, as_tensor, leaves_with_paths, path_name, replace_leaves

Column = torch.Tensor | list[Any]  # one value of many samples; text stays a list
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Field:
    """One value of a sample."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for text


@dataclass(frozen=True)
class Layout:
    """What sample 0 looks like, and so what every sample must look like."""

    template: Any
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, sample: Any) -> "Layout":
        fields = []
        for path, leaf in _leaves(sample):
            value = _plain(leaf, path, 0)
            if isinstance(value, torch.Tensor):
                fields.append(Field(path, tuple(value.shape), value.dtype))
            else:
                fields.append(Field(path, (), _PYTHON_DTYPES.get(type(value))))
        if not fields:
            raise ValueError(f"sample 0 holds no values: {sample!r}")
        blanks = [None] * len(fields)
        template = type(sample)(blanks) if _is_all_text(sample) else replace_leaves(sample, blanks)
        return cls(template, tuple(fields))

    def stack(self, indices: Sequence[int], samples: Iterable[Any]) -> list[Column]:
        """Each sample is copied before the next is read, since a dataset may reuse its buffer."""
        columns: list[Any] = [
            []
            if field.dtype is None
            else torch.empty((len(indices), *field.shape), dtype=field.dtype, device="cpu")
            for field in self.fields
        ]
        paths = [field.path for field in self.fields]
        for row, (index, sample) in enumerate(zip(indices, samples, strict=True)):
            values = dict(_leaves(sample))
            if list(values) != paths and set(values) != set(paths):
                raise _other_structure(index, list(values), paths)
            for field, column in zip(self.fields, columns, strict=True):
                value = _plain(values[field.path], field.path, index)
                _check(value, field, index)
                if field.dtype is None:
                    column.append(value)
                else:
                    column[row] = value
        return columns


def assemble(template: Any, paths: Sequence[Path], columns: Iterable[Column]) -> Any:
    """A batch, unless its lists of text would be taken for other values than they are."""
    batch = replace_leaves(template, columns)
    found = [path for path, _ in leaves_with_paths(batch)]
    if found != list(paths):
        odd = next(path for path in paths if path not in found)
        raise TypeError(
            f"{path_name(odd, 'sample')} cannot be batched: it is text in a nested tuple, or a "
            "list of text that is empty or stands alone. Give each string a dict key of its own."
        )
    return batch


def _is_all_text(sample: Any) -> bool:
    """In a batch that would be one column. As a whole sample, it is several values."""
    is_row = type(sample) in (tuple, list) and len(sample) > 0
    return is_row and all(type(value) in (str, bytes) for value in sample)


def _leaves(sample: Any) -> list[tuple[Path, Any]]:
    if _is_all_text(sample):
        return [((position,), value) for position, value in enumerate(sample)]
    return leaves_with_paths(sample)


def _plain(leaf: Any, path: Path, index: int) -> Any:
    """A dense tensor, a Python number, or text."""
    if type(leaf) in _PYTHON_DTYPES or type(leaf) in (str, bytes):
        return leaf
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(leaf, pillow.Image):
        leaf = np.array(leaf.convert("L") if leaf.mode == "1" else leaf)
    if isinstance(leaf, np.generic | np.ndarray):
        leaf = leaf.tolist() if leaf.dtype.kind in "SUT" else as_tensor(np.asarray(leaf))
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf.detach() if leaf.requires_grad else leaf
    if isinstance(leaf, os.PathLike):
        return os.fspath(leaf)
    if isinstance(leaf, str | bytes):  # perhaps an enum, whose str() would be its name
        return str.__str__(leaf) if isinstance(leaf, str) else bytes(leaf)
    if isinstance(leaf, list | tuple) and all(isinstance(item, str | bytes) for item in leaf):
        return list(leaf)
    if isinstance(leaf, int | float):  # an IntEnum, say
        return int(leaf) if isinstance(leaf, int) else float(leaf)
    if isinstance(leaf, torch.Size):
        return torch.tensor(leaf)
    raise TypeError(
        f"{path_name(path, f'dataset[{index}]')} is a {type(leaf).__name__}, which cannot be "
        "stacked. Samples may hold dense tensors, numeric arrays, numbers, PIL images, strings "
        "and bytes, in dicts, tuples, lists and dataclasses."
    )


def _check(value: Any, field: Field, index: int) -> None:
    if isinstance(value, torch.Tensor):
        shape, dtype = tuple(value.shape), value.dtype
        fits = dtype == field.dtype
    else:
        shape, dtype = (), _PYTHON_DTYPES.get(type(value))  # type: ignore[assignment]
        fits = dtype == field.dtype or (dtype, field.dtype) == (torch.int64, torch.float64)
    if fits and shape == field.shape:
        return
    here, first = (path_name(field.path, f"dataset[{i}]") for i in (index, 0))
    if shape != field.shape:
        raise ValueError(
            f"samples differ in shape: {here} has shape {shape}, and {first} has {field.shape}. "
            "Resize, crop or pad them to one shape in the dataset."
        )
    raise ValueError(
        f"samples differ in type: {here} is {dtype or 'text'}, and {first} is "
        f"{field.dtype or 'text'}. Convert them to one type in the dataset."
    )


def _other_structure(index: int, found: list[Path], expected: list[Path]) -> ValueError:
    odd = next(path for path in found + expected if (path in found) != (path in expected))
    has, lacks = (index, 0) if odd in found else (0, index)
    return ValueError(
        f"samples differ in structure: there is a value {path_name(odd, f'dataset[{has}]')}, and "
        f"no such value in dataset[{lacks}] ({len(found)} values in sample {index}, "
        f"{len(expected)} in sample 0). Give every sample the same keys and lengths."
    )
