import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastpipe.support import cgroups, cpus
from fastpipe.support.sizes import parse_size, size_argument
from tests.processes import run_fresh

ROOT = Path(__file__).parents[2]

SETTINGS = """
import gc, logging, multiprocessing, os, random, signal, sys, threading, warnings
import numcodecs, numpy, torch  # numcodecs sets a warning filter of its own

def settings():
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(),
        numpy.geterr(), dict(os.environ), list(warnings.filters), logging.root.handlers[:],
        multiprocessing.get_start_method(allow_none=True), signal.getsignal(signal.SIGINT),
        sys.getswitchinterval(), gc.get_threshold(), threading.active_count(),
    )

before, modules = settings(), set(sys.modules)
import fastpipe
assert set(sys.modules) - modules == {"fastpipe"}
from fastpipe import GPUPrefetcher, MultiCameraPipeline, PreloadedLoader, ChunkLoader, diagnose
heavy = {"zarr", "nvidia.dali", "PIL", "fsspec", "fastpipe.reference"}
assert not heavy & (set(sys.modules) - modules)
assert settings() == before
"""


def run_python(*arguments, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    ended = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, timeout=300
    )
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout.decode()


def test_importing_loads_nothing_heavy_and_changes_no_setting(tmp_path):
    assert run_python("-c", SETTINGS, folder=tmp_path) == ""


def test_a_machine_without_posix_calls_or_extras(tmp_path):
    [code], [output] = run_fresh(Path(__file__).with_name("bare_machine.py"), folder=tmp_path)
    assert code == 0 and "all done" in output


@pytest.mark.parametrize(
    ("allowed", "files", "ranks", "expected"),
    [
        (64, {}, None, 64),
        (12, {"cpu.max": "max 100000"}, None, 12),
        (64, {"cpu.max": "250000 100000"}, None, 3),
        (64, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, None, 4),
        (64, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "8", 8),
        (64, {"cpu.max": "1600000 100000"}, "8", 2),
        (8, {}, "4", 2),
        (2, {}, "128", 1),
    ],
)
def test_threads_respect_affinity_quotas_and_ranks(
    monkeypatch, tmp_path, allowed, files, ranks, expected
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert cpus.usable_cores() == expected


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("512MiB", 2**29),
        (" 1.5 gb", 1_500_000_000),
        ("2G", 2 * 10**9),
        ("77", 77),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes(size, count):
    assert parse_size(size, "memory") == count
    assert count <= parse_size(size_argument(count), "memory") <= 1.13 * count + 1024
