"""Remote stores.

The server is on loopback, and shares the machine's cores. Ours reads a shuffled first epoch in
batches. tensorstore has its best case, which is whole arrays in one read each.
"""

import subprocess
import sys

import pytest

from benchmarks.workload import in_alternate_rounds, record, written_once
from fastpipe import ChunkDataset, ChunkLoader
from fastpipe.reference import make_robot_store
from tests.stores import server

DELAY_SECONDS = 0.05
REQUESTS = 128
CAMERAS = [f"cam{number}" for number in range(4)]
LAYOUTS = {  # each with its frames
    "4 frames a chunk": (1600, {"chunk_frames": 4}),
    "40 frames a chunk": (3200, {"chunk_frames": 40}),
    "shards of 400, inner chunks of 4": (1600, {"chunk_frames": 4, "shard_frames": 400}),
}


def stored(store_folder, label, scale=1):
    frames, layout = LAYOUTS[label]
    return written_once(
        store_folder / "-".join(map(str, ["remote", frames * scale, *layout.values()])),
        lambda folder: make_robot_store(
            folder / "robot", frames * scale, zarr_format=3, codec="zstd", **layout
        ),
    )


@pytest.fixture(params=LAYOUTS)
def served(request, store_folder, full_size):
    folder = stored(store_folder, request.param, 5 if full_size else 1)
    command = [sys.executable, server.__file__, folder, str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield f"{it.stdout.readline().strip()}/robot", request.param


def test_against_tensorstore(benchmark, served):
    tensorstore = pytest.importorskip("tensorstore")
    url, layout = served
    dataset = ChunkDataset(url, CAMERAS)
    context = tensorstore.Context({"http_request_concurrency": {"limit": REQUESTS}})
    specs = ({"driver": "zarr3", "kvstore": f"{url}/data/{name}/"} for name in CAMERAS)
    arrays = [tensorstore.open(spec, read=True, context=context).result() for spec in specs]

    def first_epoch():
        loader = ChunkLoader(dataset, 32, True, requests=REQUESTS)
        assert sum(len(batch["cam0"]) for batch in loader) == len(dataset)

    def whole_arrays():
        reads = [array.read() for array in arrays]
        assert all(len(read.result()) == len(dataset) for read in reads)

    rivals = {f"tensorstore at {REQUESTS} requests": whole_arrays}
    (ratio,) = in_alternate_rounds(benchmark, first_epoch, rivals, rounds=7).values()
    record(benchmark, "50 ms added to each request, zstd", layout, len(dataset))
    assert ratio > 1
