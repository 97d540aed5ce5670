"""How long the loader holds the GIL, which is what limits it on many cores.

With rows of a few bytes, decoding and copying take no time, and only the Python remains. Its
system calls release the GIL, so these figures are upper bounds for code in a warm CPU cache.
"""

import subprocess
import sys

import pytest

from benchmarks.workload import BATCH, FRAMES, LAYOUTS, drain, record, robot_dataset, seconds
from fastpipe import ZarrChunkLoader
from fastpipe.reference import make_robot_store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZE = 8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_python_time(benchmark, tmp_path, layout):
    title, (zarr_format, codec, chunk, shard) = LAYOUTS[layout]
    store = make_robot_store(
        tmp_path / "s",
        FRAMES,
        image_size=SIZE,
        zarr_format=zarr_format,
        codec=codec,
        chunk_frames=chunk,
        shard_frames=shard,
    )
    dataset = robot_dataset(store)
    memory = FRAMES * (4 * SIZE * SIZE * 3 // 3 + 2 * 56)  # a third of the frames, as at full size
    loader = ZarrChunkLoader(dataset, BATCH, shuffle=True, memory=memory, threads=0)
    kept = ZarrChunkLoader(dataset, BATCH, shuffle=True, threads=0)
    drain(kept)
    benchmark.pedantic(drain, (loader,), rounds=5, warmup_rounds=1)
    per_batch = min(seconds(lambda: drain(kept)) for _ in range(5)) / len(kept)
    engine = loader._engine.get(loader._make_engine)
    before = engine.bytes_decoded
    drain(loader)
    chunks = (engine.bytes_decoded - before) / (chunk * SIZE * SIZE * 3)
    per_chunk = (benchmark.stats.stats.median - per_batch * len(kept)) / chunks
    columns = {"A batch": f"{1e6 * per_batch:.0f} us", "A chunk": f"{1e6 * per_chunk:.0f} us"}
    record(benchmark, "Python alone: 8x8 frames, one thread", title, FRAMES, columns=columns)


IMPORT = """
import time, torch
began = time.perf_counter()
{}
print(time.perf_counter() - began)
"""


@pytest.mark.parametrize(
    "line", ["import fastpipe", "from fastpipe import GPUPrefetcher, ZarrChunkLoader"]
)
def test_import_time(benchmark, line):
    times = []

    def run():
        times.append(float(subprocess.check_output([sys.executable, "-c", IMPORT.format(line)])))

    benchmark.pedantic(run, rounds=3)
    columns = {"Added": f"{1e3 * sorted(times)[1]:.0f} ms"}
    record(benchmark, "Importing, after torch", line, columns=columns)
