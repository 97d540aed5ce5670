"""What it costs to read one row of a column by itself. No order depends on these."""

import math
from typing import NamedTuple

import numpy as np

from fastpipe.datasets.fields import Column
from fastpipe.formats import StoredArray
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.native import calls

_BANDS_SAMPLED = 6
_STREAM_BYTES = 2**21  # zstd's usual window
_LEAST_PLAIN_ROW = 4096


class RowCost(NamedTuple):
    # The rows that are decoded along with a wanted one. None if nothing is decoded: the row is
    # uncompressed, or `decoded_dir` has it.
    wasted_rows: float | None
    buffer_bytes: int  # what a thread holds meanwhile


def sampled_bands(column: Column) -> list[tuple[StoredArray, int]]:
    """A few, spread over the column."""
    grid, count = column.grid, min(_BANDS_SAMPLED, column.grid.band_count)
    sampled = grid.origin(np.arange(count) * grid.band_count // count)
    return [(column.arrays[source], band) for source, band in np.transpose(sampled).tolist()]


def row_cost(column: Column, disk: DecodedDir | None) -> RowCost:
    """From a few bands, since Blosc chooses its blocks for each chunk."""
    grid, bands = column.grid, sampled_bands(column)
    band_bytes = grid.longest_band * column.row_bytes
    if disk is not None and not disk.is_full and any(disk.key(*band) for band in bands):
        return RowCost(None, band_bytes)
    wasted, buffers = [], []
    for array, band in bands:
        way, block = ((described := array.described()) and calls.peek(described, band)) or ("", 0)
        width = math.prod(array.chunk_shape[1:]) * array.dtype.itemsize  # of a row, in one chunk
        # Blosc may have compressed other chunks, and with small rows those would cost too much.
        if way == "blocks" or (way == "ranges" and block and width < _LEAST_PLAIN_ROW):
            wasted.append(min(block / width, grid.longest_band - 1))
            buffers.append(block)
        elif way != "ranges":
            wasted.append(grid.longest_band - 1)
            chunk = band_bytes if column.dtype.hasobject else min(array.decoding_bytes, band_bytes)
            buffers.append(_STREAM_BYTES if way == "streamed" else chunk)
    return RowCost(sum(wasted) / len(bands) if wasted else None, max(buffers, default=0))
