"""Diagnosis.

Each loop has one planted bottleneck. The gain is what a loader that costs nothing would bring. It
is measured by plain training with the loader, between two runs on a list of ready batches.
"""

import time
from itertools import chain, cycle, islice, repeat
from statistics import median

import pytest

import fastpipe
from benchmarks.planted_loops import VERDICTS
from benchmarks.workload import drain, record

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
WORKER_TURN = 4  # every planted loader's workers deliver a whole number of times in 4 batches


def seconds_per_step(batches, step, seconds):
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for batch in islice(batches, WORKER_TURN):
            step(batch)
        steps += WORKER_TURN
    return (time.perf_counter() - start) / steps


def gain_without_loader(loop, seconds):
    """Plain training with the loader, between two runs on a list. Shares no code with diagnose."""
    step = getattr(loop.step, "plain_step", loop.step)
    ready = cycle(list(islice(loop.loader, WORKER_TURN)))
    seconds_per_step(ready, step, seconds / 20)
    before = seconds_per_step(ready, step, seconds / 4)
    epochs = chain.from_iterable(repeat(loop.loader))
    seconds_per_step(epochs, step, seconds / 10)
    real = seconds_per_step(epochs, step, seconds / 2)
    del epochs
    return real / ((before + seconds_per_step(ready, step, seconds / 4)) / 2)


@pytest.fixture(scope="module")
def tally():
    """The target for verdicts is over all loops and runs, so it is checked after the last."""
    right = []
    yield right
    assert sum(right) >= 0.95 * len(right), f"{sum(right)} of {len(right)} verdicts were right"


@pytest.mark.parametrize("plant", VERDICTS, ids=lambda plant: plant.__name__)
def test_planted_bottleneck(benchmark, plant, tmp_path, full_size, tally):
    rounds, seconds = (5, 10) if full_size else (1, 3)
    loop = plant(tmp_path)
    reports, measured = [], []

    def diagnose():
        options = {"seconds": seconds, "log": None, **loop.arguments}
        reports.append(fastpipe.diagnose(loop.loader, loop.step, **options))

    def measure_gain():
        measured.append(gain_without_loader(loop, seconds * 0.65))

    benchmark.group = f"diagnose(seconds={seconds}) on planted bottlenecks"
    benchmark.pedantic(diagnose, teardown=measure_gain, rounds=rounds)
    predicted = [report.parts["loader"].gain for report in reports]
    verdicts = [report.verdict for report in reports]
    tally += [verdict == VERDICTS[plant] for verdict in verdicts]
    benchmark.extra_info["timed"] = False
    benchmark.extra_info["label"] = plant.__name__.replace("_", " ")
    benchmark.extra_info["columns"] = {
        "Planted": VERDICTS[plant],
        "Verdicts": " ".join(verdicts),
        "Predicted gain": " ".join(f"{gain:.2f}" for gain in predicted),
        "Measured gain": " ".join(f"{gain:.2f}" for gain in measured),
    }
    assert median(predicted) == pytest.approx(median(measured), rel=0.2)


def test_watch(benchmark):
    loader = fastpipe.watch([None] * 20_000, log=None)
    benchmark.pedantic(drain, (loader,), rounds=10)
    per_batch = benchmark.stats.stats.median / len(loader)
    columns = {"Per batch": f"{per_batch * 1e6:.2f} µs"}
    record(benchmark, "The cost of watch", "a list of batches", columns=columns, timed=False)
    assert per_batch < 20e-6
