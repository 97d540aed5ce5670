"""Cuts the runs that a cache must read into jobs for the threads."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from fastpipe.datasets.fields import Column
from fastpipe.engine.cache import Cache
from fastpipe.engine.requests import Job
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.reading import Load, Reader, band_cuts
from fastpipe.plan import Integers

Readers = Mapping[Column, Reader]
_SMALLEST_JOB, _ALL_JOBS_BYTES = 512 * 1024, 64 * 2**20
_REQUEST_BYTES = 8 * 2**20
_MOST_BANDS_PER_REQUEST = 256


def make_jobs(
    cache: Cache, readers: Readers, runs: Integers, threads: int, memory: int
) -> list[Job]:
    """Jobs that read these runs of each of the cache's columns.

    They are few, since each takes the GIL from the training loop; but enough for every thread.
    """
    jobs, loads, size = list[Job](), list[Load](), 0
    cuts = band_cuts(runs)
    bands = len(cuts) - 1
    shared = min(bands * cache.group.band_bytes, _ALL_JOBS_BYTES)
    job_bytes = max(_SMALLEST_JOB, shared // max(1, threads))
    for column, arena in zip(cache.group.columns, cache.arenas, strict=True):
        reader = readers[column]
        band_bytes = cache.group.grid.longest_band * column.row_bytes
        if column.is_remote and band_bytes <= memory:  # a larger band comes a chunk at a time
            jobs += _remote_jobs(Load(reader, runs, arena), cuts, band_bytes)
            continue
        parts = min(bands, -(-bands * band_bytes // job_bytes))
        for start, stop in pairwise(bands * part // parts for part in range(parts + 1)):
            if loads and size + (stop - start) * band_bytes > job_bytes:
                jobs.append(Job(loads, size))
                loads, size = [], 0
            loads.append(Load(reader, runs[cuts[start] : cuts[stop]], arena))
            size += (stop - start) * band_bytes
    return [*jobs, Job(loads, size)] if loads else jobs


def _remote_jobs(load: Load, cuts: list[int], band_bytes: int) -> list[Job]:
    requests: dict[tuple[int, int], list[Integers]] = {}
    reader, runs, arena = load
    for (source, band), (start, stop) in zip(
        runs[cuts[:-1], :2].tolist(), pairwise(cuts), strict=True
    ):
        array = reader.arrays[source]
        request = array.request_of(band) if isinstance(array, Fetchable) else band
        requests.setdefault((source, request), []).append(runs[start:stop])
    step = max(1, min(_REQUEST_BYTES // band_bytes, _MOST_BANDS_PER_REQUEST))
    jobs = []
    for (source, _), bands in requests.items():
        array = reader.arrays[source]
        remote = array if array.is_remote and isinstance(array, Fetchable) else None
        for part in (bands[at : at + step] for at in range(0, len(bands), step)):
            jobs.append(
                Job([Load(reader, np.concatenate(part), arena)], len(part) * band_bytes, remote)
            )
    return jobs
