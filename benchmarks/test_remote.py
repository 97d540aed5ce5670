"""A store behind a web server on loopback that adds 50 ms to each request."""

import shutil
import subprocess
import sys

import pytest

from fastpipe import ZarrChunkLoader, ZarrDataset
from fastpipe.reference import make_robot_store
from tests.stores import server

DELAY_SECONDS = 0.05
CAMERAS = [f"cam{number}" for number in range(4)]
LAYOUTS = {  # each with its frames
    "4 frames a chunk": (1600, {"chunk_frames": 4}),
    "40 frames a chunk": (3200, {"chunk_frames": 40}),
    "shards of 400, inner chunks of 4": (1600, {"chunk_frames": 4, "shard_frames": 400}),
}
SERIAL_REQUESTS = 40  # a whole epoch of one request at a time would take minutes


@pytest.fixture(scope="module", params=LAYOUTS)
def served(request, tmp_path_factory, full_size):
    (frames, layout), root = LAYOUTS[request.param], tmp_path_factory.mktemp("served")
    make_robot_store(
        root / "robot", frames * (5 if full_size else 1), zarr_format=3, codec="zstd", **layout
    )
    command = [sys.executable, server.__file__, root, str(DELAY_SECONDS)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        yield f"{child.stdout.readline().strip()}/robot", request.param, layout["chunk_frames"]
    shutil.rmtree(root)


def measure(benchmark, layout, label, samples, epoch, rounds=3):
    benchmark.group = f"50 ms a request: zstd, {layout}"
    benchmark.extra_info.update(label=label, samples=samples)
    assert benchmark.pedantic(epoch, rounds=rounds) == samples


def count(loader):
    return sum(len(batch["cam0"]) for batch in loader)


def test_one_request_at_a_time(benchmark, served):
    url, layout, rows = served
    whole = ZarrDataset(url, CAMERAS, episodes=None)
    samples = rows * SERIAL_REQUESTS // len(CAMERAS)
    # In shards, neighbours share a request, so a fair rate needs the whole epoch.
    dataset = whole if "shards" in layout else whole.split(1 - samples / len(whole))[0]
    epoch = lambda: count(ZarrChunkLoader(dataset, 32, True, requests=1))  # noqa: E731
    measure(benchmark, layout, "one request at a time", len(dataset), epoch, rounds=1)


def test_default_settings(benchmark, served):
    url, layout, _ = served
    dataset = ZarrDataset(url, CAMERAS)
    epoch = lambda: count(ZarrChunkLoader(dataset, 32, True))  # noqa: E731
    measure(benchmark, layout, "ZarrChunkLoader, shuffled batches", len(dataset), epoch)


@pytest.mark.parametrize("requests", [32, 64, 128])  # the first is its default
def test_tensorstore(benchmark, served, requests):
    """Its best case: whole arrays in one read each, with no shuffle and no batches."""
    tensorstore = pytest.importorskip("tensorstore")
    url, layout, _ = served
    context = tensorstore.Context({"http_request_concurrency": {"limit": requests}})
    specs = ({"driver": "zarr3", "kvstore": f"{url}/data/{name}/"} for name in CAMERAS)
    arrays = [tensorstore.open(spec, read=True, context=context).result() for spec in specs]

    def epoch():
        reads = [array.read() for array in arrays]
        return min(len(read.result()) for read in reads)

    measure(benchmark, layout, f"tensorstore, {requests} requests", arrays[0].shape[0], epoch)
