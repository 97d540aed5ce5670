"""Runs the whole stack for a long time, with random breaks, resumes and read errors.

    python -m benchmarks.soak --minutes 15

It takes turns among every format, both loaders, both orders and Mix, with and without
`decoded_dir`. Every sample is checked against what was written, and every epoch must come in the
order of an undisturbed one. Fails at a hang, or if memory, threads or file descriptors grow.
"""

import argparse
import errno
import faulthandler
import gc
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import h5py
import numcodecs
import numpy as np
import psutil
import torch
from PIL import Image

import fastpipe
from fastpipe.engine import gather, workers
from fastpipe.formats import cache
from fastpipe.formats.images.file_list import FileList
from tests.formats import lerobot_sets
from tests.formats.helpers import (
    BYTES,
    ZSTD,
    sharding,
    values,
    write_group,
    write_v2,
    write_v3,
    zip_folder,
)

LENGTHS, HORIZON = (70, 100, 40, 80, 101, 59), 8
ENDS = np.cumsum(LENGTHS)
FAILING = multiprocessing.Value("b", False, lock=False)  # worker processes see it too
FAULTS = random.SystemRandom()


class Truth:
    """A source, its arrays' names, and the values that it must give."""

    def __init__(self, source, camera, frames, action, by_episode=None):
        self.source, self.camera, self.by_episode = source, camera, by_episode
        self.frames, self.action = torch.from_numpy(frames), torch.from_numpy(action)

    def check(self, batch):
        rows, edges = batch["row_index"][:, None], torch.from_numpy(np.r_[0, ENDS])
        episodes = torch.bucketize(rows, edges, right=True) - 1
        first, last = edges[episodes], edges[episodes + 1] - 1
        ahead = rows + torch.arange(HORIZON)
        assert torch.equal(batch["action"], self.action[ahead.clamp(first, last)])
        assert torch.equal(batch["action_is_pad"], ahead > last)
        around = (rows + torch.tensor([-1, 0])).clamp(first, last)
        assert torch.equal(as_stored(batch["cam"]), self.frames[around])

    def loader(self, way, batch_size, shuffle, **options):
        options["memory"] = self.frames.nbytes // 3
        if way in ("threads", "processes"):
            options |= {"threads": 2} if way == "threads" else {"num_workers": 2}
            return fastpipe.DataLoader(OwnDataset(self), batch_size, shuffle, **options)
        keys = {"cam": self.camera, "action": "action"}
        windows = {"cam": [-1, 0], "action": range(HORIZON)}
        dataset = fastpipe.ChunkDataset(
            self.source, keys, windows=windows, pad=True, episodes=ENDS, with_index=True
        )
        return fastpipe.ChunkLoader(dataset, batch_size, shuffle, **options)


class ImageTruth:
    """PNG and JPEG files, labelled with their rows, and what Pillow reads from them."""

    def __init__(self, folder):
        folder.mkdir()
        self.paths = [folder / f"{row}.{'png' if row % 3 else 'jpg'}" for row in range(ENDS[-1])]
        for path, pixels in zip(self.paths, values((ENDS[-1], 32, 32, 3), most=256), strict=True):
            Image.fromarray(pixels).save(path)
        self.frames = torch.from_numpy(np.stack([Image.open(path) for path in self.paths]))

    def check(self, batch):
        assert torch.equal(as_stored(batch["cam"]), self.frames[batch["row_index"]])

    def loader(self, way, batch_size, shuffle, **options):
        resize = 32 if way == "pixels" else None
        return fastpipe.ChunkLoader(
            fastpipe.ImageFiles(self.paths, range(len(self.paths)), resize=resize),
            batch_size,
            shuffle,
            memory=self.frames.nbytes // 3,
            transform=lambda batch: {"cam": batch[0], "row_index": batch[1]},
            **options,
        )


def as_stored(frames):
    return (frames * 255).round().movedim(-3, -1).byte()


class OwnDataset(torch.utils.data.Dataset):
    def __init__(self, truth):
        self.source, self.camera, self.by_episode = truth.source, truth.camera, truth.by_episode

    def __len__(self):
        return int(ENDS[-1])

    def __getitem__(self, row):
        episode = int(ENDS.searchsorted(row, "right"))
        first, last = ENDS[episode] - LENGTHS[episode], ENDS[episode] - 1
        group, shift = fastpipe.open_arrays(self.source), 0
        if self.by_episode:
            group, shift = group[self.by_episode.format(episode)], first
        ahead = row + np.arange(HORIZON)
        return {
            "cam": group[self.camera][np.array([max(first, row - 1), row]) - shift],
            "action": group["action"][ahead.clip(max=last) - shift],
            "action_is_pad": ahead > last,
            "row_index": row,
        }


