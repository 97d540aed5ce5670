"""Byte counts to and from text."""

import math
import re
from numbers import Real

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: float | str, name: str) -> int:
    """Bytes from a number, or from text such as "512MiB" or "2 GB"."""
    count = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise ValueError(
            f"{name}={size!r} is not a size: give a positive number of bytes, or text such as "
            '"512MiB" or "2GB" (units: B, KB, MB, GB, TB, KiB, MiB, GiB, TiB)'
        )
    return int(count)


def format_size(count: float) -> str:
    """A byte count for people to read."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def size_argument(count: int) -> str:
    """The shortest text that `parse_size` reads as `count` or a little more."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= 8 * scale:
            return f"{-(-count // scale)}{unit}"
    return f"{-(-count // 1024)}KiB"
