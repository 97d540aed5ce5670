"""Data types and fill values, as the two Zarr formats spell them."""

import base64
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.stores.failures import brief

_V2_TYPE = re.compile(r"[<>|=]?(?:[biufcSUV]\d+|O|[mM]8(?:\[\w+\])?)")
_V3_NUMBER = re.compile(r"bool|u?int(?:8|16|32|64)|float(?:16|32|64)|complex(?:64|128)")
_V3_OBJECTS = ("string", "bytes", "variable_length_bytes", "variable_length_utf8")
_V3_SIZED = {
    "null_terminated_bytes": ("S", 1),
    "fixed_length_utf32": ("U", 4),
    "raw_bytes": ("V", 1),
}
_MOST_ITEM_BYTES = 2**28


def v2_dtype(text: Any) -> np.dtype[Any]:
    """The type in its stored byte order."""
    if not isinstance(text, str) or not (_V2_TYPE.fullmatch(text) or _V3_NUMBER.fullmatch(text)):
        raise _unsupported(text)
    try:
        dtype: np.dtype[Any] = np.dtype(text)
    except (TypeError, ValueError):
        raise _unsupported(text) from None
    if dtype.kind in "mM":
        return np.dtype("i8").newbyteorder(dtype.byteorder)
    if not 0 < dtype.itemsize <= _MOST_ITEM_BYTES:
        raise _unsupported(text)
    return dtype


def v3_dtype(name: str, configuration: dict[str, Any]) -> np.dtype[Any]:
    """The type in native byte order; the `bytes` codec knows the stored one."""
    if _V3_NUMBER.fullmatch(name):
        return np.dtype(name)
    if name in _V3_OBJECTS:
        return np.dtype(object)
    if name in ("numpy.datetime64", "numpy.timedelta64"):
        return np.dtype("i8")
    if name in _V3_SIZED and type(length := configuration.get("length_bytes")) is int:
        kind, width = _V3_SIZED[name]
        return v2_dtype(f"{kind}{length // width}")
    if re.fullmatch(r"r\d{1,9}", name) and int(name[1:]) % 8 == 0:
        return v2_dtype(f"V{int(name[1:]) // 8}")
    raise _unsupported(name)


def v2_times(text: str) -> np.dtype[Any] | None:
    dtype: np.dtype[Any] = np.dtype(text)
    return dtype.newbyteorder("=") if dtype.kind in "mM" else None


def v3_times(name: str, configuration: dict[str, Any]) -> np.dtype[Any] | None:
    if name in ("numpy.datetime64", "numpy.timedelta64"):
        unit = f"{configuration.get('scale_factor', 1)}{configuration.get('unit')}"
        with suppress(TypeError, ValueError):  # the integers can be read all the same
            return np.dtype(f"{name.removeprefix('numpy.')}[{unit}]")
    return None


def fill_value(value: Any, dtype: np.dtype[Any], is_text: bool) -> NDArray[Any]:
    """The fill value as a 0-dimensional array of the native `dtype`."""
    fill = np.zeros((), dtype)
    try:
        if dtype.kind in "OSUV":
            fill[()] = _string(value, is_text or dtype.kind == "U")
        elif value is None:
            pass
        elif dtype.kind == "c":
            real, imaginary = value if isinstance(value, list) else (value, 0)
            parts = fill.reshape(1).view(fill.real.dtype)
            parts[0:1], parts[1:2] = _float(real, parts.dtype), _float(imaginary, parts.dtype)
        elif dtype.kind == "f":
            fill[...] = _float(value, dtype)
        else:
            fill[()] = _integer(value, dtype)
    except (TypeError, ValueError, OverflowError):
        raise StoreError(f"the fill value {brief(value)} is not a valid {dtype}") from None
    return fill


def _string(value: Any, is_text: bool) -> str | bytes:
    if is_text and value == 0:  # zarr 2 writes 0 for strings too, and zarr 3 reads it so
        return "0"
    if value is None or value == 0:
        return "" if is_text else b""
    if not is_text:
        return bytes([*value]) if isinstance(value, list) else base64.b64decode(value)
    if not isinstance(value, str):
        raise TypeError
    return value


def _float(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if isinstance(value, str) and value.startswith("0x"):
        bits = int(value, 16).to_bytes(dtype.itemsize, "big")
        return np.frombuffer(bits, dtype.newbyteorder(">")).astype(dtype).reshape(())
    with np.errstate(over="ignore"):
        return np.array(float(value), dtype)


def _integer(value: Any, dtype: np.dtype[Any]) -> int:
    if value == "NaT":
        value = -(2**63)
    number = int(value)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not least <= number <= most or (isinstance(value, float) and value != number):
        raise ValueError
    return number


def _unsupported(name: Any) -> StoreError:
    return StoreError(
        f"the data type {brief(name)} is not supported: fastpipe reads numbers, booleans, times, "
        "text and byte strings"
    )
