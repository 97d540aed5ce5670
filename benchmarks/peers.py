"""What ZarrChunkLoader is measured against, besides the naive DataLoader."""

import contextlib
import json
import multiprocessing
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
import torch

from fastpipe.formats.codecs import libraries
from fastpipe.support.cpus import usable_cores

CAMERAS = ["cam0", "cam1", "cam2", "cam3"]


class Floor:
    """Reads and decodes each camera chunk once, into one hot buffer per thread. No batches."""

    def __init__(self, store):
        folder = Path(store, "data", CAMERAS[0])
        self.inner_chunks = 0
        if (folder / ".zarray").exists():
            metadata = json.loads((folder / ".zarray").read_text())
            self.codec, chunk = numcodecs.get_codec(metadata["compressor"]), metadata["chunks"]
        else:
            metadata = json.loads((folder / "zarr.json").read_text())
            self.codec = numcodecs.Zstd()
            chunk = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            if metadata["codecs"][0]["name"] == "sharding_indexed":
                inner = metadata["codecs"][0]["configuration"]["chunk_shape"]
                self.inner_chunks, chunk = chunk[0] // inner[0], inner
        self.chunk_bytes = int(np.prod(chunk))
        self.files = [
            (str(file), file.stat().st_size)
            for camera in CAMERAS
            for file in Path(store, "data", camera).rglob("*")
            if file.is_file() and file.name[0].isdigit()
        ]

    def __call__(self):
        files, threads = deque(self.files), usable_cores()
        with ThreadPoolExecutor(threads) as pool:
            for result in [pool.submit(self._drain, files) for _ in range(threads)]:
                result.result()

    def _drain(self, files):
        stored = memoryview(np.empty(2 * self.chunk_bytes + 4096, np.uint8))
        decoded = memoryview(np.empty(self.chunk_bytes, np.uint8))
        is_zstd = isinstance(self.codec, numcodecs.Zstd)
        while True:
            try:
                path, size = files.popleft()
            except IndexError:
                return
            file = os.open(path, os.O_RDONLY)
            ranges = [(0, size)]
            if self.inner_chunks:
                index = os.pread(file, 16 * self.inner_chunks, size - 16 * self.inner_chunks - 4)
                ranges = np.frombuffer(index, "<i8").reshape(-1, 2).tolist()
            for offset, length in ranges:
                if offset >= 0:
                    os.preadv(file, [stored[:length]], offset)
                    # The loader's own quickest call, so that the floor really is one.
                    if not (is_zstd and libraries.zstd_into(stored, length, decoded)):
                        self.codec.decode(stored[:length], decoded)
            os.close(file)


def tensorstore_batches(store, dataset, batch_size, cache_bytes, in_flight):
    """Endless shuffled batches by index reads, with the small arrays held in RAM."""
    import tensorstore

    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    driver = "zarr" if Path(store, ".zgroup").exists() else "zarr3"

    def opened(name):
        spec = {
            "driver": driver,
            "kvstore": {"driver": "file", "path": str(Path(store, "data", name))},
            "recheck_cached_data": False,
        }
        return tensorstore.open(spec, context=context, read=True).result()

    cameras = {name: opened(name) for name in CAMERAS}
    state, action = opened("state").read().result(), opened("action").read().result()
    anchors = dataset.index.locate(np.arange(len(dataset))).rows
    pending, random = deque(), np.random.default_rng(0)
    try:
        while True:
            order = random.permutation(anchors)
            for rows in np.split(
                order[: len(order) // batch_size * batch_size], len(order) // batch_size
            ):
                pending.append((rows, {n: array[rows].read() for n, array in cameras.items()}))
                if len(pending) >= in_flight:
                    rows, reads = pending.popleft()
                    batch = {name: read.result() for name, read in reads.items()}
                    batch.update(state=state[rows], action=action[rows[:, None] + np.arange(50)])
                    yield {name: torch.from_numpy(value) for name, value in batch.items()}
    finally:
        for _, reads in pending:  # so that no work spills into the next measurement
            for read in reads.values():
                read.result()


class InAnotherProcess:
    """Steps a generator in a spawned process. Its batches stay there, so nothing is copied."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, function, arguments))

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *exception):
        self._pipe.close()
        self._process.join()

    def restart(self, last_argument):
        self._pipe.send(last_argument)
        while True:
            self._pipe.send(None)
            yield self._pipe.recv()


def _serve(pipe, function, arguments):
    batches = None
    with contextlib.suppress(EOFError):
        while True:
            if (message := pipe.recv()) is None:
                pipe.send(len(next(batches)))
            else:
                batches = function(*arguments, message)
