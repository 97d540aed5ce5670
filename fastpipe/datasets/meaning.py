"""Reads an array's axis names, coordinates or joint names, so that they can be compared."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.cf import Axes, Variable
from fastpipe.formats.lerobot.source import LeRobotSource
from fastpipe.stores.failures import located

_LONGEST_COORDINATE = 2**20
_PRESSURES = ("Pa", "hPa", "mbar", "millibar", "millibars")


class Coordinate(NamedTuple):
    name: str  # as `may_differ` knows it
    values: NDArray[Any]
    units: str = ""


class CoordinateReader:
    """Reads each coordinate of a source once, and keeps one copy of those that sources share."""

    def __init__(self, may_differ: Callable[[str], bool]) -> None:
        self._may_differ = may_differ
        self._found: dict[tuple[object, ...], Coordinate | None] = {}
        self._distinct: dict[tuple[str, bytes], NDArray[Any]] = {}

    def within_a_row(self, variable: Variable) -> dict[int, Coordinate]:
        """By axis. The key -1 holds a scalar vertical coordinate, such as one pressure level."""
        if isinstance(variable.source, LeRobotSource):
            names = variable.source.entry_names(variable.path)
            is_whole = (len(names),) == variable.array.shape[1:] and not self._may_differ("names")
            return {1: Coordinate("names", np.array(names))} if is_whole else {}
        sides = enumerate(zip(variable.axes[1:], variable.array.shape[1:], strict=False), 1)
        found = {at: self._read(variable, axis, (length,)) for at, (axis, length) in sides}
        for name in str(variable.attributes.get("coordinates", "")).split():
            found[-1] = found.get(-1) or self._read(variable, name, ())
        return {at: coordinate for at, coordinate in found.items() if coordinate}

    def times(self, variable: Variable) -> Coordinate | None:
        """The time of each row."""
        return self._read(variable, (variable.axes or (None,))[0], variable.array.shape[:1], True)

    def _read(
        self, of: Variable, name: str | None, shape: tuple[int, ...], is_time: bool = False
    ) -> Coordinate | None:
        if not name or self._may_differ(name) or (not is_time and sum(shape) > _LONGEST_COORDINATE):
            return None
        key = of.source, of.path.rpartition("/")[0], name, is_time
        if key not in self._found:
            try:
                self._found[key] = self._coordinate(of.neighbour(name), name, shape, is_time)
            except StoreError as error:
                advice = f". may_differ={name!r} joins the sources without reading it"
                raise located(error, "Joined sources cannot be compared", advice) from error
        return self._found[key]

    def _coordinate(
        self, variable: Variable | None, name: str, shape: tuple[int, ...], is_time: bool
    ) -> Coordinate | None:
        if variable is None or variable.array.shape[:1] != shape:
            return None
        if is_time and not (name == "time" or variable.is_time or variable.array.times is not None):
            return None
        if not shape and "positive" not in variable.attributes and variable.units not in _PRESSURES:
            return None  # other scalars, such as an ensemble member's number, do differ
        values, units = variable.read_coordinates()
        if values.ndim > 1 or (is_time and values.dtype.kind != "f"):
            return None
        values = np.ravel(values if values.dtype.kind == "f" else values.astype(str))
        values = self._distinct.setdefault((values.dtype.str, values.tobytes()), values)
        return Coordinate(name, values, units)


def are_swapped(one: Axes, other: Axes) -> bool:
    return any(axis in other and other.index(axis) != one.index(axis) for axis in one if axis)


def check_axes(variables: Mapping[str, Variable], has_windows: bool) -> None:
    """Where one source's axes have names, as in xarray's data, they must line up."""
    named = {name: variable.axes for name, variable in variables.items() if variable.axes}
    if not named:
        return
    first = max(named, key=lambda name: len(named[name]))
    advice = (
        "Samples take each array's first axis as the row, and transpose nothing. Pass keys= to "
        f"leave one out, or length_of={first!r} if that is what you mean."
    )
    for name, axes in named.items():
        is_elsewhere = axes[0] and named[first][0] and axes[0] != named[first][0]
        if is_elsewhere or (set(axes) == set(named[first]) and are_swapped(axes, named[first])):
            raise StoreError(
                f"{name!r} has the axes {axes}, and {first!r} has {named[first]}. {advice}"
            )
        if has_windows and "time" in axes[1:] and "time" not in (axes[0] or "time"):
            raise StoreError(f"{name!r} has the axes {axes}, so no window is of time. {advice}")
