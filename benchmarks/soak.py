"""Runs the whole stack for a long time, with random breaks, resumes and read errors.

    python -m benchmarks.soak --minutes 15

Every sample is checked against zarr-python's reading of the store, and every finished epoch must
have held each sample once. Fails if memory, threads or file descriptors grow.
"""

import argparse
import errno
import gc
import json
import random
import statistics
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
import zarr

import fastpipe
from fastpipe.reference import make_robot_store
from fastpipe.stores.folder import FolderStore

FRAMES, SIZE, HORIZON = 3000, 32, 8
LAYOUTS = [
    {"zarr_format": 2, "codec": "blosc-lz4", "chunk_frames": 20},
    {"zarr_format": 3, "codec": "zstd", "chunk_frames": 1},
    {"zarr_format": 3, "codec": "zstd", "chunk_frames": 4, "shard_frames": 100},
]
CAMERAS = ["cam0", "cam1", "cam2", "cam3"]
WEIGHTS = torch.arange(SIZE * SIZE * 3, dtype=torch.int32) % 251 + 1


def checksums(frames):
    """Of each (H, W, C) frame. Weighted, so that pixels out of place show."""
    return (frames.flatten(-3).int() * WEIGHTS).sum(-1)


class Truth:
    def __init__(self, store):
        group = zarr.open_group(str(store), mode="r")
        self.sums = {
            name: checksums(torch.from_numpy(group[f"data/{name}"][:])) for name in CAMERAS
        }
        self.action = torch.from_numpy(group["data/action"][:])
        self.edges = torch.from_numpy(np.r_[0, group["meta/episode_ends"][:]])

    def check(self, batch):
        rows, episodes = batch["row_index"][:, None], batch["episode_index"][:, None]
        first, last = self.edges[episodes], self.edges[episodes + 1] - 1
        assert ((first <= rows) & (rows <= last)).all()
        ahead = rows + torch.arange(HORIZON)
        assert torch.equal(batch["action"], self.action[ahead.clamp(first, last)])
        assert torch.equal(batch["action_is_pad"], ahead > last)
        history = (rows + torch.tensor([-1, 0])).clamp(first, last)
        for name in CAMERAS:
            frames = (batch[name] * 255).round().movedim(-3, -1)
            assert torch.equal(checksums(frames), self.sums[name][history]), name
        return rows[:, 0].tolist()


def make_stack(store, batch_size):
    windows = {"cam*": [-1, 0], "action": range(HORIZON)}
    dataset = fastpipe.ZarrDataset(store, windows=windows, pad=True, with_index=True)
    loader = fastpipe.ZarrChunkLoader(dataset, batch_size, shuffle=True, memory="12MiB")
    cameras = fastpipe.MultiCameraPipeline(loader, "cam*", device="cpu")
    return fastpipe.watch(fastpipe.GPUPrefetcher(cameras, "cpu"), log=None)


def run_epoch(store, truth, draw, failing, events):
    """One epoch, in as many stretches as the breaks and errors make of it."""
    batch_size, epoch = draw.choice([7, 32]), draw.randrange(1000)
    stack, seen = make_stack(store, batch_size), []
    stack.set_epoch(epoch)
    while len(seen) < FRAMES:
        failing.set()
        try:
            for batch in islice(stack, draw.choice([1, 10, 60, None])):
                seen += truth.check(batch)
                events["batches"] += 1
        except OSError as error:
            assert error.errno == errno.EIO
            events["read errors"] += 1
        else:
            events["breaks"] += len(seen) < FRAMES
        failing.clear()
        state = json.loads(json.dumps(stack.state_dict()))
        if draw.random() < 0.5:  # as after a kill; the old stack is left to the collector
            stack = make_stack(store, batch_size)
            events["restarts"] += 1
        stack.load_state_dict(state)
    assert sorted(seen) == list(range(FRAMES))
    events["epochs"] += 1


def resources():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("fastpipe"):
            thread.join(5)
    process = psutil.Process()
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def soak(stores, minutes):
    truth, draw, faults = Truth(stores[0]), random.Random(0), random.Random(1)
    events, readings, failing = Counter(), [], threading.Event()
    read_into = FolderStore.read_into

    def unreliable(*arguments):
        if failing.is_set() and faults.random() < 3e-4:
            raise OSError(errno.EIO, "planted")
        return read_into(*arguments)

    deadline = time.monotonic() + 60 * minutes
    with mock.patch.object(FolderStore, "read_into", unreliable), suppress(KeyboardInterrupt):
        while time.monotonic() < deadline or len(readings) < 8:
            run_epoch(stores[len(readings) % len(stores)], truth, draw, failing, events)
            readings.append(resources())
    print(", ".join(f"{count:,} {name}" for name, count in events.items()))
    quarter = len(readings) // 4
    for column, (name, slack) in enumerate([("MiB", 40), ("threads", 0), ("descriptors", 0)]):
        early, late = (
            statistics.median(reading[column] for reading in part)
            for part in (readings[quarter : 2 * quarter], readings[-quarter:])
        )
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        assert late <= early + slack, f"{name} grew"
    assert events["read errors"], "no planted error was met"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    minutes = parser.parse_args().minutes
    warnings.simplefilter("ignore", fastpipe.FastpipeWarning)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        stores = [
            make_robot_store(Path(folder, f"{number}.zarr"), FRAMES, image_size=SIZE, **layout)
            for number, layout in enumerate(LAYOUTS)
        ]
        soak(stores, minutes)
