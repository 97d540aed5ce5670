"""What the loader is measured against, besides the naive DataLoader."""

import json
import os
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.workload import seconds
from fastpipe import ZarrDataset, native
from fastpipe.engine.caches import load_table
from fastpipe.engine.groups import one_group_per_column
from fastpipe.support.allocation import aligned_empty
from fastpipe.support.cpus import usable_cores

CAMERAS = ["cam0", "cam1", "cam2", "cam3"]
ROOT = Path(__file__).parents[1]
# `make bench` puts these here.
RELEASED = ROOT / ".tools/released"
INSITUBATCH_PYTHON = ROOT / ".tools/insitubatch/bin/python"


class Floor:
    """The native core alone: each chunk is read and decoded once, into a thread's hot buffer."""

    def __init__(self, store, keys=CAMERAS):
        assert native.core is not None, native.decoding_path()
        dataset = ZarrDataset(store, keys)
        self.samples, self._jobs = len(dataset), []
        self.files = [f for key in keys for f in Path(store, "data", key).rglob("*") if f.is_file()]
        for group in one_group_per_column(dataset.fields, dataset.index):
            bands = np.arange(group.grid.band_count)
            table, reader = load_table(group, bands, 0 * bands), native.ColumnReader(*group.columns)
            self._jobs += [(reader, part) for part in np.array_split(table, min(len(table), 32))]
        self._band = (group.grid.longest_band, *reader.column.row_shape)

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
            native.carry_out([], [native.Load(reader, table, hot, len(hot))], bytearray(1))


@contextmanager
def contender(name, settings, python=sys.executable, package=ROOT):
    """Gives a function that has it load for a while, and returns its rate."""
    command = [python, Path(__file__).with_name("contender.py"), name, json.dumps(settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(package)}, **pipes) as it:

        def rate():
            print(file=it.stdin, flush=True)
            return float(it.stdout.readline())

        yield rate
