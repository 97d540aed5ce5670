"""Keeping credentials out of names and messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

# Matches "user:password@". A password may hold slashes, so it is told from a path by a colon that
# comes before the first slash and does not start a port.
_USER = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?!\d+/)\S*@|[^/\s]*@)")
_QUERY = re.compile(r"(https?://[^\s?]*|\S(?=\?\S*=))\?[^\s'\"]*")
_HARMLESS_OPTIONS = ("endpoint_url", "region_name", "project")
_SHORTEST_SECRET = 4


def without_credentials(text: str) -> str:
    """`text` with the user, password and query cut from every URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def secrets_in(value: Any) -> Iterator[str]:
    """Every piece of text in a URL's user and query, or in storage options, that may be secret."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name not in _HARMLESS_OPTIONS or without_credentials(str(item)) != str(item):
                yield from secrets_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item)
    elif isinstance(value, str) and "://" in value:
        pieces = [piece for user in _USER.findall(value) for piece in user[:-1].split(":")]
        pieces += [item for _, item in parse_qsl(value.partition("?")[2])]
        yield from (*pieces, *map(unquote, pieces))
    elif isinstance(value, str):
        yield from (value, *value.split()[1:])  # as in "Bearer TOKEN"


def scrub(text: str, secrets: Any) -> str:
    """Another library's message, made safe to show. `secrets` is anything for `secrets_in`."""
    text = without_credentials(text)
    for secret in sorted(set(secrets_in(secrets)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
