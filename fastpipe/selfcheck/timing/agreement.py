"""Checks that a loader gives the samples of the baseline that it is timed against."""

from itertools import islice
from typing import Any

import numpy as np
import torch

from fastpipe.batches.nested import leaves_with_paths, path_name
from fastpipe.loaders.chunked import ChunkLoader
from fastpipe.selfcheck.timing.naive import (
    NaiveImages,
)

_SAMPLES_COMPARED = 48
_IMAGE_LEVELS = 4  # images' mean difference from Pillow's, since a large JPEG is decoded small


def first_difference(loader: ChunkLoader, baseline: Any) -> str | None:
    numbers = iter(list(islice(loader.sampler, _SAMPLES_COMPARED)))
    for batch in loader:
        values = _named_leaves(batch)
        for place in range(min(map(len, values.values()))):
            number = next(numbers, None)
            if number is None:
                return None
            for name, expected in _named_leaves(baseline[number]).items():
                if not _same(values[name][place], expected, isinstance(baseline, NaiveImages)):
                    return f"{name} of sample {number}"
    return None


def _named_leaves(batch: Any) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in leaves_with_paths(batch)}


def _same(ours: Any, expected: Any, of_images: bool) -> bool:
    if not isinstance(ours, torch.Tensor):
        return bool(ours == expected)
    if of_images and ours.ndim:
        return bool((ours.float() - expected).abs().mean() < _IMAGE_LEVELS)
    alike = ours.dtype == expected.dtype
    return alike and np.array_equal(ours.numpy(), expected.numpy(), equal_nan=True)
