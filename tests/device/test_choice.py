import threading
from contextlib import contextmanager

import pytest
import torch

from fastpipe import DataLoader
from fastpipe.device import resolve_device


@pytest.fixture
def four_gpus(monkeypatch):
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    def with_tensors_on(in_use, current=0):
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: 512 * (gpu in in_use))

    return with_tensors_on


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
@pytest.mark.parametrize(
    ("asked", "current", "rank", "in_use", "expected"),
    [
        (None, 0, None, [], 0),
        (None, 0, None, [1], 0),
        (None, 0, 2, [], 2),
        ("cuda", 0, 2, [], 2),
        (None, 0, 5, [], 1),
        (None, 3, 2, [], 3),
        (None, 0, 2, [0], 0),
        (None, 0, 2, [0, 2], 2),
        (None, 0, 0, [3], 3),
        (None, 0, 1, [2, 3], 2),
        (1, 0, 2, [], 1),
    ],
)
def test_ranks_do_not_pile_onto_gpu_0(
    four_gpus, monkeypatch, launcher, asked, current, rank, in_use, expected
):
    four_gpus(in_use, current)
    monkeypatch.setenv("LOCAL_RANK", str(rank) if launcher == "torchrun" else "")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: rank is not None)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank if launcher == "spawn" else 7)
    assert resolve_device(asked) == torch.device("cuda", expected)


@pytest.mark.parametrize("threads", [0, 2])
def test_a_rank_pins_on_its_own_gpu(four_gpus, monkeypatch, threads):
    four_gpus([])
    monkeypatch.setenv("LOCAL_RANK", "2")
    current = threading.local()

    @contextmanager
    def on(device):
        current.gpu = device.index
        yield
        del current.gpu

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: getattr(current, "gpu", 0))
    assert list(DataLoader([5, 6], pin_memory=True, threads=threads)) == [2, 2]
