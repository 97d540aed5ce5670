"""Each rank's share of a machine of 64 cores and 8 GPUs."""

import os

import pytest
import torch

from fastpipe.support import cgroups, cpus

SRUN = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(own=64, parents=64, **variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        monkeypatch.setattr(os, "getppid", lambda: 1)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: range(parents if pid else own), raising=False
        )
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
        monkeypatch.setattr(cgroups, "_OWN_CGROUPS", tmp_path / "own")

    return set_up


@pytest.mark.parametrize(
    ("own", "parents", "variables", "expected"),
    [
        (64, 64, {"LOCAL_RANK": 0, "WORLD_SIZE": 4}, 16),  # Lightning
        (64, 64, {"LOCAL_RANK": 3, "WORLD_SIZE": 32}, 8),
        (16, 64, {"LOCAL_RANK": 0, "WORLD_SIZE": 4}, 4),
        (32, 64, {"LOCAL_WORLD_SIZE": 8}, 8),  # torchrun --numa-binding node
        (8, 64, {"LOCAL_WORLD_SIZE": 8}, 8),  # exclusive
        (8, 8, {"LOCAL_WORLD_SIZE": 4}, 2),
        (8, 64, {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 8),
        (32, 64, {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 8),
        (64, 64, {**SRUN, "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 1}, 8),
        (64, 64, {**SRUN, "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 2}, 16),
        (16, 64, {**SRUN, "SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_CPUS_ON_NODE": 16}, 4),
        (24, 64, {**SRUN, "SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_CPUS_PER_TASK": 6}, 6),
        (32, 64, {**SRUN, "SLURM_STEP_TASKS_PER_NODE": 1, "LOCAL_RANK": 0, "WORLD_SIZE": 4}, 8),
        (32, 64, {"SLURM_JOB_ID": 1, "SLURM_NTASKS_PER_NODE": 4}, 32),  # no srun
    ],
)
def test_launchers(machine, own, parents, variables, expected):
    machine(own, parents, **variables)
    assert cpus.usable_cores() == expected


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/pods/a/b", {"pods/a/b/cpu.max": "max 100000", "pods/a/cpu.max": "300000 100000"}),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_quota_with_no_namespace(machine, tmp_path, own, files):
    machine()
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpus.usable_cores() == 3
