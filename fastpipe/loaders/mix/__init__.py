"""Mix: a loader made of loaders."""

from fastpipe.loaders.mix.loader import Mix

__all__ = ["Mix"]
