"""Durations, rates, speed-ups and tables as text, and helpers for lines of progress."""

import sys
from collections.abc import Callable, Iterable

Log = Callable[[str], object]

_LARGEST_GAIN_SHOWN = 20  # beyond it, the remainder is smaller than the noise


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{_three_digits(seconds / scale)} {unit}"
    return f"{_three_digits(seconds * 1e6)} us" if seconds else "0"


def _three_digits(number: float) -> str:
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def times(gain: float) -> str:
    if gain > _LARGEST_GAIN_SHOWN:
        return f"over {_LARGEST_GAIN_SHOWN}x"
    return f"{gain:.2f}x" if gain < 2 else f"{gain:.1f}x"


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


def check_log(log: object) -> None:
    if log is not None and not callable(log):
        raise TypeError(f"log must take a line of text, as print does; got {log!r}")


def printable(text: object) -> str:
    """`text` with its control characters escaped, so that it is safe to print."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def printable_lines(text: object) -> str:
    """Later lines are indented, so that none can pass for a message of its own."""
    return "\n  ".join(map(printable, str(text).split("\n")))


def aligned(table: Iterable[Iterable[str]], left: int = 1) -> list[str]:
    """A line for each row, with the first `left` columns flush left and the others flush right."""
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
