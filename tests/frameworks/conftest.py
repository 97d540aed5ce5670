import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.datasets.stores import write_store

ROOT = Path(__file__).parents[2]
# Ray looks for a cloud's metadata service, and for the address that leads to the internet.
LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in a network of its own, and gives its output."""
    if subprocess.run("unshare -rn true", shell=True).returncode:
        pytest.skip("needs unshare, for a network that has only loopback")
    settings = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    }

    def run(*arguments):
        command = ["unshare", "-rn", sys.executable, "-c", LOOPBACK_UP, *arguments]
        env = os.environ | settings
        done = subprocess.run(
            command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, timeout=400
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


@pytest.fixture
def store(tmp_path):
    images = np.random.RandomState(0).randint(0, 256, (75, 6, 6, 3)).astype("u1")
    return write_store(tmp_path / "store", {"image": images, "number": np.arange(75)}, 4)
