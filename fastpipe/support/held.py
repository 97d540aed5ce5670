"""The objects that a user's dataset holds, found without running any of its code."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from os import PathLike
from types import GeneratorType, ModuleType
from typing import Any

import numpy as np

SCALARS = (str, bytes, int, float, np.generic, PathLike)

DEEPEST = 8  # a Subset, its dataset, a Compose, its list, a transform, and room to spare
_MOST_AT_A_DEPTH = 20_000
_LONGEST_SEARCHED = 1000  # a longer list holds samples or file names
# Their objects hold none of the user's data, and lead to much of the process.
_NOT_OPENED = {"fastpipe", "logging", "threading", "multiprocessing", "concurrent", "random"}


def parts_of(value: Any, most: int = sys.maxsize) -> list[Any]:
    """Its attributes and items. Of a longer list or dict, about `most` items, evenly spread."""
    kind = type(value)  # a proxy's `__class__`, which isinstance would ask for, may load it
    package = str(kind.__module__).partition(".")[0]
    if package in _NOT_OPENED or issubclass(kind, type | ModuleType):
        return []
    parts = list(vars(value).values()) if kind.__dictoffset__ else []
    if issubclass(kind, dict):
        parts += islice(dict.values(value), 0, None, dict.__len__(value) // most | 1)
    elif issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        parts += base.__getitem__(value, slice(None, None, base.__len__(value) // most | 1))
    elif issubclass(kind, GeneratorType):
        parts += inspect.getgeneratorlocals(value).values()
    elif not parts and (issubclass(kind, Iterator) or getattr(kind, "__slots__", None)):
        parts = gc.get_referents(value)  # what map() or iter() reads, or the slots' values
    return parts


def _parts_but_samples(value: Any) -> list[Any]:
    is_long = type(value) in (list, tuple, dict) and len(value) > _LONGEST_SEARCHED
    return [] if is_long else parts_of(value, _LONGEST_SEARCHED)


def objects_held_by(
    dataset: Any,
    depth: int = DEEPEST,
    inside: Callable[[Any], Iterable[Any]] = _parts_but_samples,
    most: int | None = _MOST_AT_A_DEPTH,
) -> Iterator[Any]:
    """Itself, what is `inside` it, and so on, breadth first, with `most` objects at each depth.

    Only a scalar is given twice. In place of any other repeat comes the object's serial number,
    so that a hash of the result tells [a, b, a] from [a, b, b].
    """
    numbers: dict[int, int] = {}
    levels = [[dataset]]  # all are kept, so that no id is used again
    for _ in range(depth):
        below: list[Any] = []
        for value in levels[-1]:
            if issubclass(type(value), SCALARS):
                yield value
            elif id(value) in numbers:
                yield numbers[id(value)]
            else:
                numbers[id(value)] = len(numbers)
                yield value
                below += inside(value)
        levels.append(below[:most])
