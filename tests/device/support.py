import threading
import time
from contextlib import contextmanager
from unittest import mock

import torch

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


def assert_same(found, expected):
    """The same containers, dtypes and values. A column of text may be a list or a tuple."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected) or isinstance(expected[0], str | bytes)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    else:
        assert found == expected
