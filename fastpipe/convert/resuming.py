"""Decides whether the rows that an earlier `to_zarr` call wrote can be kept."""

from typing import Any

import numpy as np

from fastpipe.convert.columns import Columns, RowBlock, same_values
from fastpipe.convert.draft import Draft
from fastpipe.convert.source import RowReader
from fastpipe.errors import StoreError, warn
from fastpipe.formats import open_sources
from fastpipe.formats.survey import verify_bands
from fastpipe.formats.zarr.writing import (
    NEWEST_FORMAT,
    open_array,
    open_group,
)
from fastpipe.support.cpus import usable_cores
from fastpipe.support.progress import progress_bar

_CHECKED_BATCHES = 8


def rows_to_keep(
    draft: Draft, layout: Any, source: RowReader, columns: Columns, first: RowBlock
) -> int:
    """How many rows of an earlier run to keep: all if some batches recompute alike, else none."""
    done, earlier_layout = draft.progress()
    if not done or not draft.store.exists():
        return 0
    if earlier_layout == layout and 0 < done <= (source.total or 0):
        last = (done - 1) // source.batch_size
        for number in np.unique(np.linspace(0, last, _CHECKED_BATCHES).round()).astype(int):
            start, block = int(number) * source.batch_size, first
            if start:
                rows, batch = source.batch(start, done)
                block = columns.block(batch, rows)
            if not _is_stored(draft, columns, start, [values[: done - start] for values in block]):
                break
        else:
            if _is_sound(draft, columns, done):
                return done
    warn(
        f"The {done:,} rows that an earlier run left in {draft.folder} are damaged, or may not "
        "be what this call computes, so it starts again from the first row."
    )
    return 0


def _is_sound(draft: Draft, columns: Columns, done: int) -> bool:
    """Checks every chunk written so far: a power cut or a clean-up may have lost any of them."""
    [store] = open_sources(draft.store)
    arrays = [store.open_array(column.array) for column in columns.all]
    # Later chunks may be absent, but not damaged: writing a part of one reads it first.
    needed = [band * a.band_rows < done for a in arrays for band in range(a.band_count)]
    with progress_bar(len(needed), "Checking earlier rows", "chunks") as bar:
        for is_needed, band in zip(needed, verify_bands(arrays, usable_cores()), strict=True):
            found = band[0] if band else True  # rows of no size have no chunk
            if isinstance(found, OSError):
                raise found
            if isinstance(found, StoreError) or (is_needed and not found):
                return False
            bar.update()
    return True


def _is_stored(draft: Draft, columns: Columns, start: int, block: RowBlock) -> bool:
    try:
        group = open_group(draft.store, NEWEST_FORMAT)
        return all(
            same_values(open_array(group, column.array)[start : start + len(values)], values)
            for column, values in zip(columns.all, block, strict=True)
        )
    except (KeyError, ValueError, RuntimeError):  # damaged by whatever ended that run
        return False
