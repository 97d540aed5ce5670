"""Checks of users' arguments, with errors that name the valid choices."""

import difflib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

_MOST_LISTED = 30


def whole_number(value: Any, name: str, least: int | None = 0) -> int:
    """`value` as an int, which must be `least` or more."""
    wanted = "a whole number" if least is None else f"a whole number, {least} or more"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be {wanted}; got {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be {wanted}; got {value!r}")
    return number


def comma_list(items: Sequence[str]) -> str:
    """For a message, so a long list is cut short."""
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def list_choices(wrong: object, choices: Iterable[object]) -> str:
    """The end of an error message: the nearest choice, then all of them."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(wrong), names, n=1)
    listed = comma_list([*map(repr, names)]) or "none"
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choices: {listed}."


def one_of(value: Any, name: str, choices: tuple[str, ...]) -> str:
    """`value`, which must be among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known. {list_choices(value, choices)}")
    return value
