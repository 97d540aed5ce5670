"""What the loader is measured against, besides the naive DataLoader."""

import json
import os
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import contender as contenders
from benchmarks.workload import seconds
from fastpipe import ChunkDataset, native
from fastpipe.formats.reading import Load, Reader, carry_out
from fastpipe.support.allocation import aligned_empty
from fastpipe.support.cpus import usable_cores

CAMERAS = ["cam0", "cam1", "cam2", "cam3"]
ROOT = Path(__file__).parents[1]
# `make bench` puts these here.
RELEASED = ROOT / ".tools/d702296"
INSITUBATCH_PYTHON = ROOT / ".tools/insitubatch/bin/python"


class Floor:
    """The native core alone: each chunk is read and decoded once, into a thread's hot buffer."""

    def __init__(self, store, keys=CAMERAS):
        assert native.core is not None, native.decoding_path()
        dataset = ChunkDataset(store, keys)
        self.samples, self._jobs = len(dataset), []
        self.files = [f for key in keys for f in Path(store, "data", key).rglob("*") if f.is_file()]
        for column in dataset.table.columns.values():
            (array,), reader = column.arrays, Reader(column.arrays, column.dtype)
            runs = np.array(
                [[0, n, 0, len(array.rows_of(n)), 0, 0] for n in range(array.band_count)]
            )
            self._jobs += [(reader, part) for part in np.array_split(runs, min(len(runs), 32))]
        self._band = (array.band_rows, *column.row_shape)

    def __call__(self):
        jobs, threads = deque(self._jobs), usable_cores()
        with ThreadPoolExecutor(threads) as pool:
            for result in [pool.submit(self._drain, jobs) for _ in range(threads)]:
                result.result()

    def rate(self):
        return self.samples / seconds(self)

    def _drain(self, jobs):
        hot = aligned_empty(self._band, np.dtype(np.uint8))
        while True:
            try:
                reader, table = jobs.popleft()
            except IndexError:
                return
            carry_out([], [Load(reader, table, hot)], bytearray(1))


@contextmanager
def in_this_process(name, settings):
    """As `contender`, for this checkout's loaders, which have no threads between epochs."""
    with closing(getattr(contenders, name)(**settings)) as rates:
        yield partial(next, rates)


@contextmanager
def contender(name, settings, python=sys.executable, package=ROOT):
    """Gives a function that has it load for a while, and returns its rate."""
    command = [python, Path(__file__).with_name("contender.py"), name, json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(package)}, **pipes) as it:

        def rate():
            print(file=it.stdin, flush=True)
            return float(it.stdout.readline())

        try:
            yield rate
        finally:
            it.kill()  # a DataLoader's forked workers may hold its input open
