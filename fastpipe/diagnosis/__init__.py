"""Finds out why a training loop is slow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastpipe.diagnosis.report import Report

if TYPE_CHECKING:
    from fastpipe.diagnosis.running import diagnose
    from fastpipe.diagnosis.watching import watch

__all__ = ["Report", "diagnose", "watch"]

# These import torch, which reading and comparing reports does without.
_HOMES = {"diagnose": "running", "watch": "watching"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
