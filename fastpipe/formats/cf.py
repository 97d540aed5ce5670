"""The CF conventions, by which xarray and netCDF pack numbers, mark gaps and count time."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.cf_time import SECOND, SINCE, parse_time_units
from fastpipe.formats.converted import converted
from fastpipe.formats.protocol import Source, StoredArray
from fastpipe.stores.base import join

ATTRIBUTES = frozenset(
    {"scale_factor", "add_offset", "_Unsigned", "dtype", "_Encoding", "_ARRAY_DIMENSIONS"}
    | {"_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"}
    | {"units", "calendar", "bounds", "climatology", "coordinates", "positive"}
)
# What netCDF stores where nothing was written, if a variable names no fill value.
NETCDF_FILLS = {
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}
NOT_A_TIME = np.iinfo(np.int64).min
_ADVICE = "Pass keys= to leave it out, or decode_cf=False for the stored values."

Axes = tuple[str | None, ...]


class Variable(NamedTuple):
    """A stored array, with its axis names and CF attributes."""

    source: Source
    path: str
    array: StoredArray
    axes: Axes
    attributes: dict[str, Any]  # those in ATTRIBUTES

    @classmethod
    def open(cls, source: Source, path: str, missing: str = "fill") -> "Variable":
        array = source.open_array(path, missing)
        stored = array.attributes
        attributes = {name: _plain(stored[name]) for name in stored if name in ATTRIBUTES}
        return cls(source, path, array, source.dimension_names(path) or (), attributes)

    def neighbour(self, name: str | None) -> "Variable | None":
        """The variable of that name in its group, or in the nearest group above."""
        group = self.path
        while name and group:
            group = group.rpartition("/")[0]
            if (path := join(group, name)) == self.path:
                return self
            if self.source.has_array(path):
                return Variable.open(self.source, path)
        return None

    @property
    def is_time(self) -> bool:
        is_duration = str(self.attributes.get("dtype")).startswith("timedelta64")
        return is_duration or bool(SINCE.fullmatch(str(self.attributes.get("units"))))

    @property
    def units(self) -> str:
        """Those of the decoded values, or "" if it does not say."""
        if self.array.times is not None:
            return str(self.array.times)
        if _clock(self):
            return "nanoseconds"
        calendar = self.attributes.get("calendar") if self.is_time else None
        return str(self.attributes.get("units") or "") + (f", {calendar}" if calendar else "")

    def read_coordinates(self) -> tuple[NDArray[Any], str]:
        """Its values and their units. Times come as seconds, so that any year fits."""
        if self.array.dtype.kind not in "iuf":
            return decoded([self], True)[0].read_all(), ""
        stored, step = self.array.read_all(), _Unpack.of(self)
        if self.array.times is not None:
            return np.asarray(stored.view(self.array.times), "m8[us]").view("i8") / 1e6, "seconds"
        values = np.empty(stored.shape)
        replace(step, dtype=values.dtype, clock=None)(stored.reshape(-1), values.reshape(-1))
        if step.clock:
            return (values * float(step.clock[0]) + float(step.clock[1])) / SECOND, "seconds"
        return values, self.units

    def with_units_of_bounds(self) -> "Variable":
        """The bounds of a time have its units, and need not repeat them."""
        if self.array.shape[1:] != (2,) or "units" in self.attributes:
            return self
        name = self.path.rpartition("/")[2]
        named = re.fullmatch(r"(.+)_b(ou)?nds?", name)
        time = self.neighbour(named[1] if named else self.axes[0] if self.axes else None)
        if time is None or name not in map(time.attributes.get, ("bounds", "climatology")):
            return self
        shared = {key: time.attributes.get(key) for key in ("units", "calendar")}
        return self._replace(attributes=shared | self.attributes)


def is_encoded(variable: Variable) -> bool:
    """Whether its attributes call for decoding: packing, fill values, times or text."""
    array, attributes = variable.array, variable.attributes
    if array.dtype.kind not in "iuf":
        return _holds_characters(variable)
    if not attributes:
        return False
    step = _Unpack.of(variable)
    # Zarr's default fill value of 0 seldom means missing data, though xarray masks it.
    gaps = _stated_gaps(variable)
    has_gaps = any(gaps) or bool(gaps and {"_FillValue", "missing_value"} & {*attributes})
    is_scaled = step.scale not in (None, 1) or step.offset not in (None, 0)
    is_retyped = step.stored_type != array.dtype or step.dtype == np.bool_
    return has_gaps or is_scaled or is_retyped or bool(step.valid or step.clock)


def decoded(variables: Sequence[Variable], decode_cf: bool | None) -> list[StoredArray]:
    """Decodes a column: each source's array by its own attributes, and all to one type.

    With `decode_cf=None`, times that cannot be nanoseconds stay as they are counted.
    """
    arrays = [variable.array for variable in variables]
    if decode_cf is False:
        return arrays
    if any(array.dtype.kind not in "iuf" for array in arrays):
        return [_as_text(v) if _holds_characters(v) else v.array for v in variables]
    if not decode_cf and not any(map(is_encoded, variables)):
        return [_without_default_fills(variable) for variable in variables]
    steps = list(map(_Unpack.of, variables))
    for step, variable in zip(steps, variables, strict=True):
        if decode_cf and variable.is_time and not step.clock:
            units, calendar = variable.attributes.get("units"), _calendar(variable)
            raise StoreError(
                f"{step.name} counts {units!r} in the {calendar!r} calendar, which cannot be given "
                "as nanoseconds since 1970. Leave out decode_cf= to keep the count as it is."
            )
        if (step.clock is None) != (steps[0].clock is None):
            raise StoreError(
                f"Joined sources disagree: only one of {steps[0].name} and {step.name} has "
                f"time units in the standard calendar. {_ADVICE}"
            )
    if all(
        step.dtype == a.dtype and step.is_identity for step, a in zip(steps, arrays, strict=True)
    ):
        return arrays
    dtype = np.dtype(np.int64) if steps[0].clock else np.result_type(*{s.dtype for s in steps})
    return [converted(a, step, dtype, a.shape[1:]) for step, a in zip(steps, arrays, strict=True)]


def _without_default_fills(variable: Variable) -> StoredArray:
    array = variable.array
    if array.dtype.kind != "f" or not (gaps := _default_gaps(variable)):
        return array
    step = _Unpack(array.name, array.dtype, array.dtype, gaps)
    return converted(array, step, array.dtype, array.shape[1:])


def _holds_characters(variable: Variable) -> bool:
    """netCDF keeps text as single characters, along a last axis that has no coordinates."""
    if variable.array.dtype != "S1" or len(variable.axes) < 2:
        return False
    return variable.array.shape[-1] > 0 and variable.neighbour(variable.axes[-1]) is None


def _as_text(variable: Variable) -> StoredArray:
    array, encoding = variable.array, variable.attributes.get("_Encoding")
    dtype = np.dtype(f"{'U' if encoding else 'S'}{array.shape[-1]}")
    return converted(array, _JoinCharacters(encoding), dtype, array.shape[1:-1])


@dataclass(frozen=True)
class _JoinCharacters:
    encoding: str | None

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        text = stored.view(f"S{stored.shape[-1]}")[..., 0]
        out[...] = np.char.decode(text, self.encoding, "replace") if self.encoding else text


@dataclass(frozen=True)
class _Unpack:
    name: str
    stored_type: np.dtype[Any]
    dtype: np.dtype[Any]  # of the arithmetic
    gaps: tuple[Any, ...] = ()
    scale: Any = None
    offset: Any = None
    valid: tuple[Any, Any, bool] | None = None  # least, greatest, and whether those are unpacked
    clock: tuple[int, int] | None = None  # nanoseconds in a unit, and from 1970 to the start

    @classmethod
    def of(cls, variable: Variable) -> "_Unpack":
        stored, gaps = _stored_type(variable), _stated_gaps(variable)
        scale, offset = (_factor(variable, name) for name in ("scale_factor", "add_offset"))
        is_packed = scale is not None or offset is not None
        clock, valid, dtype = _clock(variable), _valid_range(variable, is_packed), stored
        if variable.attributes.get("dtype") == "bool":  # xarray's, since netCDF has none
            return cls(variable.array.name, stored, np.dtype(np.bool_))
        if is_packed:
            is_single = isinstance(scale, np.float32) and (
                offset is None or (isinstance(offset, np.float32) and stored.str[1:] != "i4")
            )
            dtype = np.dtype(np.float32 if is_single and not clock else np.float64)
        elif (gaps or valid) and not clock:
            dtype = np.result_type(stored, np.float32)
        if dtype.kind == "f" or clock:  # a default is no reason to turn integers into floats
            gaps += _default_gaps(variable)
        return cls(variable.array.name, stored, dtype, gaps, scale, offset, valid, clock)

    @property
    def is_identity(self) -> bool:
        is_packed = self.scale is not None or self.offset is not None
        return not (self.gaps or self.valid or self.clock or is_packed)

    def __call__(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        is_gap = np.zeros(stored.shape, np.bool_)
        for gap in self.gaps:
            is_gap |= stored == gap
        packed = stored.view(self.stored_type)
        values = packed.astype(self.dtype, copy=bool(self.valid))
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        if self.valid:
            least, greatest, is_unpacked = self.valid
            judged = values if is_unpacked else packed
            is_gap |= (judged < least) | (judged > greatest)
        if self.clock:
            is_gap |= np.isnan(values) | (values == NOT_A_TIME)
            out[~is_gap], out[is_gap] = self._nanoseconds(values[~is_gap], *self.clock), NOT_A_TIME
            return
        out[...] = values
        if self.gaps or self.valid:
            out[is_gap] = np.nan

    def _nanoseconds(self, counts: NDArray[Any], unit: int, start: int) -> NDArray[np.int64]:
        if counts.size and not all(
            abs(float(end) * unit + start) < 2**63 for end in (counts.min(), counts.max())
        ):
            raise StoreError(
                f"{self.name} holds times outside the years 1678 to 2261, which int64 nanoseconds "
                f"cannot. {_ADVICE}"
            )
        whole = np.floor(counts) if counts.dtype.kind == "f" else counts
        part = np.rint((counts - whole).astype(np.float64) * unit).astype(np.int64)
        units, rest = divmod(start, unit)  # the start itself may lie outside those years
        return np.asarray((whole.astype(np.int64) + units) * unit + rest + part)


def _plain(value: Any) -> Any:
    """netCDF keeps a number as an array of one, and text as bytes."""
    if isinstance(value, list | np.ndarray) and len(value) == 1:
        value = value[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _numbers(variable: Variable, name: str) -> NDArray[Any]:
    """An attribute's numbers, other than NaN. A word such as "none" has no number."""
    value = variable.attributes.get(name)
    try:
        if isinstance(value, str) and value.endswith("="):  # xarray's floats in Zarr 3
            value = np.frombuffer(base64.b64decode(value), "<f8")
        elif isinstance(value, str):
            words = [word for word in re.split(r"[\s,]+", value) if re.search(r"\d", word)]
            value = [int(w) if w.lstrip("-").isdigit() else float(w.rstrip("f")) for w in words]
        numbers = np.ravel(() if value is None else value)
        numbers = numbers if numbers.dtype.kind in "iuf" else numbers.astype(np.float64)
    except (TypeError, ValueError):
        raise _no_number(variable, name) from None
    return np.asarray(numbers[~np.isnan(numbers)])