def write_sources(folder):
    frames, action = values((ENDS[-1], 32, 32, 3), most=256), values((ENDS[-1], 7), "f4")
    found = []
    for name, write in {
        "lz4": partial(write_v2, chunks=(20, 32, 32, 3), compressor=numcodecs.Blosc()),
        "single": partial(write_v3, chunks=(1, 32, 32, 3), codecs=[BYTES, ZSTD]),
        "shards": partial(
            write_v3, chunks=(100, 32, 32, 3), codecs=[sharding((4, 16, 32, 3), [BYTES, ZSTD])]
        ),
    }.items():
        found.append(write_group(folder / name, 2 if name == "lz4" else 3, action=action))
        write(folder / name / "cam", frames)
    found.append(zip_folder(folder / "lz4", folder / "lz4.zip"))
    (folder / "npy").mkdir()
    np.save(folder / "npy/cam", frames), np.save(folder / "npy/action", action)
    truths = [Truth(source, "cam", frames, action) for source in [*found, folder / "npy"]]
    action = -action  # a Mix joins these with the others, and must not confuse them
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for demo, rows in enumerate(map(slice, ENDS - LENGTHS, ENDS)):
            file.create_dataset(f"data/demo_{demo}/cam", data=frames[rows], compression="gzip")
            file[f"data/demo_{demo}/action"] = action[rows]
    truths.append(Truth(folder / "demos.hdf5", "cam", frames, action, "data/demo_{}"))
    # Video is lossy, so its truth is one reading in order, in which each frame spells its row.
    lerobot_sets.write_dataset(folder / "lerobot", lengths=LENGTHS)
    arrays = fastpipe.open_arrays(folder / "lerobot")
    camera = next(name for name, array in arrays.items() if len(array.shape) == 4)
    assert list(lerobot_sets.rows_spelled(arrays[camera][:])) == [n % 256 for n in range(ENDS[-1])]
    return [*truths, Truth(folder / "lerobot", camera, arrays[camera][:], arrays["action"][:])]


class Case:
    """One loader, or a Mix of two. Each part is a truth, a way to read it, and loader options."""

    def __init__(self, *parts, is_weighted=False):
        self.parts, self.is_weighted = parts, is_weighted

    def stack(self, batch_size, shuffle):
        # A second loader has larger batches, so that it runs out within a joined epoch.
        loaders = [
            truth.loader(way, batch_size + 5 * number, shuffle, **options)
            for number, (truth, way, options) in enumerate(self.parts)
        ]
        weights = [*map(len, loaders)] if self.is_weighted else None
        loader = fastpipe.Mix(loaders, weights=weights) if loaders[1:] else loaders[0]
        cameras = fastpipe.MultiCameraPipeline(loader, "cam", device="cpu")
        return fastpipe.watch(fastpipe.GPUPrefetcher(cameras, "cpu"), log=None)

    def checked(self, batch):
        """Each sample's loader and row."""
        numbers = batch.get("source_index", torch.zeros_like(batch["row_index"]))
        for number in numbers.unique().tolist():
            self.parts[number][0].check({key: it[numbers == number] for key, it in batch.items()})
        return [*zip(numbers.tolist(), batch["row_index"].tolist(), strict=True)]


def write_cases(folder):
    arrays, images = write_sources(folder), ImageTruth(folder / "images")
    kept = {"decoded_dir": folder / "decoded", "cache_size": "20MiB"}
    ways = [("arrays", {}), ("arrays", kept), ("threads", {}), ("processes", {})]
    of_arrays = [(truth, *way) for truth in arrays for way in ways]
    of_images = [(images, "bytes", {}), (images, "pixels", {}), (images, "pixels", kept)]
    lz4, single, shards, _, npy, hdf5, video = arrays
    joined = [
        [(lz4, "arrays", {}), (hdf5, "arrays", kept)],
        [(shards, "threads", kept), (npy, "processes", {})],
    ]
    weighted = [
        [(video, "arrays", {}), (images, "bytes", {})],
        [(images, "pixels", kept), (single, "threads", {})],
    ]
    return [
        *map(Case, of_arrays + of_images),
        *(Case(*parts) for parts in joined),
        *(Case(*parts, is_weighted=True) for parts in weighted),
    ]


def run_epoch(case, shuffle, draw, events):
    """One epoch undisturbed, and again in as many stretches as breaks and errors make of it."""
    make = partial(case.stack, draw.choice([7, 32]), shuffle)
    seed, epoch = draw.randrange(2**32), draw.randrange(1000)

    def start():
        torch.manual_seed(seed)
        stack = make()
        stack.set_epoch(epoch)
        return stack

    expected = [case.checked(batch) for batch in start()]
    rows = [row for number, row in itertools.chain(*expected) if number == 0]
    assert sorted(rows) == list(range(ENDS[-1])), "an epoch must hold each sample once"
    stack, done = start(), 0
    while done < len(expected):
        FAILING.value = True
        try:
            for batch in itertools.islice(stack, draw.choice([1, 5, 30, None])):
                assert case.checked(batch) == expected[done], "the order changed"
                done += 1
        except OSError as error:
            assert "planted" in str(error)
            events["read errors"] += 1
        else:
            events["breaks"] += done < len(expected)
        FAILING.value = False
        state = json.loads(json.dumps(stack.state_dict()))
        if draw.random() < 0.5:  # as after a kill; the old stack is left to the collector
            stack = make()  # with another seed, which the state replaces
            events["restarts"] += 1
        stack.load_state_dict(state)
    events.update(epochs=2, batches=2 * done)


def unreliable(work, chance):
    def attempt(*arguments):
        if FAILING.value and FAULTS.random() < chance:
            raise OSError(errno.EIO, "planted")
        return work(*arguments)

    return attempt


def resources():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("fastpipe"):
            thread.join(5)
    process = psutil.Process()
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def soak(folder, minutes):
    draw, events, readings = random.Random(0), Counter(), []
    cases = list(itertools.product(write_cases(folder), [True, "chunks"]))
    deadline = time.monotonic() + 60 * minutes
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for owner, name, chance in [
            (workers, "carry_out", 3e-3),
            (gather, "carry_out", 3e-3),
            (cache.DecodedCache, "get", 1e-4),
            (FileList, "read", 1e-3),
        ]:
            stack.enter_context(
                mock.patch.object(owner, name, unreliable(getattr(owner, name), chance))
            )
        # A reading follows each whole turn, so that like is compared with like.
        while time.monotonic() < deadline or len(readings) < 4:
            for case, shuffle in cases:
                faulthandler.dump_traceback_later(120, exit=True)
                run_epoch(case, shuffle, draw, events)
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
        soak(Path(folder), minutes)
