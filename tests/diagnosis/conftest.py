import pytest
import torch

from fastpipe.diagnosis.clock import Clock


@pytest.fixture
def never_short_of_time(monkeypatch):
    """Experiments that a slow machine would skip are run all the same."""
    monkeypatch.setattr(Clock, "has_left", lambda clock, seconds: True)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make a tiny step take very long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
