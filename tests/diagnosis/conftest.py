import pytest

from fastpipe.diagnosis.measure.clock import Clock


@pytest.fixture
def never_short_of_time(monkeypatch):
    """Experiments that a slow machine would skip are run all the same."""
    monkeypatch.setattr(Clock, "has_left", lambda clock, seconds: True)