def _no_number(variable: Variable, name: str) -> StoreError:
    value = variable.attributes[name]
    return StoreError(f"{variable.array.name} has the {name} {value!r:.60}, no number. {_ADVICE}")


def _factor(variable: Variable, name: str) -> Any:
    if name not in variable.attributes or not len(numbers := _numbers(variable, name)):
        return None
    if len(numbers) > 1:
        raise _no_number(variable, name)
    return numbers[0] if numbers.dtype == np.float32 else float(numbers[0])


def _stored_type(variable: Variable) -> np.dtype[Any]:
    dtype = variable.array.dtype
    kind = {"true": "u", "false": "i"}.get(str(variable.attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{dtype.itemsize}") if kind and dtype.kind in "iu" else dtype


def _as_stored(variable: Variable, numbers: NDArray[Any]) -> NDArray[Any]:
    """Rounded to the array's floats, or wrapped as its `_Unsigned` integers are."""
    dtype = variable.array.dtype
    with np.errstate(over="ignore", invalid="ignore"):
        is_changed = dtype.kind == "f" or _stored_type(variable) != dtype
        return numbers.astype(dtype) if is_changed else numbers


def _stated_gaps(variable: Variable) -> tuple[Any, ...]:
    """The stored values that mean "missing", other than NaN."""
    attributes, fill = variable.attributes, variable.array.masked_value
    found = [_numbers(variable, n) for n in ("_FillValue", "missing_value") if n in attributes]
    is_zarrs = "_ARRAY_DIMENSIONS" in attributes and attributes.get("_FillValue") is None
    if is_zarrs and fill is not None and not np.isnan(fill):
        found.append(np.ravel(fill))
    return tuple(dict.fromkeys(gap for n in found for gap in _as_stored(variable, n).tolist()))


def _default_gaps(variable: Variable) -> tuple[Any, ...]:
    fill, attributes = variable.array.masked_value, variable.attributes
    is_netcdf = variable.axes and "_ARRAY_DIMENSIONS" not in attributes
    if not is_netcdf or fill is None or "_FillValue" in attributes:
        return ()
    return (fill,) if _stored_type(variable) == variable.array.dtype else ()


def _valid_range(variable: Variable, is_packed: bool) -> tuple[Any, Any, bool] | None:
    if not variable.attributes.keys() & {"valid_range", "valid_min", "valid_max"}:
        return None
    both, stored = _numbers(variable, "valid_range"), _stored_type(variable)
    sides = [_numbers(variable, "valid_min"), _numbers(variable, "valid_max")]
    sides = [both[:1], both[1:]] if len(both) == 2 else sides
    # CF wants the range in packed units. Where it is in floats, as NCEP's is, it is unpacked.
    is_unpacked = (
        is_packed and stored.kind != "f" and any(s.dtype.kind == "f" for s in sides if len(s))
    )
    if not is_unpacked and stored != variable.array.dtype:
        sides = [_as_stored(variable, side).view(stored) for side in sides]
    elif not is_unpacked:
        sides = [_as_stored(variable, side) for side in sides]
    least, greatest = (
        min(sides[0].tolist(), default=-np.inf),
        max(sides[1].tolist(), default=np.inf),
    )
    limits = np.finfo(stored) if stored.kind == "f" else np.iinfo(stored)
    is_everything = not is_unpacked and least <= limits.min and limits.max <= greatest
    return None if is_everything or least >= greatest else (least, greatest, is_unpacked)


def _calendar(variable: Variable) -> str:
    return str(variable.attributes.get("calendar") or "standard").lower()


def _clock(variable: Variable) -> tuple[int, int] | None:
    """None unless it is a time that can be given as nanoseconds since 1970."""
    units = str(variable.attributes.get("units"))
    return parse_time_units(units, _calendar(variable)) if variable.is_time else None
