"""An array whose values are changed as they are decoded, so that caches hold the result."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.protocol import StoredArray
from fastpipe.plan import Integers

# Fills its second argument from the stored rows in its first. Its repr says what it does.
Conversion = Callable[[NDArray[Any], NDArray[Any]], None]


def converted(
    array: StoredArray, conversion: Conversion, dtype: np.dtype[Any], row_shape: tuple[int, ...]
) -> StoredArray:
    kind = _FetchedAndConverted if isinstance(array, Fetchable) else _Converted
    return kind(array, conversion, dtype, row_shape)


@dataclass(frozen=True)
class PadWithZeros:
    """Widens rows of bytes."""

    width: int

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        out[:, : stored.shape[1]], out[:, stored.shape[1] :] = stored, 0


@dataclass(frozen=True)
class Reorder:
    """Puts the entries along one axis in another order."""

    axis: int
    order: tuple[int, ...]

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        out[...] = stored.take(self.order, self.axis)


@dataclass(frozen=True)
class Renumber:
    """Replaces some numbers by others."""

    old: tuple[int, ...]  # ascending
    new: tuple[int, ...]

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        places = np.searchsorted(self.old, stored).clip(max=len(self.old) - 1)
        out[...] = np.where(np.take(self.old, places) == stored, np.take(self.new, places), stored)


@dataclass(frozen=True)
class Cast:
    """Changes only the type, such as opaque items to bytes."""

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        out[...] = stored


class _Converted(StoredArray):
    def __init__(
        self, inner: Any, conversion: Conversion, dtype: np.dtype[Any], row_shape: tuple[int, ...]
    ) -> None:
        self._inner, self._conversion = inner, conversion
        self.name, self.is_remote = inner.name, inner.is_remote
        self.shape, self.dtype = (inner.shape[0], *row_shape), dtype
        self.band_rows, self.band_edges = inner.band_rows, inner.band_edges

    @property
    def decoding_bytes(self) -> int:
        return int(self._inner.decoding_bytes)

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        self._conversion(self._inner.new_band(band, fetched)[: len(out)], out)

    def read_rows(
        self, band: int, places: Integers, out: NDArray[Any], targets: Integers, fetched: Any = None
    ) -> None:
        stored = np.empty((len(places), *self._inner.shape[1:]), self._inner.dtype)
        self._inner.read_rows(band, places, stored, np.arange(len(places)), fetched)
        rows = np.empty((len(places), *self.shape[1:]), self.dtype)
        self._conversion(stored, rows)
        out[targets] = rows

    def identity(self, band: int) -> str | None:
        stored = self._inner.identity(band)
        return stored and f"{stored} {self._conversion!r} {self.dtype}"


class _FetchedAndConverted(_Converted, Fetchable):
    _inner: Fetchable

    def fetch(self, bands: Sequence[int]) -> Future[list[Any]]:
        return self._inner.fetch(bands)

    def request_of(self, band: int) -> int:
        return self._inner.request_of(band)

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> StoredArray:
        inner = self._inner.with_cache_dir(cache_dir, limit)
        return converted(inner, self._conversion, self.dtype, self.shape[1:])
