"""fastpipe keeps a GPU fed during PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastpipe.cameras import MultiCameraPipeline, save_contact_sheet
    from fastpipe.convert import to_zarr
    from fastpipe.datasets.chunked import ChunkDataset, ZarrDataset
    from fastpipe.datasets.image_files import ImageFiles
    from fastpipe.datasets.lerobot import LeRobotDataset
    from fastpipe.diagnosis.report.result import Report
    from fastpipe.diagnosis.running import diagnose
    from fastpipe.diagnosis.watching import watch
    from fastpipe.errors import FastpipeWarning, StoreError
    from fastpipe.formats.arrays import open_arrays
    from fastpipe.loaders.chunked import ChunkLoader, ZarrChunkLoader
    from fastpipe.loaders.mix import Mix
    from fastpipe.loaders.per_sample import DataLoader as DataLoader
    from fastpipe.loaders.per_sample import per_sample
    from fastpipe.loaders.preloaded import PreloadedDataset, PreloadedLoader
    from fastpipe.loaders.wrappers.cycling import cycle
    from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
    from fastpipe.normalize import Normalize

__version__ = "0.2.0"

# DataLoader is left out, since `from fastpipe import *` would shadow torch's.
__all__ = [
    "ChunkDataset",
    "ChunkLoader",
    "FastpipeWarning",
    "GPUPrefetcher",
    "ImageFiles",
    "LeRobotDataset",
    "Mix",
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
    "open_arrays",
    "per_sample",
    "save_contact_sheet",
    "to_zarr",
    "watch",
]

# Each part loads on first use, so that importing the package costs next to nothing.
_HOMES = {
    "ChunkDataset": "datasets.chunked",
    "ChunkLoader": "loaders.chunked",
    "DataLoader": "loaders.per_sample",
    "FastpipeWarning": "errors",
    "GPUPrefetcher": "loaders.wrappers.prefetch",
    "ImageFiles": "datasets.image_files",
    "LeRobotDataset": "datasets.lerobot",
    "Mix": "loaders.mix",
    "MultiCameraPipeline": "cameras",
    "Normalize": "normalize",
    "PreloadedDataset": "loaders.preloaded",
    "PreloadedLoader": "loaders.preloaded",
    "Report": "diagnosis.report.result",
    "StoreError": "errors",
    "ZarrChunkLoader": "loaders.chunked",
    "ZarrDataset": "datasets.chunked",
    "cycle": "loaders.wrappers.cycling",
    "diagnose": "diagnosis.running",
    "open_arrays": "formats.arrays",
    "per_sample": "loaders.per_sample",
    "save_contact_sheet": "cameras",
    "to_zarr": "convert",
    "watch": "diagnosis.watching",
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
    return sorted({*globals(), *_HOMES})
