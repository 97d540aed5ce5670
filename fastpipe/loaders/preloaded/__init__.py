"""Datasets that live on the device."""

from fastpipe.loaders.preloaded.dataset import PreloadedDataset
from fastpipe.loaders.preloaded.loader import PreloadedLoader

__all__ = ["PreloadedDataset", "PreloadedLoader"]
