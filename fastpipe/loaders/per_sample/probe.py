"""Learns what a dataset reads, by watching it read a few samples."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from fastpipe.datasets.bulk.workers import private_copy, read_samples
from fastpipe.formats.arrays.selection import Places
from fastpipe.formats.cache import ON_READ
from fastpipe.formats.protocol import StoredArray
from fastpipe.loaders.generators import Generators
from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key

_PAIRS = 6
_RAW_ARRAYS = {"zarr": "Array", "h5py": "Dataset"}
_WASTEFUL = 2  # a raw read matters if its chunk is this many times its size


class ArrayUse(NamedTuple):
    """What one sample read of one array. The tuples have an entry for each axis."""

    name: str
    item_bytes: int
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    first: tuple[int, ...]
    extent: tuple[int, ...]  # how many places were read
    jumps: tuple[int, ...]  # between those, of a chunk or more


class Sighting(NamedTuple):
    samples: list[list[ArrayUse]]  # in pairs of neighbours
    raw_library: str | None  # "zarr" or "h5py", if it decodes whole chunks for parts of them


class RawRead(NamedTuple):
    """An indexing for which zarr or h5py itself decoded whole chunks."""

    library: str
    array: Any
    selection: Any
    values: Any
    seconds: float


def places_to_probe(size: int) -> Integers:
    """Pairs of neighbours, at uneven spacing so that they keep step with no grid."""
    stretch = max(1, (size - 1) // _PAIRS)
    firsts = [pair * stretch + derive_key(pair) % stretch for pair in range(_PAIRS)]
    return np.array([(at, at + 1) for at in firsts if at + 1 < size], np.int64).ravel()


def probe(dataset: Any, indices: Sequence[int]) -> Sighting:
    """Seeded, since every rank must see the same; and it leaves the dataset as it was."""
    dataset = private_copy(dataset)
    generators, wasteful = Generators(dataset), set[str]()

    def note(read: RawRead) -> None:
        if prod(read.array.chunks) >= _WASTEFUL * max(1, getattr(read.values, "size", 1)):
            wasteful.add(read.library)

    with generators.put_back(), watching_raw_reads(note):
        generators.seed(0)
        samples = [_uses_of(dataset, index) for index in indices]
    return Sighting(samples, min(wasteful, default=None))


def _uses_of(dataset: Any, index: int) -> list[ArrayUse]:
    reads: dict[StoredArray, list[Sequence[Places]]] = {}
    token = ON_READ.set(lambda array, places: reads.setdefault(array, []).append(places))
    # An error is raised again at the batch that has this sample, if any does.
    with suppress(Exception):
        try:
            list(read_samples(dataset, [index]))
        finally:
            ON_READ.reset(token)
        return [use for array, made in reads.items() if (use := _summarise(array, made))]
    return []


def _summarise(array: StoredArray, reads: list[Sequence[Places]]) -> ArrayUse | None:
    first, count, jumps = [], [], []
    for axis, side in enumerate(array.chunk_shape):
        each = [read[axis] if axis < len(read) else range(array.shape[axis]) for read in reads]
        places = np.unique(np.concatenate([np.asarray(part, np.int64) for part in each]))
        if not len(places):
            return None
        first.append(int(places[0]))
        count.append(len(places))
        jumps.append(int((np.diff(places) > side).sum()))
    item_bytes = array.dtype.itemsize
    if array.dtype.hasobject:
        values = array.read_chunk((0,) * len(array.shape))
        item_bytes += sum(map(len, values.flat)) // values.size
    chunk = tuple(map(min, array.chunk_shape, array.shape))
    return ArrayUse(array.name, item_bytes, array.shape, chunk, *map(tuple, (first, count, jumps)))


@contextmanager
def watching_raw_reads(note: Callable[[RawRead], None]) -> Iterator[None]:
    """Tell `note` of each such read on this thread."""
    with ExitStack() as watches:
        for library, name in _RAW_ARRAYS.items():
            if kind := getattr(sys.modules.get(library), name, None):
                watches.enter_context(_watching_raw(kind, library, note))
        yield


@contextmanager
def _watching_raw(kind: Any, library: str, note: Callable[[RawRead], None]) -> Iterator[None]:
    """A dataset may open its file for each sample, so only the class can be watched."""
    original, thread = kind.__getitem__, threading.get_ident()

    def watched(array: Any, index: Any, *more: Any, **options: Any) -> Any:
        began = perf_counter()
        values = original(array, index, *more, **options)
        is_ours = threading.get_ident() == thread and array.chunks
        # h5py reads part of a chunk by itself, unless that is compressed.
        if is_ours and (library == "zarr" or array.compression is not None):
            note(RawRead(library, array, index, values, perf_counter() - began))
        return values

    kind.__getitem__ = watched
    try:
        yield
    finally:
        if kind.__getitem__ is watched:  # else another probe is under way, which calls this
            kind.__getitem__ = original
