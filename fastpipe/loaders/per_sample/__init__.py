"""For code that works a sample at a time: a user's own Dataset, and their own transforms."""

from fastpipe.loaders.per_sample.loader import DataLoader
from fastpipe.loaders.per_sample.transform import per_sample

__all__ = ["DataLoader", "per_sample"]
