"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any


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
