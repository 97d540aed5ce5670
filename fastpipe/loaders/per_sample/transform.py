"""`per_sample`: a function of one sample, as a transform of batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fastpipe.batches.nested import Transform, leaves_with_paths, path_name, replace_leaves
from fastpipe.errors import add_note


def per_sample(function: Callable[[Any], Any]) -> Transform:
    """A batch transform that calls `function` on each sample, and collates what it returns.

    A sample has the batch's structure, with one row of each tensor and of each list of text.
    """
    if not callable(function):
        raise TypeError(f"per_sample takes a function of one sample; got {function!r}")
    return partial(_call_on_each, function)


def _call_on_each(function: Callable[[Any], Any], batch: Any) -> Any:
    found = leaves_with_paths(batch)
    lengths = {path: _rows_in(leaf) for path, leaf in found}
    if len(set(lengths.values())) != 1 or None in lengths.values():
        listed = ", ".join(f"{path_name(path)}: {rows}" for path, rows in lengths.items())
        raise ValueError(
            "per_sample needs a row for each sample in every value of the batch, and the counts "
            f"of rows are {listed}. Do that work in the dataset's __getitem__ instead."
        )
    results = []
    for place, row in enumerate(zip(*(leaf for _, leaf in found), strict=True)):
        sample = replace_leaves(batch, row)
        try:
            results.append(function(tuple(sample) if type(sample) is list else sample))
        except Exception as error:
            add_note(error, f"while per_sample transformed sample {place} of a batch")
            raise
    if results[0] is None:
        raise TypeError("the function given to per_sample returned None: return the sample")
    return _collated(results)


def _rows_in(leaf: Any) -> int | None:
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return len(leaf) if leaf.ndim else None
    return len(leaf) if isinstance(leaf, list | tuple) else None


def _collated(samples: list[Any]) -> Any:
    """As `default_collate`, which would transpose each sample's list of strings."""
    first = samples[0]
    if isinstance(first, list) and first and isinstance(first[0], str | bytes):
        return samples
    if type(first) is dict:
        return {key: _collated([sample[key] for sample in samples]) for key in first}
    if type(first) is tuple:
        return [_collated(list(column)) for column in zip(*samples, strict=True)]
    return default_collate(samples)
