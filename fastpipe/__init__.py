"""fastpipe keeps a GPU fed during PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastpipe.cameras import MultiCameraPipeline, save_contact_sheet
    from fastpipe.convert import to_zarr
    from fastpipe.cycling import cycle
    from fastpipe.dataset import ZarrDataset
    from fastpipe.diagnosis import Report, diagnose, watch
    from fastpipe.errors import FastpipeWarning, StoreError
    from fastpipe.loader import ZarrChunkLoader
    from fastpipe.normalize import Normalize
    from fastpipe.prefetch import GPUPrefetcher
    from fastpipe.preload import PreloadedDataset, PreloadedLoader

__version__ = "0.1.0"

__all__ = [
    "FastpipeWarning",
    "GPUPrefetcher",
    "MultiCameraPipeline",
    "Normalize",
    "PreloadedDataset",
    "PreloadedLoader",
    "Report",
    "StoreError",
    "ZarrChunkLoader",
    "ZarrDataset",
    "cycle",
    "diagnose",
    "save_contact_sheet",
    "to_zarr",
    "watch",
]

# Each part loads on first use, so that importing the package costs next to nothing.
_HOMES = {
    "FastpipeWarning": "errors",
    "GPUPrefetcher": "prefetch",
    "MultiCameraPipeline": "cameras",
    "Normalize": "normalize",
    "PreloadedDataset": "preload",
    "PreloadedLoader": "preload",
    "Report": "diagnosis",
    "StoreError": "errors",
    "ZarrChunkLoader": "loader",
    "ZarrDataset": "dataset",
    "cycle": "cycling",
    "diagnose": "diagnosis",
    "save_contact_sheet": "cameras",
    "to_zarr": "convert",
    "watch": "diagnosis",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "reference":
            return import_module("fastpipe.reference")
        if name not in _HOMES:
            raise AttributeError(f"module 'fastpipe' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fastpipe.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
