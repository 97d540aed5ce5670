"""Importing.

The package's parts load on first use. Bytecode is cached, as it is after an install.
"""

import os
import subprocess
import sys

import pytest

from benchmarks.workload import record

IMPORT = """
import time, torch
began = time.perf_counter()
{}
print(time.perf_counter() - began)
"""


@pytest.mark.parametrize(
    "line", ["import fastpipe", "from fastpipe import GPUPrefetcher, ChunkLoader"]
)
def test_import_time(benchmark, line, tmp_path):
    times, command = [], [sys.executable, "-c", IMPORT.format(line)]
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def run():
        times.append(float(subprocess.check_output(command, env=cached)))

    benchmark.pedantic(run, rounds=3, warmup_rounds=1)
    columns = {"Added": f"{1e3 * sorted(times[1:])[1]:.0f} ms"}
    record(benchmark, "Importing, after torch", line, columns=columns, timed=False)
