"""The filters that we undo ourselves. h5py undoes the rest, under its lock."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module

import h5py
import numpy as np
from numcodecs import Fletcher32

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.compressors import compressor
from fastpipe.formats.codecs.step import CodecStep, Size, as_bytes
from fastpipe.formats.hdf5.nodes import Filter
from fastpipe.native import calls

# By their numbers in HDF5's register, to their names in a ChunkMap.
_OURS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}


def own_filters(filters: Sequence[Filter], item_bytes: int) -> tuple[str, ...] | None:
    """None unless we can undo them all."""
    names = tuple(_OURS.get(filter.number, "") for filter in filters)
    for name, filter in zip(names, filters, strict=True):
        if name == "shuffle" and filter.settings != (item_bytes,):
            return None
    # Only the core decodes lzf, and it takes one compressor at most.
    if "lzf" in names and ({"zlib", "blosc", "zstd"} & {*names} or not calls.can_decode(names)):
        return None
    return None if "" in names else names


def require_filters(filters: Sequence[Filter]) -> None:
    """Raise unless h5py can undo them all."""
    for filter in filters:
        if not h5py.h5z.filter_avail(filter.number):
            with suppress(ImportError):
                import_module("hdf5plugin")  # which registers its filters
        if not h5py.h5z.filter_avail(filter.number):
            raise StoreError(
                f"it needs the plug-in filter {_label(filter)}, which is not installed. "
                "`pip install hdf5plugin` brings the common ones; for another, name its folder in "
                "HDF5_PLUGIN_PATH"
            )


def encoding_of(filters: Sequence[Filter]) -> str:
    return "+".join(map(_label, filters)) or "raw"


def _label(filter: Filter) -> str:
    if filter.number in _OURS:
        return "gzip" if filter.number == 1 else _OURS[filter.number]
    name = filter.name.partition(";")[0]  # some go on to advertise
    return f"{filter.number} ({name})" if name else str(filter.number)


def undo_filters(
    names: tuple[str, ...], skipped: int, item_bytes: int, data: memoryview, room: memoryview
) -> memoryview:
    """A chunk's bytes, perhaps in `room`, which has their size.

    `skipped` has a bit for each filter that was not applied to this chunk.
    """
    if names and calls.decode(names, item_bytes, data, room, skipped):
        return room
    steps: list[CodecStep] = []
    size = Size(len(room), True)
    for name in (name for at, name in enumerate(names) if not skipped >> at & 1):
        if name == "shuffle":
            step = CodecStep(name, partial(_unshuffle, item_bytes), size, size)
        elif name == "fletcher32":
            step = CodecStep(name, _fletcher32, size, Size(size.most + 4, size.is_exact))
        elif decode := compressor(name, {}):
            step = CodecStep(name, decode, size, size.compressed())
        else:  # only the core decodes lzf. Without it, `own_filters` leaves the array to h5py.
            raise StoreError(f"{name} could not decode it")
        steps.insert(0, step)
        size = step.encoded
    for step in steps:
        data = step.run(data, room if step is steps[-1] else None)
    Size(len(room), True).check(len(data))
    return data


def _unshuffle(item_bytes: int, data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if item_bytes == 1:
        return data
    out = size.buffer(len(data), out)
    whole = len(data) - len(data) % item_bytes  # a checksum may follow the items, and stays put
    planes = np.frombuffer(data[:whole], np.uint8).reshape(item_bytes, -1)
    np.frombuffer(out[:whole], np.uint8).reshape(-1, item_bytes)[...] = planes.T
    out[whole:] = data[whole:]
    return out


def _fletcher32(data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if len(data) <= 4:
        raise StoreError("it is truncated")
    try:
        return as_bytes(Fletcher32().decode(data))
    except RuntimeError:
        raise StoreError("its fletcher32 checksum failed") from None
