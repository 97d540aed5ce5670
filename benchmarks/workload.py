"""The four-camera workload, in the layouts that people store it in."""

import os
import shutil
import time
from statistics import median

import numpy as np

from benchmarks.report import noise_of
from fastpipe import ChunkDataset

LAYOUTS = {
    "lz4-40": ("v2, blosc lz4, 40 frames a chunk", (2, "blosc-lz4", 40, None)),
    "blosc-zstd-100": ("v2, blosc zstd, 100 frames a chunk", (2, "blosc-zstd", 100, None)),
    "zstd-40": ("v3, zstd, 40 frames a chunk", (3, "zstd", 40, None)),
    "zstd-1": ("v3, zstd, 1 frame a chunk", (3, "zstd", 1, None)),
    "sharded": ("v3, zstd, shards of 400, inner chunks of 4", (3, "zstd", 4, 400)),
}
FRAMES = 7600  # 1.5 GB decoded
FULL_FRAMES = 50_000
MEMORY = 512 * 2**20
BATCH = 32
FRAME_BYTES = 4 * 128 * 128 * 3
SMALL_IMAGES = 60_000
_TOUCHED_BYTES = 3 * 2**30


def robot_store(folder, layout, frames):
    from fastpipe.reference import make_robot_store

    path = folder / f"{layout}-{frames}.zarr"
    if not (path.parent / f"{path.name}.done").exists():
        zarr_format, codec, chunk, shard = LAYOUTS[layout][1]
        make_robot_store(
            path,
            frames,
            zarr_format=zarr_format,
            codec=codec,
            chunk_frames=chunk,
            shard_frames=shard,
        )
        (path.parent / f"{path.name}.done").touch()
    return path


def written_once(folder, write):
    """The folder, which `write` fills unless an earlier run has."""
    if not (folder / ".done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write(folder)
        (folder / ".done").touch()
        if hasattr(os, "sync"):
            os.sync()  # or the first one timed would share the machine with the write-back
    return folder


def small_image_store(folder):
    """The cameras' frames at 32x32, each a chunk of its own, with a label."""
    from fastpipe.reference import make_robot_store
    from tests.formats.helpers import BYTES, ZSTD, read, write_group, write_v3

    path = folder / "small-images.zarr"
    if not (path / "zarr.json").exists():
        scenes = make_robot_store(folder / "scenes.zarr", SMALL_IMAGES // 4, image_size=32)
        images = np.concatenate([read(scenes, f"data/cam{number}") for number in range(4)])
        write_v3(path / "data/image", images, (1, 32, 32, 3), [BYTES, ZSTD])
        write_v3(path / "data/label", np.arange(len(images)) % 10, (10_000,), [BYTES, ZSTD])
        for group in ("data", "meta", ""):
            write_group(path / group, 3)
    return path


def robot_dataset(store):
    """Padded, so that an epoch has one sample for every frame that the floor decodes."""
    return ChunkDataset(store, windows={"action": range(50)}, pad=True)


def unpadded_dataset(store):
    """For the baselines, which are spared the work of padding."""
    return ChunkDataset(store, windows={"action": range(50)})


def drain(batches):
    for _ in batches:
        pass


def touch_memory():
    """A virtual machine's host takes free pages back, and is slow to give them again."""
    np.ones(_TOUCHED_BYTES, np.uint8)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def record(benchmark, group, label, samples=None, **more):
    """Name this measurement's table and row, for benchmarks.report."""
    benchmark.stats.group = group
    benchmark.extra_info.update(label=label, **more)
    if samples is not None:
        benchmark.extra_info["samples"] = samples


def race(benchmark, group, contenders, rounds, ours, hidden=()):
    """Each contender is a function that gives a rate. They take turns, since machines drift.

    `rounds` has each one's count after a first round, which counts only if it is the only one.
    Gives the median rates, and records a row for each. Those `hidden` are not published.
    """
    rates = {label: [] for label in contenders}

    def one_round():
        for label, measure in contenders.items():
            if len(rates[label]) <= rounds[label]:
                rates[label].append(measure())

    benchmark.pedantic(one_round, rounds=max(rounds.values()) + 1)
    medians = {label: median(each[1:] or each) for label, each in rates.items()}
    rows = [
        {"label": label, "rate": rate, "peer": label not in ours, "hidden": label in hidden}
        | {"noise": noise_of(rates[label][1:])}
        for label, rate in medians.items()
    ]
    record(benchmark, group, "", rows=rows)
    return medians


def check_targets(rates, targets):
    """`targets` maps (ours, theirs) to the least ratio. An absent rival is passed over."""
    ratios = {pair: rates[pair[0]] / rates[pair[1]] for pair in targets if pair[1] in rates}
    missed = [
        f"{a} / {b}: {r:.2f}, not {targets[a, b]}"
        for (a, b), r in ratios.items()
        if r < targets[a, b]
    ]
    assert not missed, missed


def in_alternate_rounds(benchmark, run, rivals, rounds):
    """Time `run`, with each rival run before each round. Gives our speed over each rival's."""
    others = {name: [] for name in rivals}

    def run_rivals():
        for name, rival in rivals.items():
            others[name].append(seconds(rival))

    benchmark.pedantic(run, setup=run_rivals, rounds=rounds, warmup_rounds=1)
    own = benchmark.stats.stats.median
    ratios = {name: median(theirs[-rounds:]) / own for name, theirs in others.items()}
    benchmark.extra_info["against"] = ratios
    benchmark.extra_info["rivals_noise"] = max(noise_of(each[-rounds:]) for each in others.values())
    return ratios
