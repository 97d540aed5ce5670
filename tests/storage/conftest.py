import pytest

from fastpipe.storage.stores import remote
from tests.storage.server import Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    (tmp_path / "served").mkdir()
    with Server(tmp_path / "served") as running:
        yield running
