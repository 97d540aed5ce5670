"""Optional dependencies: importing them, and knowing their classes without an import."""

from importlib import import_module
from typing import Any


def is_from(kind: type, *packages: str) -> bool:
    """Whether one of those packages defines the class, or a base of it."""
    return any(str(base.__module__).partition(".")[0] in packages for base in kind.__mro__)


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        # Never `pip install fastpipe[...]`: that name on PyPI is another project's.
        raise ImportError(
            f"{purpose} needs {module}, which did not import ({error}). "
            f'In your clone of fastpipe, run: pip install ".[{extra}]"'
        ) from error
