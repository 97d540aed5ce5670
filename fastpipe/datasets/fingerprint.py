"""What a saved state remembers of a dataset. Paths are left out, since data gets moved."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from fastpipe.datasets.fields import Column, Field
from fastpipe.plan.grid import Grid
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.state import digest


def fingerprint(fields: Sequence[Field], index: SampleIndex) -> dict[str, Any]:
    values = [(field, field.column) for field in fields if field.column is not None]
    columns = sorted({column.name: column for _, column in values}.items())
    episodes = f"{len(index.counts)} #{digest(index.episodes.starts, index.episodes.ends)}"
    if index.chosen is not None:
        episodes += f", samples #{digest(index.chosen)}"
    return {
        "arrays": [f"{name} {_row_of(column)}" for name, column in columns],
        "chunks": [f"{name} {_lengths(column.grid)}" for name, column in columns],
        "episodes": episodes,
        "windows": sorted(
            f"{field.name} {field.window.steps.tolist()} {field.window.pad_mode}"
            for field, _ in values
            if field.window.offsets is not None or field.window.shift
        ),
        "pad": [index.lead, index.trail],
    }


def _row_of(column: Column) -> str:
    types, shapes = zip(*(array.as_recorded for array in column.arrays), strict=True)
    return f"{np.result_type(*set(types)).name} {list(shapes[0])}"


def adjustments_of(dataset: Any) -> frozenset[str]:
    """The changes that defaults made to the values or order, such as CF decoding, for a state."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return frozenset(getattr(dataset, "default_adjustments", ()))


def _lengths(grid: Grid) -> str:
    lengths = grid.band_rows if grid.edges is None else np.diff(grid.edges)
    return str(lengths[0]) if len(np.unique(lengths)) == 1 else f"#{digest(lengths)}"
