"""What `episodes=` means in `to_zarr`."""

from collections.abc import Callable
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from fastpipe.convert.columns import Columns
from fastpipe.convert.source import RowReader
from fastpipe.datasets.keys import array_called, leaves_of, parse_keys
from fastpipe.formats import open_sources
from fastpipe.formats.episode_ends import checked_ends, episodes_in_column
from fastpipe.formats.zarr.conventions import without_data
from fastpipe.plan import Integers
from fastpipe.support.arguments import list_choices


def episode_finder(
    given: Any, source: RowReader, columns: Columns, store: Path
) -> Callable[[int], Integers] | None:
    """Checks `given`. Returns a function from the count of written rows to the episodes' ends."""
    if given is None or (isinstance(given, str) and given == "auto"):
        ends = source.episode_ends()
        return None if ends is None else lambda _: ends
    if not isinstance(given, str):
        _listed_ends(given, source.total)
        return partial(_listed_ends, given)  # a stream may add to the list as it goes
    tree = parse_keys(columns.keys, without_data)
    array = array_called(tree, given)
    names = {array, f"data/{array}"}
    for column in columns.all:
        if column.array in names and column.shape in ((), (1,)):
            return lambda _: _marked_ends(store, column.array)
    raise ValueError(
        f"episodes must name a value with one number or string for each row; got {given!r}. "
        + list_choices(given, [leaf.path for leaf in leaves_of(tree)])
    )


def _listed_ends(given: Any, rows: int | None) -> Integers:
    ends = checked_ends(given, "episodes")
    if rows is not None and ends[-1:].tolist() != [rows]:
        raise ValueError(f"episodes must finish at the number of rows, {rows}")
    return ends


def _marked_ends(store: Path, name: str) -> Integers:
    [source] = open_sources(store)
    array = source.open_array(name)
    if not array.dtype.hasobject:
        return episodes_in_column(array.read_all().ravel(), name).ends
    # A name or an instruction for every row might not fit in memory.
    texts = chain.from_iterable(array.new_band(band).flat for band in range(array.band_count))
    return np.cumsum([sum(1 for _ in run) for _, run in groupby(texts)], dtype=np.int64)
