import gc
import math
import os
import re
import shutil
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastpipe.engine import gather, workers
from fastpipe.formats import StoredArray, reading
from fastpipe.formats.cache import CACHE
from fastpipe.stores.remote import store as remote
from fastpipe.support import allocation as scratch
from tests.stores.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

OUTSIDE_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
MEMORY_DISK = "/dev/shm"


@pytest.fixture(scope="session")
def outside_data():
    """Stores written by other projects, kept beside the checkout and read in place."""
    if not OUTSIDE_DATA.is_dir():
        pytest.skip("the outside test data (../shared/data) is absent")
    return OUTSIDE_DATA


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads wait for each other far longer than a tiny step takes."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """Loaders draw their seeds from torch."""
    torch.default_generator.manual_seed(0)


@pytest.fixture
def decoded(monkeypatch):
    """Counts each decoding, by (array, band)."""
    counts, lock, inside = Counter(), threading.Lock(), threading.local()

    def counting(takes, loads, *rest):
        with lock:
            for load in loads:
                bands = load.runs[reading.band_cuts(load.runs)[:-1], :2].tolist()
                counts.update((load.reader.arrays[at].name, band) for at, band in bands)
        inside.job = True
        try:
            reading.carry_out(takes, loads, *rest)
        finally:
            inside.job = False

    def counting_one(array, band, *rest, new_band=StoredArray.new_band):
        with lock:
            counts[array.name, band] += not getattr(inside, "job", False)
        return new_band(array, band, *rest)

    CACHE.clear()
    monkeypatch.setattr(workers, "carry_out", counting)
    monkeypatch.setattr(gather, "carry_out", counting)
    monkeypatch.setattr(StoredArray, "new_band", counting_one)
    return counts


@pytest.fixture
def traceable(monkeypatch):
    """Makes caches and batches of numpy's memory, since tracemalloc sees no other."""
    monkeypatch.setattr(scratch, "_SMALLEST_MAPPED", math.inf)


@pytest.fixture
def server(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    (tmp_path / "served").mkdir()
    with Server(tmp_path / "served") as running:
        yield running


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Or every collection of garbage would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """The tests' many small files are slow to write to a disk, and slower to delete from it."""
    is_there = sys.platform == "linux" and os.access(MEMORY_DISK, os.W_OK)
    has_room = is_there and shutil.disk_usage(MEMORY_DISK).free > 6 * 2**30
    if has_room and not config.option.basetemp:
        config.option.basetemp = folder = tempfile.mkdtemp(prefix="pytest-", dir=MEMORY_DISK)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing makes millions of objects, and little garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if re.search(r"\bfork\b", item.name) and not hasattr(os, "fork"):  # among its parameters
        pytest.skip("needs fork")
