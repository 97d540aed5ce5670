"""The CF conventions, by which xarray and netCDF pack numbers, mark gaps and count time."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.converted import converted
from fastpipe.formats.protocol import StoredArray

NOT_A_TIME = np.iinfo(np.int64).min
_SECOND = 10**9
_NANOSECONDS = {
    **dict.fromkeys(("nanosecond", "ns"), 1),
    **dict.fromkeys(("microsecond", "us"), 10**3),
    **dict.fromkeys(("millisecond", "msec", "ms"), 10**6),
    **dict.fromkeys(("second", "sec", "s"), _SECOND),
    **dict.fromkeys(("minute", "min"), 60 * _SECOND),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * _SECOND),
    **dict.fromkeys(("day", "d"), 86400 * _SECOND),
}
_SINCE = re.compile(r"\s*(\w+)\s+since\s+(\d.*?)\s*", re.IGNORECASE)
_MOMENT = re.compile(
    r"(\d+)(?:-(\d+)(?:-(\d+))?)?(?:[T ]+(\d+)(?::(\d+)(?::(\d+(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|GMT|([+-]?)(\d\d?):?(\d\d)?)?"
)
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def encoding_of(array: StoredArray) -> list[str]:
    """The attributes that make this array's raw values mean something else."""
    if array.dtype.kind not in "iuf":
        return []
    attributes, gaps = array.attributes, _gaps(array)
    found = {
        "scale_factor": _attribute(array, "scale_factor") not in (None, 1),
        "add_offset": _attribute(array, "add_offset") not in (None, 0),
        # Zarr's default fill value of 0 seldom means missing data, though xarray masks it.
        "a fill value": any(gaps) or bool(gaps and {"_FillValue", "missing_value"} & {*attributes}),
        "_Unsigned": _stored_type(array) != array.dtype,
        "time units": _is_time(array),
    }
    return [name for name, is_present in found.items() if is_present]


def decoded(arrays: Sequence[StoredArray]) -> list[StoredArray]:
    """Decodes a column: each source's array by its own attributes, and all to one type."""
    if any(array.dtype.kind not in "iuf" for array in arrays):
        return list(arrays)
    steps = [_Unpack.of(array) for array in arrays]
    if all(step.dtype == a.dtype and step.is_idle for step, a in zip(steps, arrays, strict=True)):
        return list(arrays)
    for step, array in zip(steps, arrays, strict=True):
        if (step.clock is None) != (steps[0].clock is None):
            raise StoreError(
                f"Joined sources disagree: only one of {arrays[0].name} and {array.name} has "
                "time units. Pass keys= to leave it out."
            )
    dtype = np.dtype(np.int64) if steps[0].clock else np.result_type(*{s.dtype for s in steps})
    return [converted(a, step, dtype, a.shape[1:]) for step, a in zip(steps, arrays, strict=True)]


@dataclass(frozen=True)
class _Unpack:
    name: str
    stored_type: np.dtype[Any]
    dtype: np.dtype[Any]  # of the arithmetic
    gaps: tuple[Any, ...]
    scale: Any
    offset: Any
    clock: tuple[int, int] | None  # nanoseconds in a unit, and from 1970 to the count's start

    @classmethod
    def of(cls, array: StoredArray) -> "_Unpack":
        stored, gaps = _stored_type(array), _gaps(array)
        scale, offset = _attribute(array, "scale_factor"), _attribute(array, "add_offset")
        clock, dtype = _clock(array) if _is_time(array) else None, stored
        if scale is not None or offset is not None:
            is_single = isinstance(scale, np.float32) and (
                offset is None or (isinstance(offset, np.float32) and stored.str[1:] != "i4")
            )
            dtype = np.dtype(np.float32 if is_single and not clock else np.float64)
        elif gaps and not clock:
            dtype = np.result_type(stored, np.float32)
        return cls(array.name, stored, dtype, gaps, scale, offset, clock)

    @property
    def is_idle(self) -> bool:
        return not self.gaps and self.scale is None and self.offset is None and not self.clock

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        is_gap = np.isin(stored, self.gaps)
        values = stored.view(self.stored_type).astype(self.dtype, copy=False)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        if self.clock:
            is_gap |= np.isnan(values) | (values == NOT_A_TIME)
            out[~is_gap], out[is_gap] = self._nanoseconds(values[~is_gap], *self.clock), NOT_A_TIME
            return
        out[...] = values
        if self.gaps:
            out[is_gap] = np.nan

    def _nanoseconds(self, counts: NDArray[Any], unit: int, start: int) -> NDArray[np.int64]:
        if counts.size and not all(
            abs(float(end) * unit + start) < 2**63 for end in (counts.min(), counts.max())
        ):
            raise StoreError(
                f"{self.name} holds times outside the years 1678 to 2261, which int64 nanoseconds "
                "cannot. Pass keys= to leave it out."
            )
        whole = np.floor(counts) if counts.dtype.kind == "f" else counts
        part = np.rint((counts - whole).astype(np.float64) * unit).astype(np.int64)
        units, rest = divmod(start, unit)  # the start itself may lie outside those years
        return np.asarray((whole.astype(np.int64) + units) * unit + rest + part)


