"""Parses CF's units of time, such as "hours since 1900-01-01"."""

import re
from fractions import Fraction

import numpy as np

SECOND = 10**9
_NANOSECONDS = {
    **dict.fromkeys(("nanosecond", "ns"), 1),
    **dict.fromkeys(("microsecond", "us"), 10**3),
    **dict.fromkeys(("millisecond", "msec", "ms"), 10**6),
    **dict.fromkeys(("second", "sec", "s"), SECOND),
    **dict.fromkeys(("minute", "min"), 60 * SECOND),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * SECOND),
    **dict.fromkeys(("day", "d"), 86400 * SECOND),
}
SINCE = re.compile(r"\s*(\w+)\s+since\s+(\d.*?)\s*", re.IGNORECASE)
_MOMENT = re.compile(
    r"(\d+)(?:-(\d+)(?:-(\d+))?)?(?:[T ]+(\d+)(?::(\d+)(?::(\d+(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|GMT|([+-]?)(\d\d?):?(\d\d)?)?"
)
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def parse_time_units(units: str, calendar: str) -> tuple[int, int] | None:
    """Nanoseconds in a unit, and from 1970 to the start. None if either has no fixed length."""
    since = SINCE.fullmatch(units)
    word, start = since.groups() if since else (units, "1970-1-1")  # else it is a duration
    unit = _NANOSECONDS.get(word.lower()) or _NANOSECONDS.get(word.lower().removesuffix("s"))
    moment = _MOMENT.fullmatch(start)
    # An hour past 24 is a time without colons, such as T0630.
    if not unit or not moment or int(moment[4] or 0) > 24 or calendar not in _CALENDARS:
        return None
    year, month, day = (int(part or 1) for part in moment.groups()[:3])
    hour, minute, second = (Fraction(part or 0) for part in moment.groups()[3:6])
    zone = (60 * int(moment[8] or 0) + int(moment[9] or 0)) * (-1 if moment[7] == "-" else 1)
    first_of_month = np.datetime64(12 * (year - 1970) + month - 1, "M").astype("M8[D]")
    days = int(first_of_month.astype(np.int64)) + day - 1
    if calendar != "proleptic_gregorian" and (year, month, day) < (1582, 10, 15):
        centuries = (year - (month < 3)) // 100  # a Julian date, as in "hours since 1-1-1"
        days += centuries - centuries // 4 - 2
    return unit, round((((days * 24 + hour) * 60 + minute - zone) * 60 + second) * SECOND)
