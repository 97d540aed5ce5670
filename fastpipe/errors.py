"""The package's own exception and warning."""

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
