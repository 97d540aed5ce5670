"""Checks of xarray-style data whose shapes fit: packed values, swapped axes and other units."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from fastpipe.errors import StoreError, warn
from fastpipe.formats import Source, StoredArray
from fastpipe.formats.cf import encoding_of
from fastpipe.formats.protocol import ask_each
from fastpipe.support.parallel import map_concurrently

_SOURCES_COMPARED = 8  # units and coordinates cost a read from each
_LONGEST_COORDINATE = 2**20
Axes = tuple[str | None, ...]


def warn_if_encoded(arrays: Mapping[str, Sequence[StoredArray]]) -> None:
    """Warn of CF-encoded values that will come raw. Only the first and last source are read."""

    def encoding(array: StoredArray) -> list[str]:
        with suppress(OSError, StoreError):  # raw values need no attributes
            return encoding_of(array)
        return []

    ends = list(dict.fromkeys(joined[at] for joined in arrays.values() for at in (0, -1)))
    is_remote = any(array.is_remote for array in ends)
    encodings = dict(zip(ends, map_concurrently(encoding, ends, is_remote), strict=True))
    found = [
        f"{name or joined[0].name!r} ({', '.join(attributes)})"
        for name, joined in arrays.items()
        if (attributes := encodings[joined[0]] or encodings[joined[-1]])
    ]
    if found:
        warn(
            f"These values come raw, not as xarray shows them: {', '.join(found)}. Pass "
            "decode_cf=True to decode them, or decode_cf=False to keep them so without a warning."
        )


def check_axes(
    sources: Sequence[Source], arrays: Mapping[str, Sequence[StoredArray]], rows_are_stated: bool
) -> None:
    """Where axes have names, as in xarray's data, they must line up."""
    first_axes = map_concurrently(partial(_axes, sources[0]), list(arrays), sources[0].is_remote)
    named = {name: axes for name, axes in zip(arrays, first_axes, strict=True) if axes}
    if not named:
        return
    if not rows_are_stated:
        _compare_arrays(named)
    all_axes = ask_each(sources, lambda source: [_axes(source, name) for name in named])
    for source, own in zip(sources, all_axes, strict=True):
        for (name, axes), other in zip(named.items(), own, strict=True):
            if _are_swapped(axes, other):
                raise StoreError(
                    f"Joined sources disagree: {name!r} has the axes {axes} in {sources[0].name}, "
                    f"and {other} in {source.name}. Transpose one of them, and save it again."
                )
    others = np.unique(np.linspace(0, len(sources) - 1, _SOURCES_COMPARED).astype(int))[1:]
    for at in others.tolist():
        with suppress(OSError, StoreError):
            if cause := _other_units(named, arrays, at) or _other_order(named, sources, at):
                warn(
                    f"{sources[0].name} and {sources[at].name} are joined, but {cause}. Save them "
                    "alike, or pass keys= to leave out the arrays concerned."
                )
                return


def _axes(source: Source, name: str) -> Axes:
    path = source.path_of(name)
    return (None if path is None else source.dimension_names(path)) or ()


def _are_swapped(one: Axes, other: Axes) -> bool:
    return any(axis in other and other.index(axis) != one.index(axis) for axis in one if axis)


def _compare_arrays(named: Mapping[str, Axes]) -> None:
    first = max(named, key=lambda name: len(named[name]))
    for name, axes in named.items():
        is_elsewhere = axes[0] and named[first][0] and axes[0] != named[first][0]
        if is_elsewhere or (set(axes) == set(named[first]) and _are_swapped(axes, named[first])):
            warn(
                f"{name!r} has the axes {axes}, and {first!r} has {named[first]}. Samples take "
                "each one's first axis as the row, and transpose nothing. Pass keys= to leave one "
                f"out, or length_of={first!r} if they line up as they are."
            )
            return


def _other_units(
    named: Mapping[str, Axes], arrays: Mapping[str, Sequence[StoredArray]], at: int
) -> str | None:
    for name in named:
        one, other = (str(arrays[name][which].attributes.get("units", "")) for which in (0, at))
        if one and other and one != other and "time units" not in encoding_of(arrays[name][0]):
            return f"{name!r} is in {one!r} in one and {other!r} in the other"
    return None


def _other_order(named: Mapping[str, Axes], sources: Sequence[Source], at: int) -> str | None:
    """Finds coordinates in another order, such as latitudes that one store has reversed."""
    for axis in dict.fromkeys(axis for axes in named.values() for axis in axes[1:] if axis):
        if sources[0].has_array(axis) and sources[at].has_array(axis):
            one, other = sources[0].open_array(axis), sources[at].open_array(axis)
            if one.shape == other.shape and np.prod(one.shape) <= _LONGEST_COORDINATE:
                ours, theirs = one.read_all().ravel().tolist(), other.read_all().ravel().tolist()
                if ours != theirs and set(ours) == set(theirs):
                    return f"their {axis!r} coordinates run in different orders"
    return None
