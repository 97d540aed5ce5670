"""Training the reference policy.

The full-size policy takes real steps on an unshuffled store, and each rung keeps the changes above
it. Preloading, caching and compiling are not timed. On a CPU the step is the limit, so the loaders
differ by less than the machine's drift, and the rungs that compile need `--full-size`.
"""

from dataclasses import replace
from operator import attrgetter

import pytest

from benchmarks.workload import FULL_FRAMES, record, robot_store
from fastpipe.device import resolve_device
from fastpipe.selfcheck.workloads.ladder import Rung, ladder, training

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

DEVICE = resolve_device()
ON_CUDA = DEVICE.type == "cuda"
FRAMES = 1000 if ON_CUDA else 100


def changes_learning(rung):
    changes = {"batch size": rung.batch_size != Rung.batch_size, "frozen encoder": rung.frozen}
    return ", ".join(name for name, applies in changes.items() if applies) or "no"


def ladder_at_the_first_batch_size():
    first, *_, fused, frozen, cached, compiled = ladder(Rung.batch_size)
    label = "PreloadedLoader, MultiCameraPipeline, fused AdamW"
    return [first, replace(fused, label=label), frozen, cached, compiled]


@pytest.fixture
def climb(benchmark, store_folder, full_size):
    def run(group, rung):
        if rung.compile and not (ON_CUDA or full_size):
            pytest.skip("compiling takes minutes on a CPU: pass --full-size")
        store = robot_store(store_folder, "lz4-40", FULL_FRAMES if full_size else FRAMES)
        steps, rounds = 50 if ON_CUDA else 1, 7 if ON_CUDA or full_size else 3
        with training(rung, store, DEVICE, steps) as take_steps:
            samples = benchmark.pedantic(take_steps, rounds=rounds, warmup_rounds=1)
        columns = {"Changes what is learned": changes_learning(rung)}
        record(benchmark, f"Training the DiT policy: {group}", rung.label, samples, columns=columns)

    return run


@pytest.mark.parametrize("rung", ladder(64 if ON_CUDA else 8), ids=attrgetter("label"))
def test_ladder(climb, rung):
    climb("the ladder", rung)


@pytest.mark.parametrize("rung", ladder_at_the_first_batch_size(), ids=attrgetter("label"))
def test_equal_batch_size(climb, rung):
    climb("at batch 2 throughout", rung)
