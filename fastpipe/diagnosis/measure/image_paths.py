"""Whether a dataset opens image files, judged by what it holds. No sample is read."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from fastpipe.formats.images.source import USUAL_SUFFIXES
from fastpipe.support.extras import is_from
from fastpipe.support.held import objects_held_by

_DEPTH = 5  # a Subset, a ConcatDataset, its list, a dataset and its paths


def names_image_files(dataset: Any) -> bool:
    texts = (text for held in objects_held_by(dataset, _DEPTH) for text in _texts_in(held))
    return any(text.lower().endswith(USUAL_SUFFIXES) for text in texts)


def _texts_in(held: Any) -> Iterator[str]:
    """Those in the first row of a list or a table, and those that `__getitem__` spells out."""
    kind = type(held)
    code = getattr(getattr(kind, "__getitem__", None), "__code__", None)
    values = list(code.co_consts) if code else []
    if is_from(kind, "pandas") and hasattr(kind, "head"):
        values += held.head(1).to_numpy().ravel().tolist()
    elif kind is np.ndarray:
        values += held.flat[:1].tolist()
    elif kind in (list, tuple) and held:
        row = held[0].values() if type(held[0]) is dict else held[0]
        values += row if type(held[0]) in (list, tuple, dict) else [row]
    return (str(value) for value in values if issubclass(type(value), str | PurePath))
