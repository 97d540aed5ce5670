"""The joined sources as one table of rows."""

import copy
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastpipe.datasets.discovery import find_array, frame_arrays
from fastpipe.datasets.episodes import join_episodes, stored_episodes
from fastpipe.datasets.fields import Column
from fastpipe.datasets.keys import leaves_of, parse_keys
from fastpipe.errors import StoreError
from fastpipe.formats import Source, StoredArray
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.protocol import ask_each
from fastpipe.support.arguments import list_choices


class Table:
    """Opens the arrays that `keys` names, and checks that they line up."""

    def __init__(
        self,
        sources: Sequence[Source],
        keys: Any,
        episodes: Any,
        length_attribute: str | None,
        missing: str,
    ) -> None:
        self.sources = list(sources)
        self._is_padded = length_attribute is not None
        self._missing = missing
        stated = ask_each(sources, lambda source: _stated_rows(source, length_attribute))
        ends = ask_each(sources, lambda source: stored_episodes(source, episodes))
        # Asked of all, since it is where a source says that it is unfinished.
        default_keys = ask_each(sources, lambda source: source.default_keys())[0]
        if keys is None:
            keys = default_keys
        if keys is None:
            known = [
                rows if rows is not None or own is None else int(own.ends.max(initial=0))
                for rows, own in zip(stated, ends, strict=True)
            ]
            if len(sources) == 1 and known[0] is None and np.ndim(episodes) == 1 and len(episodes):
                known[0] = int(episodes[-1])
            ignored = episodes if isinstance(episodes, str) and episodes != "auto" else ""
            keys = frame_arrays(sources, known, self._is_padded, ignored.strip("/"))
        own_name = re.split(r"[/\\]", sources[0].name)[-1] if keys == "" else None
        self.keys, self.tree = keys, parse_keys(keys, sources[0].short_name, own_name)
        names = list(dict.fromkeys(leaf.array for leaf in leaves_of(self.tree)))
        opened = {name: self._open(name) for name in names}
        lengths = [array.shape[0] for array in opened[names[0]]]
        self.source_rows = np.array(
            [own if rows is None else rows for own, rows in zip(lengths, stated, strict=True)],
            np.int64,
        )
        self._first = names[0]
        self.columns = {name: self._join(name, arrays) for name, arrays in opened.items()}
        self.episodes = join_episodes(sources, self.source_rows, ends, episodes)

    def column(self, name: str) -> Column:
        """Any array of the sources, whether or not `keys` names it."""
        return self.columns.get(name) or self._join(name, self._open(name))

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "Table":
        table = copy.copy(self)
        table.columns = {
            name: Column(
                column.name,
                [
                    a.with_cache_dir(cache_dir, limit) if isinstance(a, Fetchable) else a
                    for a in column.arrays
                ],
                self.source_rows,
            )
            for name, column in self.columns.items()
        }
        return table

    def _open(self, name: str) -> list[StoredArray]:
        arrays = ask_each(
            self.sources, lambda source: source.open_array(find_array(source, name), self._missing)
        )
        for array in arrays:
            if not array.shape:
                raise StoreError(f"{array.name} is a scalar, so it has no rows to load")
        return arrays

    def _join(self, name: str, arrays: list[StoredArray]) -> Column:
        first = arrays[0]
        for array, rows in zip(arrays, self.source_rows.tolist(), strict=True):
            if array.shape[0] < rows or (array.shape[0] > rows and not self._is_padded):
                expected = "length_attribute gives" if self._is_padded else f"{self._first!r} has"
                raise StoreError(
                    f"{array.name} has {array.shape[0]} rows, but {expected} {rows}. "
                    "Pass keys= with arrays that have one row per frame."
                )
            if _row_type(array) != _row_type(first):
                raise StoreError(
                    f"Joined sources disagree: a row of {first.name} is {first.dtype} "
                    f"{first.shape[1:]}, and of {array.name} is {array.dtype} {array.shape[1:]}"
                )
        column = Column(self.sources[0].short_name(name.strip("/")), arrays, self.source_rows)
        if not column.holds_strings:
            try:
                torch.from_numpy(np.empty(0, column.dtype))
            except TypeError:
                raise StoreError(
                    f"{first.name} holds {column.dtype}, for which torch has no type. "
                    "Pass keys= to leave it out."
                ) from None
        return column


def _row_type(array: StoredArray) -> tuple[Any, ...]:
    dtype = np.dtype(array.dtype)
    return dtype.kind if dtype.kind in "SU" else dtype, array.shape[1:]


def _stated_rows(source: Source, attribute: str | None) -> int | None:
    if attribute is None:
        return None
    if attribute not in source.attributes:
        raise StoreError(
            f"{source.name} has no attribute {attribute!r} for length_attribute. "
            + list_choices(attribute, source.attributes)
        )
    rows = source.attributes[attribute]
    if isinstance(rows, float) and rows.is_integer():
        rows = int(rows)
    if isinstance(rows, bool) or not isinstance(rows, int) or not 0 <= rows < 2**62:
        raise StoreError(f"In {source.name}, {attribute!r} is {rows!r:.80}, not a row count")
    return rows
