"""A few samples, read on the caller's own thread. This serves `dataset[i]`; loaders plan ahead."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column, Field
from fastpipe.formats.cache import CACHE, DEFAULT_BYTES, ON_READ
from fastpipe.plan import Integers
from fastpipe.plan.samples import Anchors


def indexing_memory(fields: Sequence[Field]) -> int:
    """Room for the bands of two samples, so that reading in order decodes each band once."""
    held = DEFAULT_BYTES
    for field in fields:
        if field.column is not None:
            band, (least, greatest) = field.column.grid.longest_band, field.window.reach
            bands = min(len(field.window.steps), -(-(greatest - least) // band) + 1)
            held += 2 * bands * band * field.column.row_bytes
    return held


def read_values(fields: Sequence[Field], anchors: Anchors) -> list[Any]:
    """For each field, its values for these samples: a tensor, or a list of text."""
    room = indexing_memory(fields)
    windows = {field.window: None for field in fields}
    rows = {window: window.rows(anchors) for window in windows}
    values = []
    for field in fields:
        wanted, is_pad = rows[field.window]
        if field.column is None:
            found = field.derive(anchors, is_pad).copy()
        else:
            found = read_rows(field.column, wanted, room)
            field.blank(found, is_pad)
            if field.as_fraction:
                found = np.divide(found, np.float32(255))
        values.append(found.tolist() if found.dtype.kind in "OSU" else torch.from_numpy(found))
    return values


def read_rows(column: Column, rows: Integers, room: int = 0) -> NDArray[Any]:
    """Each band is taken from the cache once, however many of the rows lie in it."""
    bands, places = column.grid.locate(rows.ravel())
    out = np.empty((rows.size, *column.row_shape), column.dtype)
    order = bands.argsort(kind="stable")
    cuts = [0, *(np.flatnonzero(np.diff(bands[order])) + 1).tolist(), rows.size]
    on_read = ON_READ.get()
    sources, numbers = column.grid.origin(bands[order[cuts[:-1]]])
    for source, band, (start, stop) in zip(
        sources.tolist(), numbers.tolist(), pairwise(cuts), strict=True
    ):
        array, same = column.arrays[source], order[start:stop]
        if on_read is not None:
            on_read(array, [array.rows_of(band).start + places[same]])
        found = None
        if CACHE.has_disk:
            found = CACHE.rows_from_disk(array, array.rows_of(band).start + places[same])
        if found is None:
            found = CACHE.get((array, band), partial(array.new_band, band), room)[places[same]]
        out[same] = found
    return out.reshape(*rows.shape, *column.row_shape)
