import threading
from collections import Counter

import pytest

from fastpipe.engine.loads import Job


@pytest.fixture
def decoded(monkeypatch):
    """Counts each decoding, by (array, band)."""
    counts, lock, decode = Counter(), threading.Lock(), Job.decode

    def counting(job, fetched):
        with lock:
            counts.update((load.array.name, load.band) for load in job.loads)
        decode(job, fetched)

    monkeypatch.setattr(Job, "decode", counting)
    return counts
