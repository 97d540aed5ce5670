"""Reads any map-style dataset, or a set of arrays, once and in bulk."""

from fastpipe.datasets.bulk.reader import SampleReader

__all__ = ["SampleReader"]
