"""A report as versioned JSON."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from fastpipe.support.versioned import VersionedFormat

_FORMAT = VersionedFormat(
    "fastpipe-report", 1, "a report", 'Write one with diagnose(...).save("report.json").'
)
_T = TypeVar("_T")


def as_json(report: Any) -> str:
    fields = dataclasses.asdict(report)
    return json.dumps({**_FORMAT.header(), **fields}, indent=1) + "\n"


def read(kind: type[_T], path: Path) -> _T:
    fields = _FORMAT.load(path)
    with _FORMAT.parsing(path):
        return typing.cast(_T, _build(kind, fields, "report"))


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind`, or a TypeError that says where it does not fit."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(value) in arguments:
            return value
        return _build(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_build(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        known = [name for name in hints if name in value]
        return kind(**{name: _build(hints[name], value[name], f"{where}.{name}") for name in known})
    if kind is float and type(value) in (int, float):
        if 0 <= value < math.inf:
            return value
    elif type(value) is kind:
        return value
    raise TypeError(f"{where} cannot be {str(value)[:40]!r}")
