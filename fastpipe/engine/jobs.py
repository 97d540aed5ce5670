"""All of a loader's caches, and the jobs that fill them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fastpipe.datasets.fields import Column
from fastpipe.engine.budget import Budget
from fastpipe.engine.cache import Admission, Cache, Pressure
from fastpipe.engine.groups import Group
from fastpipe.engine.located import Piece
from fastpipe.engine.requests import Job
from fastpipe.engine.row_cache import PagedCache, StringCache
from fastpipe.engine.whole_cache import FirstComeCache, WholeCache
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.reading import Load, Reader
from fastpipe.plan import Integers

_REQUEST_BYTES = 8 * 2**20
_MOST_BANDS_PER_REQUEST = 256
_STRING_SLACK = 1.1
Readers = Mapping[Column, Reader]


class Caches:
    """They outlive a pass, so that a later epoch finds what an earlier one decoded."""

    def __init__(self, budget: Budget, in_batch: Sequence[Group], readers: Readers) -> None:
        """The groups `in_batch` are those whose rows could be decoded straight into a batch."""
        self.readers, self.clock = readers, 0
        given = [(group, None, group.total_bytes) for group in budget.whole] + [
            (group, pages, pages * group.page_bytes) for group, pages in budget.streamed
        ]
        of_strings = sum(size for group, _, size in given if _has_strings(group))
        spare = max(0, budget.memory - sum(size for _, _, size in given))
        self.all: list[Cache] = []
        for group, pages, size in given:
            cache: Cache
            if _has_strings(group):
                limit = int(size * (_STRING_SLACK + spare / of_strings))
                cache = StringCache(
                    group, pages or _pages_for_all(group), budget.evict_newest, limit
                )
            elif pages is None:
                cache = WholeCache(group)
            elif group in in_batch:
                cache = FirstComeCache(group, pages)
            else:
                cache = PagedCache(group, pages, budget.evict_newest)
            self.all.append(cache)

    @property
    def read_ahead(self) -> bool:
        return any(cache.reads_ahead for cache in self.all)

    def admit(self, piece: Piece, pressure: Pressure) -> list[Admission] | None:
        """None if the piece cannot fit yet; then nothing has been admitted."""
        admits = []
        for cache in self.all:
            if (admit := cache.prepare(piece, pressure)) is None:
                return None
            admits.append(admit)
        return [admit() for admit in admits]


def load_table(group: Group, bands: Integers, pages: Integers) -> Integers:
    """For each band: its source, its number there, its count of rows, and its pages."""
    first, end = group.grid.bounds(bands)
    return np.column_stack([*group.grid.origin(bands), end - first, pages])


def runs_of(table: Integers, page_rows: int) -> Integers:
    """A run for each page of a `load_table`."""
    counts = np.minimum(table[:, 2:3] - page_rows * np.arange(table.shape[1] - 3), page_rows)
    bands, pages = np.nonzero(counts > 0)
    places = pages * page_rows, counts[bands, pages], table[bands, 3 + pages]
    return np.column_stack([table[bands, :2], *places, 0 * bands])


def make_jobs(cache: Cache, readers: Readers, table: Integers, job_bytes: int) -> list[Job]:
    """Jobs of about `job_bytes` that load these bands of each of the cache's columns."""
    jobs, loads, size = list[Job](), list[Load](), 0
    for column, arena in zip(cache.group.columns, cache.arenas, strict=True):
        reader = readers[column]
        band_bytes = cache.group.grid.longest_band * column.row_bytes
        if column.is_remote:
            jobs += _remote_jobs(Load(reader, table, arena), cache.page_rows, band_bytes)
            continue
        parts = min(len(table), -(-len(table) * band_bytes // job_bytes))
        for start, stop in pairwise(len(table) * part // parts for part in range(parts + 1)):
            if loads and size + (stop - start) * band_bytes > job_bytes:
                jobs.append(Job(loads, size))
                loads, size = [], 0
            loads.append(Load(reader, runs_of(table[start:stop], cache.page_rows), arena))
            size += (stop - start) * band_bytes
    return [*jobs, Job(loads, size)] if loads else jobs


def _remote_jobs(load: Load, page_rows: int, band_bytes: int) -> list[Job]:
    requests: dict[tuple[int, int], list[int]] = {}
    arrays = load.reader.arrays
    for at, (source, band) in enumerate(load.runs[:, :2].tolist()):
        array = arrays[source]
        request = array.request_of(band) if isinstance(array, Fetchable) else band
        requests.setdefault((source, request), []).append(at)
    step = max(1, min(_REQUEST_BYTES // band_bytes, _MOST_BANDS_PER_REQUEST))
    jobs = []
    for (source, _), same in requests.items():
        array = arrays[source]
        remote = array if array.is_remote and isinstance(array, Fetchable) else None
        for part in (same[at : at + step] for at in range(0, len(same), step)):
            own = load._replace(runs=runs_of(load.runs[part], page_rows))
            jobs.append(Job([own], len(part) * band_bytes, remote))
    return jobs


def _has_strings(group: Group) -> bool:
    return any(column.dtype.hasobject for column in group.columns)


def _pages_for_all(group: Group) -> int:
    first, last = group.stretches
    return group.total_bytes // group.page_bytes + int((last - first + 1).sum())
