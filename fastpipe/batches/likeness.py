"""The one check that a sample, or a batch, has the keys, shapes and types of the first."""

from collections.abc import Mapping
from typing import Any

import torch

from fastpipe.batches.nested import Path, leaves_with_paths, path_name
from fastpipe.batches.tensors import as_tensor

Form = tuple[tuple[int, ...], torch.dtype | None]  # a value's shape and type; None for text


def check_like_first(
    found: Mapping[Path, Form], first: Mapping[Path, Form], which: int | range
) -> None:
    """`found` describes sample number `which`, or one sample of the batch with those numbers."""
    if found == first:
        return
    root, where, origin = f"dataset[{which}]", "", "dataset[0]"
    if isinstance(which, range):
        root, where, origin = "batch", f" in {_batch_name(which)}", "the first batch"
    path = next(path for path in (*found, *first) if found.get(path) != first.get(path))
    name = path_name(path, root)
    if path not in found or path not in first:
        here, there = ("present", "absent") if path in found else ("absent", "present")
        difference = f"{name} is {here}{where}, and {there} in {origin}"
        advice = "Give every sample the same structure."
    elif found[path][0] != first[path][0]:
        difference = f"{name} has shape {found[path][0]}{where}, and {origin} has {first[path][0]}"
        advice = "Resize, crop or pad them to one shape."
    else:
        here, there = (str(f[path][1] or "text").removeprefix("torch.") for f in (found, first))
        difference = f"{name} is {here}{where}, and {there} in {origin}"
        advice = "Convert them to one type."
    raise ValueError(f"samples differ: {difference}. {advice}")


class BatchChecker:
    """Checks the batches that fill a copy of a dataset, which a user's transform may have made."""

    def __init__(self) -> None:
        self._first: dict[Path, Form] = {}

    def values(self, batch: Any, rows: range) -> dict[Path, Any]:
        """The tensors and lists of text in the batch of these rows, in the first batch's order."""
        values = {path: as_tensor(leaf) for path, leaf in leaves_with_paths(batch)}
        if not values:
            raise ValueError(f"transform must return a batch; got {batch!r}")
        forms = {path: _row_form(value, path, rows) for path, value in values.items()}
        self._first = self._first or forms
        check_like_first(forms, self._first, rows)
        return {path: values[path] for path in self._first}


def _row_form(value: Any, path: Path, rows: range) -> Form:
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor and value.shape[:1] == (len(rows),):
        return tuple(value.shape[1:]), value.dtype
    if isinstance(value, list | tuple) and len(value) == len(rows):
        return (), None
    found = f"has shape {tuple(value.shape)}" if is_tensor else f"is {value!r:.40}"
    raise ValueError(
        "transform must return tensors, or lists of text, with one row for each sample: "
        f"{path_name(path)} {found} in {_batch_name(rows)}"
    )


def _batch_name(rows: range) -> str:
    return f"the batch of samples {rows.start} to {rows.stop - 1}"
