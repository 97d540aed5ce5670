"""The loaders behind the committed states. Add cases; never change or regenerate one."""

import zlib

import numpy as np

import fastpipe
from tests.datasets.stores import numbered, write_store


def write_sources(folder):
    first = {"x": numbered(230), "y": numbered(230, 1)}
    second = {"x": numbered(90, first=230), "y": numbered(90, 1)}
    return [
        write_store(folder / "a", first, {"x": 7, "y": 50}, [40, 43, 150, 230]),
        write_store(folder / "b", second, 5, [90]),
    ]


def make_loader(kind, sources, **arguments):
    if kind == "arrays":
        return fastpipe.PreloadedLoader({"x": numbered(101)}, device="cpu", **arguments)
    if kind == "far apart":
        windows = {"x": [0, 1, 2, 60, 61, 62]}
        return fastpipe.ChunkLoader(sources, windows=windows, pad=True, **arguments)
    if kind == "short chunks":
        path = sources[0].parent / "short"
        store = path if path.exists() else write_store(path, {"x": numbered(900, 2)}, 3)
        return fastpipe.ChunkLoader(store, **arguments)
    dataset = fastpipe.ChunkDataset(sources, windows={"y": [-1, 0, 3]}, pad=(1, 2))
    if kind == "preloaded":
        return fastpipe.PreloadedLoader(dataset, device="cpu", **arguments)
    return fastpipe.ChunkLoader(dataset, **arguments)


def rest_of_epoch(loader):
    return np.concatenate([batch["x"][:, 0] for batch in loader]).tolist()


def epochs_of(loader, count=3):
    """The rest of the epoch under way, and the epochs after it. Each as a CRC of its rows."""
    return [zlib.crc32(str(rest_of_epoch(loader)).encode()) for _ in range(count)]
