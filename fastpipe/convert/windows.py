"""Windows are cut after reading, so they are carried over and never written."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastpipe.batches.nested import Path, leaves_with_paths, path_name
from fastpipe.convert.columns import Columns, RowBlock
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.datasets.keys import MASK_SUFFIX, Leaf, leaves_of, parse_keys, resolve_windows
from fastpipe.errors import warn
from fastpipe.formats.zarr.conventions import without_data


def array_names(source: ChunkDataset, batch: Any) -> dict[Path, str]:
    """In a tuple, or alone, a value is known by its array's name, so that name is kept."""
    fields = _row_fields(source)
    if fields.keys() != dict(leaves_with_paths(batch)).keys():
        return {}
    return {
        path: field.column.name
        for path, field in fields.items()
        if field.column and not (path and isinstance(path[-1], str))
    }


def carry_windows(source: ChunkDataset, columns: Columns) -> dict[str, Any]:
    """The arguments for windows that do for the new store what the source's did."""
    leaves = leaves_of(parse_keys(columns.keys, without_data))
    windows, pad_mode = source.sampling["windows"], source.sampling["pad_mode"]
    fields = _row_fields(source)
    if fields.keys() == set(columns.paths):
        masks = {at: f.window for at, f in source.fields_by_place.items() if f.kind == "mask"}
        windowed = {}
        for path, leaf in zip(columns.paths, leaves, strict=True):
            # One shifted row comes back as a window of one step, with its mask.
            window = masks.get((*path[:-1], leaf.name + MASK_SUFFIX), fields[path].window)
            if window.offsets is not None or window.shift:
                windowed[leaf.path] = window
        windows = {name: window.steps.tolist() for name, window in windowed.items()}
        pad_mode = {name: window.pad_mode for name, window in windowed.items()}
    else:
        if lost := [pattern for pattern in windows if not _matches(pattern, leaves)]:
            warn(
                f"The transform's output has nothing called {', '.join(map(repr, lost))}, so the "
                "returned dataset lacks those windows. To window the new values, open the store "
                f"with ChunkDataset(path, windows=...), naming {[leaf.name for leaf in leaves]}."
            )
        windows = {name: steps for name, steps in windows.items() if name not in lost}
        if isinstance(pad_mode, Mapping):
            pad_mode = {name: mode for name, mode in pad_mode.items() if _matches(name, leaves)}
    resolve_windows(leaves, windows, pad_mode)  # any conflict shows now, not after the writing
    kept = {name: source.sampling[name] for name in ("pad", "masks")}
    return {"windows": windows, "pad_mode": pad_mode, **kept}


def warn_if_windowed(parts: Iterable[Any], columns: Columns, block: RowBlock) -> None:
    """For a dataset whose windows cannot be taken off: a Subset, say, or the user's own class."""
    lengths = {
        repr(field.name): len(field.window.steps)
        for part in parts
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


def _row_fields(source: ChunkDataset) -> dict[Path, Field]:
    """The fields of a row, which are those of a sample without its masks, by place in a batch."""
    return {at: field for at, field in source.fields_by_place.items() if field.kind != "mask"}


def _matches(pattern: str, leaves: list[Leaf]) -> bool:
    try:
        resolve_windows(leaves, {pattern: (0,)}, "edge")
    except ValueError:
        return False
    return True
