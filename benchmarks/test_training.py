"""Training the reference policy.

The full-size policy takes real steps on an unshuffled store. Each rung keeps the changes marked
"+" above it; bf16 and compiling are tried by themselves. Caching and compiling are not timed. On a
CPU the step is the limit, so the loader hardly shows, and bf16 is emulated unless the CPU has it.
"""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from benchmarks.workload import FULL_FRAMES, race, robot_store, seconds
from fastpipe.device import resolve_device
from fastpipe.selfcheck.workloads.ladder import Rung, training

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

DEVICE = resolve_device()
ON_CUDA = DEVICE.type == "cuda"
FRAMES, STEPS, LARGER_BATCH = (1000, 50, 64) if ON_CUDA else (100, 1, 8)
CHANGES = {
    "+ ChunkLoader and GPUPrefetcher": {"loader": "chunks", "prefetch": True},
    "+ fused AdamW": {"fused": True},
    "with bf16": {"bf16": True},
    "with torch.compile": {"compile": True},
    f"+ batch {LARGER_BATCH}": {"batch_size": LARGER_BATCH},
    "+ frozen encoder": {"frozen": True},
    "+ cached features": {"cached": True},
}


def rungs():
    kept = Rung(bf16=False)
    yield kept
    for label, change in CHANGES.items():
        yield (rung := replace(kept, label=label, **change))
        kept = rung if label.startswith("+") else kept


def test_ladder(benchmark, store_folder, full_size):
    store = robot_store(store_folder, "lz4-40", FULL_FRAMES if full_size else FRAMES)
    with ExitStack() as stack:
        contenders, rounds = {}, {}
        for rung in rungs():
            run = stack.enter_context(training(rung, store, DEVICE, STEPS))
            contenders[rung.label] = lambda run=run, n=STEPS * rung.batch_size: n / seconds(run)
            rounds[rung.label] = 1 if rung.bf16 and not ON_CUDA else 7
        race(benchmark, f"The DiT policy, on {DEVICE.type}", contenders, rounds, CHANGES)
