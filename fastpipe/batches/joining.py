"""Joins the batches of a Mix's loaders along their first axis."""

from collections.abc import MutableMapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from fastpipe.batches.nested import (
    Path,
    leaves,
    leaves_with_paths,
    map_children,
    path_name,
    replace_leaves,
)
from fastpipe.batches.tensors import as_bits

SOURCE_INDEX = "source_index"


def join(batches: Sequence[Any], allocate: Any) -> Any:
    """One batch, in the first one's structure. Host tensors come from `allocate(shape, dtype)`."""
    found = [dict(leaves_with_paths(batch)) for batch in batches]
    for number, other in enumerate(found[1:], 1):
        for path in (*found[0], *other):
            first_form, form = _form(found[0], path), _form(other, path)
            if form != first_form:
                raise ValueError(
                    f"Mix cannot join {path_name(path)}: it is {first_form} in loaders[0], and "
                    f"{form} in loaders[{number}]. Make them alike with each loader's transform, "
                    "or pass weights=, which takes each batch whole from one loader."
                )
    for number, values in enumerate(found):
        _check_first_axes(values, number)
    joined = [_joined([values[path] for values in found], path, allocate) for path in found[0]]
    return replace_leaves(batches[0], joined)


def with_source_index(batch: Any, parts: Sequence[Any], numbers: Sequence[int]) -> Any:
    """A dict batch, made of `parts`, that says which loader each sample came from."""
    if not isinstance(batch, MutableMapping):
        return batch
    device = next((it.device for it in leaves(batch) if isinstance(it, torch.Tensor)), "cpu")
    index = np.repeat(np.array(numbers, np.int64), [*map(_size, parts)])
    batch = map_children(lambda value: value, batch)  # the loader may give the same dict again
    batch[SOURCE_INDEX] = torch.from_numpy(index).to(device, non_blocking=True)
    return batch


def _check_first_axes(values: dict[Path, Any], number: int) -> None:
    """A list with a tensor for each sample, for example, would be joined along the wrong axis."""
    rows = {path: it.shape[0] for path, it in values.items() if _has_rows(it)}
    if len(set(rows.values())) > 1:
        first = next(iter(rows))
        other = next(path for path in rows if rows[path] != rows[first])
        raise ValueError(
            f"Mix joins along the axis of samples, but {path_name(other)} has {rows[other]} rows "
            f"in loaders[{number}], and {path_name(first)} has {rows[first]}. Put the samples "
            "first with that loader's transform, or pass weights=."
        )


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _size(batch: Any) -> int:
    values = leaves(batch)
    arrays = filter(_has_rows, values)
    return len(next(chain(arrays, (it for it in values if isinstance(it, list | tuple))), ()))


def _form(found: dict[Path, Any], path: Path) -> str:
    """What must be the same in every batch, in words."""
    if path not in found:
        return "absent"
    value = found[path]
    if _has_rows(value):
        place = f"on {value.device}" if isinstance(value, torch.Tensor) else "in numpy"
        return f"{value.dtype} samples of shape {tuple(value.shape[1:])} {place}"
    if isinstance(value, list | tuple):
        return f"text for {len(value)} steps" if _is_time_first(value) else "text"
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__


def _is_time_first(text: Sequence[Any]) -> bool:
    """`default_collate` turns each sample's list of text into a list of tuples over the batch."""
    return isinstance(text[0], tuple)


def _joined(values: list[Any], path: Path, allocate: Any) -> Any:
    first = values[0]
    if isinstance(first, str | int | float | None):  # the same in every batch
        return first
    if isinstance(first, list | tuple):
        if _is_time_first(first):
            return [tuple(chain(*step)) for step in zip(*values, strict=True)]
        return type(first)(chain(*values))
    if not _has_rows(first):
        raise TypeError(
            f"Mix cannot join {path_name(path)}, a {type(first).__name__} with no axis of samples, "
            "of loaders[0] and the others. Drop it in their transforms, or pass weights=."
        )
    if isinstance(first, np.ndarray):
        return np.concatenate(values)
    is_plain = all(it.is_contiguous() and not it.requires_grad for it in values)
    if not (first.is_cpu and first.layout == torch.strided and is_plain):
        return torch.cat(values)
    # Through numpy: on a wrapper's thread, torch would start a second OpenMP thread pool.
    whole = allocate((sum(map(len, values)), *first.shape[1:]), first.dtype)
    np.concatenate([as_bits(it).numpy() for it in values], out=as_bits(whole).numpy())
    return whole
