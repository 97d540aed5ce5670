import pytest

from benchmarks.report import describe_machine


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="run the workloads at full size")


@pytest.fixture(scope="session")
def full_size(request):
    return request.config.getoption("--full-size")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["fastpipe"] = describe_machine()
