"""Every stage, behind one interface. Each sample carries its own number, as "number"."""

import warnings

import numpy as np
import pytest

from tests.datasets.stores import write_store
from tests.loaders.stages import STAGES, make_stage


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    made = {}

    def store(rows, chunk):
        if (rows, chunk) not in made:
            images = np.random.RandomState(0).randint(0, 256, (rows, 6, 6, 3)).astype("u1")
            arrays = {"image": images, "number": np.arange(rows)}
            made[rows, chunk] = write_store(tmp_path_factory.mktemp("store") / "s", arrays, chunk)
        return made[rows, chunk]

    return store


@pytest.fixture(params=STAGES)
def make(request, stores):
    def make(rows=150, chunk=4, batch_size=8, shuffle=True, **arguments):
        return make_stage(request.param, stores(rows, chunk), batch_size, shuffle, **arguments)

    with warnings.catch_warnings():
        # The stages are given very little memory.
        warnings.filterwarnings("ignore", ".*(too few to mix well|dataset jumps)")
        yield make
