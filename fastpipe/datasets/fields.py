"""The values of a sample, and the stored columns that they come from."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats import StoredArray
from fastpipe.formats.abilities import Fetchable
from fastpipe.plan import Integers
from fastpipe.plan.grid import Grid
from fastpipe.plan.hashing import permute
from fastpipe.plan.samples import Anchors
from fastpipe.plan.windows import Window
from fastpipe.support.cached import cached_property

_FLOATS = ("float16", "float32", "float64", "complex64", "complex128")
_ROWS_SAMPLED = 32
_LEAST_BANDS_SAMPLED = 8
_BYTES_PER_OBJECT = 48  # a pointer, and Python's header


class Column:
    """One array of every joined source, end to end."""

    def __init__(self, name: str, arrays: Sequence[StoredArray], source_rows: Integers) -> None:
        self.name, self.arrays = name, list(arrays)
        self.row_shape = tuple(arrays[0].shape[1:])
        # Strings may be of another width in each source, or of variable width in some.
        self.dtype = np.result_type(*{array.dtype for array in arrays})
        self.holds_strings = self.dtype.kind in "OSU"
        self.is_remote = any(array.is_remote and isinstance(array, Fetchable) for array in arrays)
        band_rows = np.array([array.band_rows for array in arrays], np.int64)
        self.grid = Grid(source_rows, band_rows, [array.band_edges for array in arrays])

    @cached_property
    def row_bytes(self) -> int:
        """Decoded. For variable-length strings, the mean over a few fixed bands."""
        values = math.prod(self.row_shape)
        if self.dtype.kind != "O":
            return max(1, values * self.dtype.itemsize)
        count = max(_LEAST_BANDS_SAMPLED, _ROWS_SAMPLED // self.grid.longest_band)
        bands = np.arange(min(count, self.grid.band_count), dtype=np.int64)
        lengths: list[int] = []
        for band in permute(bands, self.grid.band_count, 0).tolist():
            # The order depends on the result, so only damage, which every rank sees, is passed
            # over. It is raised again at the batch that needs this band.
            with suppress(StoreError):
                lengths += map(len, self.read_band(band).flat)
        return max(1, values * (sum(lengths) // max(1, len(lengths)) + _BYTES_PER_OBJECT))

    def read_band(self, band: int) -> NDArray[Any]:
        """One band, in fresh memory."""
        bands = np.array([band], np.int64)
        (source,), (number,) = self.grid.origin(bands)
        (first,), (end,) = self.grid.bounds(bands)
        array = self.arrays[source]
        out = np.empty((end - first, *self.row_shape), array.dtype)
        array.read_band(int(number), out)
        return out


class EpisodeValues:
    """One value for each episode, found by the episode's number."""

    def __init__(self, numbers: Integers, values: NDArray[Any]) -> None:
        self.numbers, self.values = numbers, values


class Field(NamedTuple):
    """One leaf of a sample. The engine, `dataset[i]`, preloading and `to_zarr` all go by these."""

    name: str
    # "value", read from rows; "mask", true where a window is padded; the anchor's "episode" or
    # "row"; or an "episode value".
    kind: str
    window: Window
    column: Column | None = None  # for a value, unless its rows are preloaded
    by_episode: EpisodeValues | None = None
    as_fraction: bool = False  # cached as uint8, and delivered as float32 divided by 255

    def derive(self, anchors: Anchors, is_pad: NDArray[np.bool_]) -> NDArray[Any]:
        """The values of a field that has no column, which follow from where its samples lie."""
        if self.kind == "mask":
            return is_pad
        if self.by_episode is not None:
            return self.by_episode.values[self.by_episode.numbers.searchsorted(anchors.episodes)]
        return anchors.rows if self.kind == "row" else anchors.episodes

    def blank(self, values: NDArray[Any], is_pad: NDArray[np.bool_]) -> None:
        """Under pad_mode="zeros", clear the rows that stand in for padding."""
        if self.window.pad_mode == "zeros" and values.size:
            values[is_pad] = values.flat[0][:0] if values.dtype.kind in "OSU" else 0


def fits_a_batch(dtype: np.dtype[Any]) -> bool:
    """Whether it is text, or a type that torch has."""
    return dtype.kind in "OSUbiu" or dtype.name in _FLOATS
