"""Learns what a dataset reads through `open_arrays` or a ChunkDataset, by watching a sample."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from fastpipe.datasets.bulk.samples import read_samples
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.formats.arrays.array import ReadOnlyNode
from fastpipe.formats.arrays.selection import Places
from fastpipe.formats.cache import ON_READ
from fastpipe.formats.protocol import StoredArray
from fastpipe.loaders.generators import Generators
from fastpipe.loaders.per_sample.sample_buffer import slot_bytes_for
from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key
from fastpipe.support.held import objects_held_by

_PAIRS = 6
_SHARED = ("fastpipe.", "zarr.", "h5py.", "_thread", "_io")  # modules of arrays, locks and files
_LONGEST_COPIED, _LARGEST_COPIED = 1000, 16 * 2**20  # a list's items, and an array's bytes


class ArrayUse(NamedTuple):
    """What one sample read of one array. The tuples have an entry for each axis."""

    name: str
    item_bytes: int
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    first: tuple[int, ...]
    extent: tuple[int, ...]  # how many places were read
    jumps: tuple[int, ...]  # between those, of a chunk or more
    chunks: int  # how many were touched


class Footprint(NamedTuple):
    """What one sample takes."""

    used_bytes: int  # of the arrays
    chunk_bytes: int  # the chunks that hold those
    array_bytes: int  # the whole arrays
    slot_bytes: int  # in a SampleBuffer, or 0 if it cannot be kept there


class ReadLog:
    def __init__(self) -> None:
        self._reads: dict[StoredArray, list[Sequence[Places]]] = {}

    def watch(self, read: Callable[[], Any]) -> Any:
        token = ON_READ.set(lambda array, places: self._reads.setdefault(array, []).append(places))
        try:
            return read()
        finally:
            ON_READ.reset(token)

    def uses(self) -> list[ArrayUse]:
        return [use for array, reads in self._reads.items() if (use := _summarise(array, reads))]


def footprint_of(log: ReadLog, samples: list[Any]) -> Footprint | None:
    if not (uses := log.uses()):
        return None
    return Footprint(
        sum(use.item_bytes * prod(use.extent) for use in uses),
        sum(use.item_bytes * prod(use.chunk) * use.chunks for use in uses),
        sum(use.item_bytes * prod(use.shape) for use in uses),
        slot_bytes_for(samples),
    )


def holds_our_arrays(dataset: Any) -> bool:
    return any(issubclass(type(it), ReadOnlyNode | ChunkDataset) for it in objects_held_by(dataset))


def raw_library_of(dataset: Any) -> str | None:
    """ "zarr" or "h5py", if it holds one of their arrays that decodes many rows for each read."""
    for value in objects_held_by(dataset):
        library, name = type(value).__module__.partition(".")[0], type(value).__name__
        is_h5py = (library, name) == ("h5py", "Dataset") and value and value.compression
        if (is_h5py or (library, name) == ("zarr", "Array")) and value.chunks[:1] > (1,):
            return library
    return None


def places_to_probe(size: int) -> Integers:
    """Pairs of neighbours, at uneven spacing so that they keep step with no grid."""
    stretch = max(1, (size - 1) // _PAIRS)
    firsts = [pair * stretch + derive_key(pair) % stretch for pair in range(_PAIRS)]
    return np.array([(at, at + 1) for at in firsts if at + 1 < size], np.int64).ravel()


def probe(dataset: Any, indices: Sequence[int]) -> tuple[list[list[ArrayUse]], int]:
    """What each of these samples reads, and the room that one takes in a SampleBuffer.

    It is seeded, since every rank must see the same.
    """
    generators, uses, samples = Generators(dataset), [], list[Any]()
    with generators.put_back():
        generators.seed(0)
        for index in indices:
            log = ReadLog()
            with suppress(Exception):  # it is raised again at the batch that has this sample
                samples += log.watch(lambda: list(read_samples(dataset, [index])))  # noqa: B023
            uses.append(log.uses())
    return uses, slot_bytes_for(samples)


def copy_to_probe(dataset: Any) -> Any:
    """A copy whose state reading may change, or None. It shares bulk data and open files."""

    stand_ins = {}
    for value in objects_held_by(dataset):
        if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPIED:
            stand_ins[id(value)] = value.view()
            stand_ins[id(value)].flags.writeable = False
        elif type(value) in (list, tuple, dict) and len(value) > _LONGEST_COPIED:
            stand_ins[id(value)] = copy.copy(value)
        elif type(value).__module__.startswith(_SHARED) or (
            isinstance(value, torch.Tensor) and value.nbytes > _LARGEST_COPIED
        ):
            stand_ins[id(value)] = value
    with suppress(Exception):  # a class may refuse in any way
        return copy.deepcopy(dataset, stand_ins)
    return None


def _summarise(array: StoredArray, reads: list[Sequence[Places]]) -> ArrayUse | None:
    first, count, jumps, chunks = [], [], [], 1
    for axis, side in enumerate(array.chunk_shape):
        each = [read[axis] if axis < len(read) else range(array.shape[axis]) for read in reads]
        places = np.unique(np.concatenate([np.asarray(part, np.int64) for part in each]))
        if not len(places):
            return None
        first.append(int(places[0]))
        count.append(len(places))
        chunks *= len(np.unique(places // side))
        jumps.append(int((np.diff(places) > side).sum()))
    item_bytes = array.dtype.itemsize
    if array.dtype.hasobject:
        values = array.read_chunk((0,) * len(array.shape))
        item_bytes += sum(map(len, values.flat)) // values.size
    chunk = tuple(map(min, array.chunk_shape, array.shape))
    layout = array.name, item_bytes, array.shape, chunk
    return ArrayUse(*layout, tuple(first), tuple(count), tuple(jumps), chunks)
