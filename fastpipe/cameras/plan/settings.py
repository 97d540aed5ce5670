"""What is to be done to each camera, checked once from the user's arguments."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastpipe.cameras.input.names import best_match
from fastpipe.support.arguments import list_choices, one_of, whole_number
from fastpipe.support.fitting import FITS, check_fit

FrameSize = tuple[int, int]
LAYOUTS = ("auto", "HWC", "CHW", "HW", "encoded")
LONGEST_SIDE = 16384
_LEAST_IN_LEVELS = 16  # a larger mean or std is not on the scale of 0 to 1


class Jitter(NamedTuple):
    """Half-widths of the ranges drawn from: factors around 1, and hue in turns around 0."""

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0


@dataclass(frozen=True)
class Settings:
    """One camera's arguments; see `MultiCameraPipeline`."""

    resize: FrameSize | None = None
    fit: str = "stretch"
    padding: int = 0
    crop: FrameSize | None = None
    resized_crop: tuple[float, float] | None = None
    flip: float = 0.0
    vflip: float = 0.0
    rot90: bool = False
    rotate: tuple[float, float] | None = None
    jitter: Jitter | None = None
    per_frame: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: str = "auto"
    bgr: bool = False
    channels: int | None = None
    max_value: float | None = None


class SettingsTable:
    """Arguments that each hold one value for all cameras, or a dict of values by camera."""

    def __init__(self, **arguments: Any) -> None:
        self._shared: dict[str, Any] = {}
        self._by_camera: dict[str, dict[str, Any]] = {}
        for argument, value in arguments.items():
            if _is_by_camera(argument, value):
                self._by_camera[argument] = {
                    str(pattern): _parse(argument, each, f"{argument}[{pattern!r}]")
                    for pattern, each in value.items()
                }
            else:
                self._shared[argument] = _parse(argument, value, argument)

    def as_json(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Those of these arguments that are not at their defaults, as plain JSON values."""
        values = {**self._shared, **self._by_camera}
        changed = (name for name in arguments if values[name] != getattr(Settings, name))
        return {name: json.loads(json.dumps(values[name])) for name in changed}

    def resolve(self, cameras: Sequence[str], followers: Sequence[str] = ()) -> dict[str, Settings]:
        """The settings of each camera. A pattern that matches none of them is refused.

        A follower has only a layout, and only one that is given for it by name or glob.
        """
        chosen = {camera: dict(self._shared) for camera in cameras}
        chosen.update({follower: {} for follower in followers})
        for argument, values in self._by_camera.items():
            names = list(chosen) if argument == "layout" else cameras
            for pattern in values:
                if all(best_match(camera, [pattern]) is None for camera in names):
                    fields = Jitter._fields if argument == "jitter" else ()
                    raise ValueError(
                        f"{argument} names {pattern!r}, which is not one of the cameras. "
                        + list_choices(pattern, [*names, *fields])
                    )
            for camera in names:
                if (match := best_match(camera, values)) is not None:
                    chosen[camera][argument] = values[match]
        for given in chosen.values():
            check_fit(given.get("fit", Settings.fit), given.get("resize"))
        return {name: _on_unit_scale(name, Settings(**values)) for name, values in chosen.items()}


def _on_unit_scale(camera: str, settings: Settings) -> Settings:
    """Brings a mean and std that are given in levels, such as 127.5, to the scale of 0 to 1."""
    mean, std, white = settings.mean, settings.std, settings.max_value or 255
    if white == 1 or max(mean + std) <= _LEAST_IN_LEVELS:
        return settings
    if min(std) <= 1 or any(0 < value <= 1 for value in mean):
        raise ValueError(
            f"Camera {camera!r} has mean={mean} and std={std}, of which only one seems to be in "
            f"levels. Divide what is in levels by {white:g}."
        )
    mean, std = (tuple(value / white for value in values) for values in (mean, std))
    return replace(settings, mean=mean, std=std)


def _is_by_camera(argument: str, value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return argument != "jitter" or not any(key in Jitter._fields for key in value)


def _parse(argument: str, value: Any, label: str) -> Any:
    if value is None:
        return getattr(Settings, argument)
    return _PARSERS[argument](value, label)


def _size(value: Any, label: str) -> FrameSize:
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"{label} must be (height, width) or the side of a square; got {value!r}")
    height, width = (_pixels(side, label, least=1) for side in sides)
    return height, width


def _pixels(value: Any, label: str, least: int = 0) -> int:
    count = whole_number(value, label, least)
    if count > LONGEST_SIDE:
        raise ValueError(f"{label} is limited to {LONGEST_SIDE} pixels; got {count}")
    return count


def _number(value: Any, label: str, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{label} must be a number; got {value!r}")
    number = float(value)
    if not (0 <= number <= most and math.isfinite(number)):
        wanted = "0 or more" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{label} must be {wanted}; got {value!r}")
    return number


def _switch(value: Any, label: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{label} must be True or False; got {value!r}")
    return bool(value)


def _flip(value: Any, label: str) -> float:
    if isinstance(value, bool | np.bool_):
        return 0.5 if value else 0.0
    return _number(value, label, most=1)


def _areas(value: Any, label: str) -> tuple[float, float]:
    wanted = "(least, most) shares of the frame's area, above 0 and up to 1, such as (0.5, 1)"
    least, most = _range(value, label, wanted)
    if not 0 < least <= most <= 1:
        raise ValueError(f"{label} must be {wanted}, with crop for the size; got {value!r}")
    return least, most


def _angles(value: Any, label: str) -> tuple[float, float] | None:
    wanted = "the most degrees either way, such as 15, or (least, most) degrees"
    if isinstance(value, Real) and not isinstance(value, bool):
        value = -_number(value, label), value
    least, most = _range(value, label, wanted)
    if not -360 <= least <= most <= 360:
        raise ValueError(f"{label} must be {wanted}, from -360 to 360; got {value!r}")
    return (least, most) if least or most else None


def _range(value: Any, label: str, wanted: str) -> tuple[float, float]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not (is_pair and all(isinstance(end, Real) for end in value)):
        raise TypeError(f"{label} must be {wanted}; got {value!r}")
    return float(value[0]), float(value[1])


def _jitter(value: Any, label: str) -> Jitter | None:
    if isinstance(value, tuple | list) and len(value) in (3, 4):
        value = dict(zip(Jitter._fields, value, strict=False))
    elif isinstance(value, Real) and not isinstance(value, bool):
        value = dict.fromkeys(Jitter._fields[:3], value)
    elif not isinstance(value, Mapping):
        raise TypeError(
            f"{label} must be one strength such as 0.2, (brightness, contrast, saturation[, hue]), "
            f"or a dict with those names; got {value!r}"
        )
    strengths = {
        one_of(field, label, Jitter._fields): _number(
            strength, f"{field} in {label}", most=0.5 if field == "hue" else math.inf
        )
        for field, strength in value.items()
    }
    return Jitter(**strengths) if any(strengths.values()) else None


def _per_channel(value: Any, label: str) -> tuple[float, ...]:
    try:
        numbers = np.array(value.tolist() if hasattr(value, "tolist") else value, float).ravel()
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if not (len(numbers) and np.isfinite(numbers).all()):
        raise ValueError(
            f"{label} must be one finite number, or three (R, G, B), or one for each channel; got "
            f"{value!r}"
        )
    return tuple(numbers.tolist())


def _std(value: Any, label: str) -> tuple[float, ...]:
    numbers = _per_channel(value, label)
    if min(numbers) <= 0:
        raise ValueError(f"{label} must be above 0; got {value!r}")
    return numbers


def _layout(value: Any, label: str) -> str:
    spellings = {layout.lower(): layout for layout in LAYOUTS}
    return one_of(spellings.get(str(value).lower(), value), label, LAYOUTS)


def _max_value(value: Any, label: str) -> float:
    if _number(value, label) == 0:
        raise ValueError(f"{label} is the value of white, and must be above 0")
    return float(value)


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "resize": _size,
    "fit": lambda value, label: one_of(value, label, FITS),
    "padding": _pixels,
    "crop": _size,
    "resized_crop": _areas,
    "flip": _flip,
    "vflip": _flip,
    "rot90": _switch,
    "rotate": _angles,
    "jitter": _jitter,
    "per_frame": _switch,
    "mean": _per_channel,
    "std": _std,
    "layout": _layout,
    "bgr": _switch,
    "channels": lambda value, label: whole_number(value, label, 1),
    "max_value": _max_value,
}
