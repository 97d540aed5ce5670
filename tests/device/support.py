import threading
import time
from contextlib import contextmanager
from unittest import mock

from fastpipe.device import streams


@contextmanager
def installed(simulated):
    """Make every device the simulated one."""
    with mock.patch.object(streams, "streams_for", lambda device: simulated):
        yield simulated


def background_threads():
    return [thread for thread in threading.enumerate() if thread.name == "fastpipe-ahead"]


def eventually(condition):
    """Wait for another thread. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return bool(condition())
