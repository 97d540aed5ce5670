"""Remote stores.

The servers are on loopback, and share the machine's cores. Ours reads a shuffled first epoch in
batches. tensorstore has its best case, which is whole arrays in one read each.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from statistics import median

import pytest

from benchmarks.workload import in_alternate_rounds, record
from fastpipe import ChunkDataset, ChunkLoader
from fastpipe.reference import make_robot_store
from tests.formats.helpers import open_array, values, write_v2
from tests.stores import server

DELAY_SECONDS = 0.05
REQUESTS = 128
CAMERAS = [f"cam{number}" for number in range(4)]
LAYOUTS = {  # each with its frames
    "4 frames a chunk": (1600, {"chunk_frames": 4}),
    "40 frames a chunk": (3200, {"chunk_frames": 40}),
    "shards of 400, inner chunks of 4": (1600, {"chunk_frames": 4, "shard_frames": 400}),
}
LEVEL = 0.95  # rounds differ by about this much
S3_CHUNKS, S3_CHUNK_BYTES, S3_MOST_SECONDS = 512, 2**14, 0.6e-3


def serve(root, delay):
    command = [sys.executable, server.__file__, root, str(delay)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.fixture(params=LAYOUTS)
def served(request, tmp_path, full_size):
    frames, layout = LAYOUTS[request.param]
    make_robot_store(
        tmp_path / "robot", frames * (5 if full_size else 1), zarr_format=3, codec="zstd", **layout
    )
    with serve(tmp_path, DELAY_SECONDS) as child:
        yield f"{child.stdout.readline().strip()}/robot", request.param
    shutil.rmtree(tmp_path)


def test_against_tensorstore(benchmark, served):
    """tensorstore has its best case: whole arrays in one read each, unshuffled and unbatched."""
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
    (ratio,) = in_alternate_rounds(benchmark, first_epoch, rivals, rounds=3).values()
    record(benchmark, "50 ms added to each request, zstd", layout, len(dataset))
    assert ratio >= LEVEL


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """In the S3 server of .ci/with-s3, or else in a web server: a GET is the same to the client."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    name, endpoint = f"bench-{uuid.uuid4().hex}", os.environ.get("FASTPIPE_TEST_S3")
    write_v2(tmp_path / name / "x", values((S3_CHUNKS, S3_CHUNK_BYTES)), (1, S3_CHUNK_BYTES))
    with serve(tmp_path, 0) as child:
        options = {
            "endpoint_url": endpoint or child.stdout.readline().strip(),
            "key": "dummy-key-id",
            "secret": "dummy-secret",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        system = pytest.importorskip("s3fs").S3FileSystem(**options)
        if endpoint:
            system.mkdir(name)
            system.put(f"{tmp_path / name}/", f"{name}/", recursive=True)
        yield name, options, system, "SeaweedFS" if endpoint else "a web server"


def test_cpu_for_an_s3_request(benchmark, bucket):
    """All of this process's CPU time, with one signed request for each call of `fetch`."""
    name, options, system, label = bucket
    array, costs = open_array(f"s3://{name}/x", **options), []

    def fetch_all():
        room, futures, start = threading.Semaphore(REQUESTS), [], time.process_time()
        for band in range(S3_CHUNKS):
            room.acquire()
            futures.append(array.fetch([band]))
            futures[-1].add_done_callback(lambda _: room.release())
        assert all(future.result()[0] for future in futures)
        costs.append((time.process_time() - start) / S3_CHUNKS)

    benchmark.pedantic(fetch_all, rounds=5, warmup_rounds=1)
    paths = [f"{name}/x/{band}.0" for band in range(S3_CHUNKS)]
    system.cat_file(paths[0], start=0, end=1)
    start = time.process_time()
    found = system.cat_ranges(paths, 0, S3_CHUNK_BYTES, batch_size=REQUESTS)
    theirs, ours = (time.process_time() - start) / S3_CHUNKS, median(costs[1:])
    assert all(len(data) == S3_CHUNK_BYTES for data in found)
    columns = {"CPU a request": f"{ours * 1e3:.2f} ms", "With s3fs": f"{theirs * 1e3:.2f} ms"}
    record(benchmark, "S3 requests of 16 KiB on loopback", label, columns=columns, timed=False)
    assert ours < S3_MOST_SECONDS
