"""Stored bytes to rows. Nothing here knows of samples, or imports torch."""

from fastpipe.storage.interface import Layout, Source, StoredArray
from fastpipe.storage.opening import open_sources

__all__ = ["Layout", "Source", "StoredArray", "open_sources"]
