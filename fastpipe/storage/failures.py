"""Errors that say where they happened."""

from fastpipe.errors import StoreError


def located(error: OSError | StoreError, place: str) -> Exception:
    """The same kind of error, with `place` at the start of its message."""
    if isinstance(error, StoreError):
        return StoreError(f"{place}: {error}")
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    if error.errno is None:
        return kind(f"{place}: {error}")  # type: ignore[no-any-return]
    return kind(error.errno, f"{place}: {error.strerror}")  # type: ignore[no-any-return]


def brief(value: object) -> str:
    """A value from a store, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