def _attribute(array: StoredArray, name: str) -> Any:
    """netCDF keeps a number as an array of one, and text as bytes."""
    value = array.attributes.get(name)
    if isinstance(value, list | np.ndarray) and np.size(value) == 1:
        value = np.ravel(value)[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _stored_type(array: StoredArray) -> np.dtype[Any]:
    kind = {"true": "u", "false": "i"}.get(str(_attribute(array, "_Unsigned")).lower())
    is_changed = kind and array.dtype.kind in "iu"
    return np.dtype(f"{kind}{array.dtype.itemsize}") if is_changed else array.dtype


def _gaps(array: StoredArray) -> tuple[Any, ...]:
    """The stored values that mean "missing", other than NaN."""
    fill = _attribute(array, "_FillValue")
    if fill is None and "_ARRAY_DIMENSIONS" in array.attributes:
        fill = array.masked_value
    gaps = []
    for value in (fill, _attribute(array, "missing_value")):
        try:
            if isinstance(value, str) and value.endswith("="):  # xarray's floats in Zarr 3
                value = np.frombuffer(base64.b64decode(value), "<f8")
            numbers = np.ravel(() if value is None else value)
            numbers = numbers if numbers.dtype.kind in "iu" else numbers.astype(np.float64)
        except (TypeError, ValueError):
            raise StoreError(f"{array.name} has the fill value {value!r:.60}, no number") from None
        numbers = numbers[~np.isnan(numbers)]
        is_stored_type = array.dtype.kind == "f" or _stored_type(array) != array.dtype
        with np.errstate(over="ignore"):
            gaps += (numbers.astype(array.dtype) if is_stored_type else numbers).tolist()
    return tuple(gaps)


def _is_time(array: StoredArray) -> bool:
    is_duration = str(_attribute(array, "dtype")).startswith("timedelta64")
    return is_duration or bool(_SINCE.fullmatch(str(_attribute(array, "units"))))


def _clock(array: StoredArray) -> tuple[int, int]:
    units = str(_attribute(array, "units"))
    calendar = str(_attribute(array, "calendar") or "standard").lower()
    since = _SINCE.fullmatch(units)
    word, start = since.groups() if since else (units, "1970-1-1")  # else it is a duration
    unit = _NANOSECONDS.get(word.lower()) or _NANOSECONDS.get(word.lower().removesuffix("s"))
    moment = _MOMENT.fullmatch(start)
    # An hour past 24 is a time without colons, such as T0630.
    if not unit or not moment or int(moment[4] or 0) > 24 or calendar not in _CALENDARS:
        raise StoreError(
            f"{array.name} counts {units!r} in the {calendar!r} calendar, which cannot be given "
            "as nanoseconds since 1970. Pass keys= to leave it out."
        )
    year, month, day = (int(part or 1) for part in moment.groups()[:3])
    hour, minute, second = (Fraction(part or 0) for part in moment.groups()[3:6])
    zone = (60 * int(moment[8] or 0) + int(moment[9] or 0)) * (-1 if moment[7] == "-" else 1)
    first_of_month = np.datetime64(12 * (year - 1970) + month - 1, "M").astype("M8[D]")
    days = int(first_of_month.astype(np.int64)) + day - 1
    if calendar != "proleptic_gregorian" and (year, month, day) < (1582, 10, 15):
        centuries = (year - (month < 3)) // 100  # a Julian date, as in "hours since 1-1-1"
        days += centuries - centuries // 4 - 2
    return unit, round((((days * 24 + hour) * 60 + minute - zone) * 60 + second) * _SECOND)
