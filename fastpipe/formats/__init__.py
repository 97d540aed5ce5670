"""Stored bytes to rows. Nothing here knows of samples, or imports torch."""

from fastpipe.formats.opening import open_sources
from fastpipe.formats.protocol import Layout, Source, StoredArray

__all__ = ["Layout", "Source", "StoredArray", "open_sources"]
