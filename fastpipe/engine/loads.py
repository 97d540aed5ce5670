"""The unit of work for a reading thread."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column
from fastpipe.formats import StoredArray
from fastpipe.formats.abilities import Fetchable
from fastpipe.plan import Integers

# Small bands are handed over several at a time, since each hand-over takes a lock.
_JOB_BYTES = 512 * 1024
_MOST_BANDS_PER_JOB = 32
_MOST_BANDS_PER_REQUEST = 256


class Load(NamedTuple):
    array: StoredArray
    band: int
    rows: int
    place: int | Integers  # the arena row where it starts, or the arena row of each of its rows


class Job(NamedTuple):
    """Bands to decode into one arena. Those of a remote job are fetched in one go."""

    arena: NDArray[Any]
    loads: Sequence[Load]
    size: int
    is_remote: bool

    def fetch(self) -> list[Any]:
        array = self.loads[0].array
        assert isinstance(array, Fetchable)
        return array.fetch([load.band for load in self.loads]).result()

    def decode(self, fetched: Sequence[Any] | None) -> None:
        arena = self.arena
        for number, (array, band, rows, place) in enumerate(self.loads):
            stored = None if fetched is None else fetched[number]
            if isinstance(place, int) and array.dtype == arena.dtype:
                array.read_band(band, arena[place : place + rows], stored)
            else:
                decoded = np.empty((rows, *arena.shape[1:]), array.dtype)
                array.read_band(band, decoded, stored)
                arena[slice(place, place + rows) if isinstance(place, int) else place] = decoded


def make_jobs(
    columns: Sequence[Column],
    arenas: Sequence[NDArray[Any]],
    bands: Integers,
    places: Sequence[int | Integers],
) -> list[Job]:
    """Jobs that decode these bands of every column to these places."""
    grid = columns[0].grid
    sources, numbers = grid.origin(bands)
    first, end = grid.bounds(bands)
    wanted = list(
        zip(sources.tolist(), numbers.tolist(), (end - first).tolist(), places, strict=True)
    )
    jobs = []
    for column, arena in zip(columns, arenas, strict=True):
        arrays, band_bytes = column.arrays, grid.longest_band * column.row_bytes
        loads = [Load(arrays[source], band, rows, place) for source, band, rows, place in wanted]
        if column.is_remote:
            parts = _by_request(loads, band_bytes)
        else:
            step = max(1, min(_JOB_BYTES // band_bytes, _MOST_BANDS_PER_JOB))
            parts = [loads[start : start + step] for start in range(0, len(loads), step)]
        jobs += [
            Job(arena, part, len(part) * band_bytes, part[0].array.is_remote) for part in parts
        ]
    return jobs


def _by_request(loads: list[Load], band_bytes: int) -> list[list[Load]]:
    requests: dict[tuple[int, int], list[Load]] = {}
    for load in loads:
        requests.setdefault(
            (
                id(load.array),
                load.array.request_of(load.band)
                if isinstance(load.array, Fetchable)
                else load.band,
            ),
            [],
        ).append(load)
    step = max(1, min(16 * _JOB_BYTES // band_bytes, _MOST_BANDS_PER_REQUEST))
    return [same[at : at + step] for same in requests.values() for at in range(0, len(same), step)]
