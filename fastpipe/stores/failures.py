"""Errors that say where they happened."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastpipe.errors import StoreError


class FileChangedError(StoreError):
    """A file was written again after its offsets were worked out."""


def located(error: OSError | StoreError, place: str, advice: str = "") -> Exception:
    """The same kind of error, with `place` at the start of its message."""
    if isinstance(error, StoreError):
        return type(error)(f"{place}: {error}{advice}")
    # A library's own subclass may want other arguments.
    kind: type[OSError] = next(k for k in type(error).__mro__ if k.__module__ == "builtins")
    if error.errno is None:
        return kind(f"{place}: {error}{advice}")
    return kind(error.errno, f"{place}: {error.strerror}{advice}")


@contextmanager
def locating(place: str) -> Iterator[None]:
    """Puts `place` in front of the message of an OSError or a StoreError from the block."""
    try:
        yield
    except (OSError, StoreError) as error:
        raise located(error, place) from error


def brief(value: object) -> str:
    """A value from a store, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
