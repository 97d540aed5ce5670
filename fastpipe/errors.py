"""The package's own exception and warning, and notes on other exceptions."""

import os
import sys
import warnings

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep


class StoreError(ValueError):
    """Stored data or metadata is damaged, unsupported, or past a stated limit."""


class FastpipeWarning(UserWarning):
    """The results are right, but probably not what was wanted, or slower than need be."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep inside the package the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FastpipeWarning, stacklevel=level)


def add_note(error: Exception, note: str) -> None:
    """`error.add_note`, which Python has only from 3.11 on."""
    error.__dict__.setdefault("__notes__", []).append(note)
    if sys.version_info < (3, 11) and error.__cause__ is None:  # its tracebacks show no notes
        error.__cause__ = RuntimeError(note)
        error.__cause__.__context__ = error.__context__
