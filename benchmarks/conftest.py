import pytest


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="run the workloads at full size")


@pytest.fixture(scope="session")
def full_size(request):
    return request.config.getoption("--full-size")
