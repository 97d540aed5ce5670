"""The four-camera workload, in the layouts that people store it in."""

import time
from operator import truediv
from statistics import median

from fastpipe import ZarrDataset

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


def robot_dataset(store):
    """Padded, so that an epoch has one sample for every frame that the floor decodes."""
    return ZarrDataset(store, windows={"action": range(50)}, pad=True)


def unpadded_dataset(store):
    """For the baselines, which are spared the work of padding."""
    return ZarrDataset(store, windows={"action": range(50)})


def drain(batches):
    for _ in batches:
        pass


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


def in_alternate_rounds(benchmark, run, rivals, rounds):
    """Time `run`, with each rival run before each round, since machines drift in speed."""
    own, others = [], {name: [] for name in rivals}

    def run_rivals():
        for name, rival in rivals.items():
            others[name].append(seconds(rival))

    benchmark.pedantic(
        lambda: own.append(seconds(run)), setup=run_rivals, rounds=rounds, warmup_rounds=1
    )
    ratios = [
        f"{median(map(truediv, theirs[-rounds:], own[-rounds:])):.2f} x {name}"
        for name, theirs in others.items()
    ]
    if ratios:
        benchmark.extra_info["columns"] = {"In alternate rounds": "; ".join(ratios)}
