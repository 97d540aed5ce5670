"""Stacks samples into columns, and refuses those that do not fit the first one."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from fastpipe.batches.likeness import Form, check_like_first
from fastpipe.batches.nested import (
    TEXT_TYPES,
    Path,
    leaves_with_paths,
    map_children,
    path_name,
    replace_leaves,
)
from fastpipe.batches.tensors import as_tensor
from fastpipe.support.files import local_path

Stack = torch.Tensor | list[Any]  # one value of many samples; text stays a list
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_LONGEST_UNPACKED = 8  # a sample that is a list of at most so many numbers stays a list
# Pillow's modes whose channels would be taken for grey, RGB or RGBA, and are not.
_READABLE_MODES = {"1": "L", "La": "LA", "RGBa": "RGBA"} | dict.fromkeys(
    ("CMYK", "YCbCr", "HSV", "LAB", "RGBX"), "RGB"
)


class Stacker:
    """Stacks samples that must all be like `first`. For `joins_lists`, see `with_lists_joined`."""

    def __init__(self, first: Any, joins_lists: bool) -> None:
        joined = with_lists_joined(first, batched=False) if joins_lists else first
        self._joins_lists = [path for path, _ in _leaves(joined)] != list(dict(_leaves(first)))
        first = joined
        self._forms = {path: _form(_plain(leaf, path, 0)) for path, leaf in _leaves(first)}
        if not self._forms:
            raise ValueError(f"sample 0 holds no values: {first!r}")
        self.paths, blanks = list(self._forms), [None] * len(self._forms)
        self.template = (
            type(first)(blanks) if _is_all_text(first) else replace_leaves(first, blanks)
        )

    def stack(self, indices: Sequence[int], samples: Iterable[Any]) -> list[Stack]:
        """Each sample is copied before the next is read, since a dataset may reuse its buffer.

        It takes one sample for each index, or as many as are left.
        """
        columns: list[Any] = [
            [None] * len(indices)
            if dtype is None
            else torch.empty((len(indices), *shape), dtype=dtype, device="cpu")
            for shape, dtype in self._forms.values()
        ]
        row = -1
        for row, (index, sample) in enumerate(zip(indices, samples, strict=False)):
            if self._joins_lists:
                sample = with_lists_joined(sample, batched=False)
            values = {path: _plain(leaf, path, index) for path, leaf in _leaves(sample)}
            forms = {path: self._widened_form(path, value) for path, value in values.items()}
            check_like_first(forms, self._forms, index)
            for path, column in zip(self.paths, columns, strict=True):
                column[row] = values[path]
        return [column[: row + 1] for column in columns]

    def _widened_form(self, path: Path, value: Any) -> Form:
        """A Python int may stand where the first sample has a Python float."""
        shape, dtype = _form(value)
        may_widen = dtype == torch.int64 and (type(value) is int or self._joins_lists)
        if may_widen and self._forms.get(path) == (shape, torch.float64):
            return shape, torch.float64
        return shape, dtype


def assemble(template: Any, paths: Sequence[Path], columns: Iterable[Stack]) -> Any:
    """Puts the columns into the template. Raises if text would then be read as other leaves."""
    batch = replace_leaves(template, columns)
    found = [path for path, _ in leaves_with_paths(batch)]
    if found != list(paths):
        odd = next(path for path in paths if path not in found)
        raise TypeError(
            f"{path_name(odd, 'sample')} cannot be batched: it is text in a nested tuple, or a "
            "list of text that is empty or stands alone. Give each string a dict key of its own."
        )
    return batch


def with_lists_joined(node: Any, *, batched: bool, is_top: bool = True) -> Any:
    """Turns each list of numbers into one array, where DataLoader makes a tensor of each number.

    With `batched`, the list holds those one-dimensional tensors. It then stays a list if stacking
    would round some of them to a narrow float type.
    """
    is_row = type(node) is list and len(node) > (_LONGEST_UNPACKED if is_top else 0)
    if is_row and not batched and _holds_numbers(node):
        with suppress(ValueError):  # lists of unlike lengths
            return np.array(node)
    if is_row and batched and (joined := _joined_tensors(node)) is not None:
        return joined
    join = partial(with_lists_joined, batched=batched, is_top=False)
    return map_children(join, node)


def _holds_numbers(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    if kinds == {list}:
        return all(map(_holds_numbers, items))
    return bool(kinds) and all(issubclass(k, int | float | np.number | np.bool_) for k in kinds)


def _joined_tensors(items: Any) -> torch.Tensor | None:
    if type(items) is not list or not items:
        return items if torch.is_tensor(items) and items.ndim == 1 else None
    parts = [part for part in map(_joined_tensors, items) if part is not None]
    is_regular = len(parts) == len(items) and len({part.shape for part in parts}) == 1
    kinds = {part.dtype for part in parts}
    rounds = (
        len(kinds) > 1 and torch.float64 not in kinds and any(map(torch.is_floating_point, parts))
    )
    return torch.stack(parts, 1) if is_regular and not rounds else None


def _is_all_text(sample: Any) -> bool:
    """Whether it is a tuple or list of strings: one leaf in a batch, but several in a sample."""
    is_row = type(sample) in (tuple, list) and len(sample) > 0
    return is_row and set(map(type, sample)) <= TEXT_TYPES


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
        leaf = _pixels(leaf, path)
    if isinstance(leaf, np.generic | np.ndarray):
        leaf = leaf.tolist() if leaf.dtype.kind in "SUT" else as_tensor(np.asarray(leaf))
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf.detach() if leaf.requires_grad else leaf
    if isinstance(leaf, os.PathLike):
        return local_path(leaf) or str(leaf)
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


def _pixels(image: Any, path: Path) -> Any:
    if image.mode in ("P", "PA"):
        # Only under a grey ramp are its colours and its numbers the same.
        colours = np.reshape(image.getpalette() or (), (-1, 3))
        if (colours != np.arange(len(colours))[:, None]).any():
            raise TypeError(
                f"{path_name(path, 'sample')} is a palette image, which may be a picture or a "
                'mask. Have the dataset return image.convert("RGB") for a picture, or '
                "np.array(image) for a mask's class numbers."
            )
    mode = _READABLE_MODES.get(image.mode)
    return np.array(image.convert(mode) if mode else image)


def _form(value: Any) -> Form:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    return (), _PYTHON_DTYPES.get(type(value))
