import pytest

pytest.importorskip("h5py")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "données.h5"
