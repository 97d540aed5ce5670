"""Windows in `to_zarr`: the store holds single rows, and the returned dataset cuts them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastpipe.batches.nested import Path, leaves_with_paths, path_name
from fastpipe.convert.columns import Columns, RowBlock
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.datasets.keys import leaves_by_place, leaves_of, parse_keys
from fastpipe.errors import warn
from fastpipe.formats.zarr.conventions import without_data
from fastpipe.loaders.rows import carry_windows, shifted_places
from fastpipe.plan.windows import Window
from fastpipe.support.held import objects_held_by


def array_names(source: ChunkDataset, batch: Any) -> dict[Path, str]:
    """Names for the values that have no dict key: those of the source's arrays."""
    fields = {at: field for at, field in source.fields_by_place.items() if field.kind != "mask"}
    if fields.keys() != dict(leaves_with_paths(batch)).keys():
        return {}
    return {
        path: field.column.name
        for path, field in fields.items()
        if field.column and not (path and isinstance(path[-1], str))
    }


class ShiftedDataset(ChunkDataset):
    """The arrays in `shifted` are read at one offset with no time axis, as LeRobot's videos are."""

    def __init__(self, source: Any, shifted: set[str], **sampling: Any) -> None:
        self._shifted = shifted
        super().__init__(source, **sampling)

    def _adapt(self, field: Field) -> Field:
        if field.column and field.column.name in self._shifted and field.window.offsets:
            return field._replace(window=Window(shift=field.window.offsets[0]))
        return field


def opener_with_windows(source: ChunkDataset, columns: Columns) -> Callable[[Any], ChunkDataset]:
    """Opens the new store with the source's windows."""
    tree, windows, lost = carry_windows(source, columns.keys)
    stored = parse_keys(columns.keys, without_data)
    known = leaves_of(source.table.tree)
    added = [
        leaf.name for leaf in leaves_of(tree) if leaf not in known and not windows[leaf].offsets
    ]
    if lost and added:  # a value may have been renamed, and not just left out
        raise ValueError(
            f"windows names {', '.join(map(repr, lost))}, and the transform's output has nothing "
            f"of that name, so it is unclear whether {added} needs a window. Keep the name in "
            "the output. Or take it out of windows, and open the store with those that you want."
        )
    pairs = zip(leaves_of(stored), leaves_of(tree), strict=True)
    windowed = {new.path: windows[leaf] for new, leaf in pairs if windows[leaf].offsets}
    places = shifted_places(source)
    shifted = {
        without_data(leaf.array) for at, leaf in leaves_by_place(stored).items() if at in places
    }
    sampling = {
        "windows": {path: window.offsets for path, window in windowed.items()},
        "pad_mode": {path: window.pad_mode for path, window in windowed.items()},
        "pad": source.sampling["pad"],
        "masks": source.sampling["masks"],
    }
    kind = partial(ShiftedDataset, shifted=shifted) if shifted else ChunkDataset
    return partial(kind, **sampling)


def warn_if_windowed(dataset: Any, columns: Columns, block: RowBlock) -> None:
    """Warn if samples are windows to be written in full, as for a Subset or a user's class."""
    lengths = {
        repr(field.name): len(field.window.steps)
        for part in objects_held_by(dataset)
        if isinstance(part, ChunkDataset)
        for field in part.fields
        if field.kind == "value" and len(field.window.steps) > 1
    } or {
        path_name(path, "sample"): values.shape[1]
        for path, values in zip(columns.paths, block, strict=True)
        if _slides(values)
    }
    if lengths:
        listed = ", ".join(f"{name} {length} times" for name, length in lengths.items())
        warn(
            f"These samples are overlapping windows, so to_zarr writes each row of {listed}. "
            "Write single rows instead, with episodes= so that no window crosses an episode's "
            "end, and open the store with windows=. A ChunkDataset passed directly, or its split() "
            "or select_episodes(), is written that way for you."
        )


def _slides(values: Any) -> bool:
    """Whether most samples are the one before, moved on a step along their first axis."""
    if values.ndim < 2 or min(values.shape[:2]) < 2 or not values.size:
        return False
    moved = (values[1:, :-1] == values[:-1, 1:]).reshape(len(values) - 1, -1).all(axis=1)
    varies = (values[1:] != values[:-1]).reshape(len(values) - 1, -1).any(axis=1)
    return bool(np.mean(moved & varies) > 0.5)
