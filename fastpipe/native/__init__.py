"""All the C code, and its linking to the codecs of our dependencies.

`core` reads and decodes chunks, and `pixels` transforms 8-bit frames. Each is None where it was
not built or is turned off, and Python then does the same work.
"""

import os
import sys
from importlib import import_module
from typing import Any

SWITCH = "FASTPIPE_NATIVE"  # set to 0, it turns both off


def _built(name: str) -> Any:
    try:
        return None if os.environ.get(SWITCH) == "0" else import_module(f"{__name__}.{name}")
    except ImportError:
        return None


core: Any = _built("_core")
pixels: Any = _built("_pixels")


def decoding_path() -> str:
    """Which of the two runs, for people to read."""
    if core is not None:
        return "native core"
    if os.environ.get(SWITCH) == "0":
        return f"Python, since {SWITCH}=0"
    if sys.platform == "win32":
        return "Python, since there is no native core for Windows"
    return "Python, since the native core was not built: install fastpipe again with a C compiler"
