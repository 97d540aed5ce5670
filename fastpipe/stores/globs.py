"""Patterns that name several sources, and the order in which they join."""

import fnmatch
import glob
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastpipe.stores.base import Store, join
from fastpipe.support.parallel import map_concurrently

_MAGIC = re.compile(r"[*?\[]")
_NUMBER = re.compile(r"([0-9]{1,30})")


def natural_order(text: str) -> tuple[list[tuple[int | str, ...]], str]:
    """A sort key that puts 2 before 10."""
    return [*map(_with_numbers, text.replace("\\", "/").split("/"))], text


@lru_cache(maxsize=1024)  # joined sources have the same names, and lie in the same folders
def _with_numbers(name: str) -> tuple[int | str, ...]:
    return tuple(int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name)))


def is_pattern(text: str) -> bool:
    """The question mark that begins a long Windows path is no wildcard."""
    return _MAGIC.search(text.removeprefix("\\\\?\\")) is not None


def match_files(pattern: str, order: Any = natural_order) -> list[str]:
    """The part of `pattern` that exists is taken literally, brackets and all."""
    base = next((path for path in Path(pattern).parents if path.exists()), None)
    if base is not None:
        pattern = os.path.join(glob.escape(str(base)), Path(pattern).relative_to(base))
    return sorted(glob.glob(pattern, recursive=True), key=order)


def match_keys(store: Store, pattern: str) -> list[str]:
    if "**" in pattern.split("/"):  # it would list every chunk
        raise ValueError(
            f'{join(store.name, pattern)}: "**" works only among local folders. Give a "*" for '
            "each level, and a list of such globs if the depths differ"
        )
    paths = [""]
    for part in pattern.split("/"):
        if not is_pattern(part):
            paths = [join(path, part) for path in paths]
            continue
        listed = map_concurrently(
            lambda path: dict.fromkeys(store.children(path)), paths, store.is_remote
        )
        paths = [
            join(path, name)
            for path, names in zip(paths, listed, strict=True)
            for name in names
            if name == part or (fnmatch.fnmatchcase(name, part) and not name.startswith("."))
        ]
    return sorted(paths, key=natural_order)
