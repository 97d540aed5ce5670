"""Datasets that live on the device."""

from fastpipe.preload.dataset import PreloadedDataset
from fastpipe.preload.loader import PreloadedLoader

__all__ = ["PreloadedDataset", "PreloadedLoader"]
