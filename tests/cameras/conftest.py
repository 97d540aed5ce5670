import os

import pytest


@pytest.fixture(scope="session")
def dali():
    try:
        import nvidia.dali
    except ImportError as error:
        if os.environ.get("FASTPIPE_REQUIRE_DALI") == "1":
            pytest.fail(f"FASTPIPE_REQUIRE_DALI=1, but DALI did not import: {error}")
        pytest.skip('needs NVIDIA DALI (Linux only): pip install ".[dali-cuda12]"')
    return nvidia.dali


@pytest.fixture(params=["torch", "dali"])
def backend(request):
    if request.param == "dali":
        request.getfixturevalue("dali")
    return request.param
