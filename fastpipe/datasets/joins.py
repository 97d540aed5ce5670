"""Checks that joined sources agree on units, coordinates and rates, or aligns them."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.meaning import Coordinate, are_swapped
from fastpipe.errors import StoreError
from fastpipe.formats import Source, StoredArray
from fastpipe.formats.cf import Variable
from fastpipe.formats.converted import Renumber, Reorder, converted
from fastpipe.formats.lerobot.source import LeRobotSource
from fastpipe.formats.protocol import ask_each
from fastpipe.plan import Integers

_LONGITUDES = ("lon", "longitude")
_RATE_TOLERANCE = 0.05
_GAP = 1.5  # times the usual step

Times = Sequence[Coordinate | None]  # of each source's rows


class Join:
    """Compares every source, in all but what `may_differ` names."""

    def __init__(self, may_differ: str | Iterable[str]) -> None:
        is_list = isinstance(may_differ, Iterable) and not isinstance(may_differ, str)
        self._allowed: list[Any] = list(may_differ) if is_list else [may_differ]
        if not all(isinstance(name, str) for name in self._allowed):
            raise TypeError(f'may_differ must be names, as in ["lat", "lon"]; got {may_differ!r}')

    def may_differ(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._allowed)

    def check_units(self, variables: Sequence[Variable], are_raw: bool) -> None:
        stated = [v for v in variables if v.units and not (are_raw and v.is_time)]
        for other in () if self.may_differ("units") else stated[1:]:
            if _spelling(other.units) != _spelling(stated[0].units):
                first = stated[0]
                cause = f"{first.array.name} is in {first.units!r}, and {other.array.name} in "
                raise _disagreement(f"{cause}{other.units!r}", ["units"])

    def aligned(
        self,
        variables: Sequence[Variable],
        coordinates: Sequence[dict[int, Coordinate]],
        arrays: Sequence[StoredArray],
    ) -> list[StoredArray]:
        """The arrays, with the entries of a row in the first source's order."""
        named = next((variable for variable in variables if variable.axes), variables[0])
        firsts: dict[int, tuple[str, Coordinate]] = {}
        result = []
        for variable, own, array in zip(variables, coordinates, arrays, strict=True):
            if variable.axes != named.axes and are_swapped(named.axes, variable.axes):
                raise StoreError(
                    f"Joined sources disagree: {named.array.name} has the axes {named.axes}, and "
                    f"{array.name} has {variable.axes}. Transpose one of them, and save it again."
                )
            causes = {}
            for axis, theirs in own.items():
                name, ours = firsts.setdefault(axis, (array.name, theirs))
                if _are_alike(ours.values, theirs.values):
                    continue
                if (order := _order(ours, theirs)) is None:
                    causes[theirs.name] = (
                        f"{name} has the {ours.name} {_listed(ours)}, and {array.name} has "
                        f"{_listed(theirs)}"
                    )
                else:
                    array = converted(array, Reorder(axis, order), array.dtype, array.shape[1:])
            if causes:
                raise _disagreement("; ".join(causes.values()), list(causes))
            result.append(array)
        if variables[0].path == "task_index" and not self.may_differ("task_index"):
            return _with_one_list_of_tasks([variable.source for variable in variables], result)
        return result

    def check_rates(self, sources: Sequence[Source], times: Times) -> None:
        """A window counts rows, so at another rate it spans another time."""
        rates: dict[tuple[str, str], list[tuple[Source, float]]] = {}
        if "fps" in sources[0].attributes and not self.may_differ("fps"):
            stated = ask_each(sources, lambda source: source.attributes.get("fps"))
            pairs = zip(sources, stated, strict=True)
            rates["fps", "a second"] = [
                (s, fps) for s, fps in pairs if isinstance(fps, int | float)
            ]
        for source, time in zip(sources, times, strict=True):
            steps = np.diff(time.values) if time else np.zeros(0)
            if time and len(steps) > 1 and np.ptp(steps) < _RATE_TOLERANCE * steps.min():
                rates.setdefault((time.name, time.units), []).append((source, steps.mean()))
        for (name, units), found in rates.items():
            for source, rate in found[1:]:
                if abs(rate - found[0][1]) > _RATE_TOLERANCE * rate:
                    what = f"rows {units}" if name == "fps" else f"{units} between rows".strip()
                    raise _disagreement(
                        f"{found[0][0].name} has {found[0][1]:g} {what}, and {source.name} has "
                        f"{rate:g}, so their windows span different times",
                        [name],
                    )


