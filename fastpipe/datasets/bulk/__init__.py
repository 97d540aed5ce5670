"""Reads any map-style dataset, a set of arrays or a stream of samples, once and in bulk."""

from fastpipe.datasets.bulk.reader import SampleReader
from fastpipe.datasets.bulk.stream import StreamReader, is_stream

__all__ = ["SampleReader", "StreamReader", "is_stream"]
