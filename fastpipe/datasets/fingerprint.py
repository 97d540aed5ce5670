"""What a saved state remembers of a dataset. Paths are left out, since data gets moved."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastpipe.datasets.fields import Field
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
        "arrays": [
            f"{name} {column.dtype.name} {list(column.row_shape)}" for name, column in columns
        ],
        "chunks": [f"{name} {_lengths(column.grid)}" for name, column in columns],
        "episodes": episodes,
        "windows": sorted(
            f"{field.name} {field.window.steps.tolist()} {field.window.pad_mode}"
            for field, _ in values
            if field.window.offsets is not None or field.window.shift
        ),
        "pad": [index.lead, index.trail],
    }


def _lengths(grid: Grid) -> str:
    lengths = grid.band_rows if grid.edges is None else np.diff(grid.edges)
    return str(lengths[0]) if len(np.unique(lengths)) == 1 else f"#{digest(lengths)}"
