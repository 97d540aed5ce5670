import pytest

from fastpipe.reference import make_robot_store


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def small_chunks(monkeypatch):
    """Many chunks and rounds of writing, whose edges do not coincide."""
    monkeypatch.setattr("fastpipe.convert.columns.CHUNK_BYTES", 800)
    monkeypatch.setattr("fastpipe.convert.writer._ROUND_BYTES", 1800)


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    path = tmp_path_factory.mktemp("robot") / "robot.zarr"
    return make_robot_store(path, 60, image_size=8, episode_frames=12, chunk_frames=25)
