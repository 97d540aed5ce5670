import tempfile
from pathlib import Path

import pytest

from benchmarks.report import describe_machine


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="run the workloads at full size")
    parser.addoption("--stores", metavar="FOLDER", help="keep the large stores here, for reuse")


@pytest.fixture(scope="session")
def full_size(request):
    return request.config.getoption("--full-size")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["fastpipe"] = describe_machine()


@pytest.fixture(scope="session")
def store_folder(request):
    """Where the large stores go: a temporary folder, unless --stores names one to keep."""
    kept = request.config.getoption("--stores")
    if kept:
        Path(kept).mkdir(parents=True, exist_ok=True)
        yield Path(kept)
    else:
        with tempfile.TemporaryDirectory(prefix="fastpipe-benchmarks-") as folder:
            yield Path(folder)