def order_in_time(sources: Sequence[Source], times: Times) -> list[int]:
    """The sources' places, with the matches of each glob or folder sorted by their first time."""
    starts = [time.values[0] for time in times if time and len(time.values)]
    if len(starts) < len(sources):
        return list(range(len(sources)))
    return sorted(range(len(sources)), key=lambda at: (sources[at].item, starts[at]))


def check_continuity(
    sources: Sequence[Source], rows: Integers, times: Times, ends: Integers, has_windows: bool
) -> None:
    """Where an episode runs across two sources, the second must go on where the first stops."""
    joints = []
    used = np.flatnonzero(rows)
    for at in np.flatnonzero(~np.isin(np.cumsum(rows)[used[:-1]], ends)):
        one, other = used[at], used[at + 1]
        if (before := times[one]) and (after := times[other]):
            values = before.values[: rows[one]], after.values[: rows[other]]
            step = values[1][0] - values[0][-1] if before.units == after.units else np.nan
            usual = max(np.diff(own).max(initial=0) for own in values)
            joints.append((sources[one], sources[other], after.name, step, usual))
    typical = np.median([step for *_, step, _ in joints] or 0)  # for sources of a single row
    for first, second, name, step, usual in joints:
        if np.isnan(step):
            cause = "does not count time as"
        elif step <= 0:
            cause = "begins no later than the end of"
        elif has_windows and step > _GAP * (usual or typical):
            cause = "begins only after a gap at the end of"
        else:
            continue
        raise StoreError(
            f"An episode runs across two sources, but {second.name} {cause} {first.name}. Leave "
            f"episodes= out to make each an episode, or pass may_differ={name!r} to join them as "
            "they are."
        )


def _disagreement(cause: str, names: list[str]) -> StoreError:
    return StoreError(
        f"Joined sources disagree: {cause}. Save them alike, or pass may_differ={names} to join "
        "them as they are."
    )


def _spelling(units: str) -> str:
    """The same for "m s-1", "m s**-1" and "m/s", and for "K" and "kelvin"."""
    units = re.sub(r"/\s*([a-zA-Z]+)[*^]*(\d*)", lambda m: f" {m[1]}-{m[2] or 1}", units)
    return re.sub(r"^([kK]elvin|deg_?K)$", "K", " ".join(re.sub(r"\*\*|\^", "", units).split()))


def _are_alike(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """To within a hundredth of a step, since one source may have rounded to float32."""
    if one is other or one.shape != other.shape or "f" not in (one.dtype.kind, other.dtype.kind):
        return one is other or one.tolist() == other.tolist()
    if one.dtype.kind != other.dtype.kind:
        return False
    steps = np.abs(np.diff(one)) / 100 if len(one) > 1 else np.abs(one) / 1e6
    return np.allclose(one, other, 0, np.nan_to_num(steps.min(initial=np.inf)), equal_nan=True)


def _order(ours: Coordinate, theirs: Coordinate) -> tuple[int, ...] | None:
    """Where each of our coordinates lies among theirs, if they have just the same ones."""
    one, other = ours.values, theirs.values
    if ours.name in _LONGITUDES and one.dtype.kind == other.dtype.kind == "f":
        one, other = one % 360, other % 360
    if len(np.unique(one)) < len(one) or not _are_alike(np.sort(one), np.sort(other)):
        return None
    return tuple(other.argsort()[one.argsort().argsort()].tolist())


def _listed(coordinate: Coordinate) -> str:
    return np.array2string(coordinate.values, 10**4, separator=", ", threshold=20)


def _with_one_list_of_tasks(
    sources: Sequence[Source], arrays: Sequence[StoredArray]
) -> list[StoredArray]:
    """Renumbers `task_index`, so that each task's text has one number in all sources."""
    texts: dict[int, str] = {}
    numbers: dict[str, int] = {}
    result, unused = [], 0
    for source, array in zip(sources, arrays, strict=True):
        own = source.catalogue.tasks if isinstance(source, LeRobotSource) else {}
        texts, changed = texts or dict(own), {}
        for number, text in sorted(own.items()):
            new = number if texts.get(number) == text else numbers.get(text, number)
            if texts.setdefault(new, text) != text:
                while unused in texts:
                    unused += 1
                new, texts[unused] = unused, text
            numbers.setdefault(text, new)
            if new != number:
                changed[number] = new
        change = Renumber(tuple(changed), tuple(changed.values()))
        result.append(converted(array, change, array.dtype, array.shape[1:]) if changed else array)
    return result
