"""Stored bytes to rows. Nothing here knows of samples, or imports torch."""

from fastpipe.formats.opening import open_sources
from fastpipe.formats.protocol import Source, StoredArray

__all__ = ["Source", "StoredArray", "open_sources"]
