"""Larger batches, times by module, synchronisations and a profile of the replayed step.

Measuring these slows the step, so they come after the timed loops.
"""

import math
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import nn

from fastpipe.device.memory import free_memory
from fastpipe.diagnosis.measure.clock import Clock
from fastpipe.diagnosis.measure.environment import AutocastListener
from fastpipe.diagnosis.measure.experiments import BLOCK, Experiments, brief
from fastpipe.diagnosis.measure.measurements import LargerBatch, Measurements, Timing
from fastpipe.diagnosis.measure.modules import time_modules
from fastpipe.diagnosis.measure.replay import MOST_BYTES, Replay, Step, bytes_of, repeated
from fastpipe.diagnosis.measure.synchronisations import find_synchronisations
from fastpipe.diagnosis.measure.tracing import trace

_FACTORS = (2, 4)
_MOST_STEPS = 16


def add_step_details(
    measured: Measurements,
    experiments: Experiments,
    step: Step,
    model: nn.Module | None,
    clock: Clock,
    notes: list[str],
) -> Measurements:
    replay = experiments.replay

    def batches(share: float, source: Replay = replay) -> list[Any]:
        count = source.steps_in(share * clock.budget, measured.step.seconds, _MOST_STEPS)
        return source.prepare(int(-clock.reduce_max(-count)[0]))  # the fewest over the ranks

    compiled = _is_compiled(replay, clock)
    if compiled:
        notes.append("Larger batches were not tried, since they would make the step compile again.")
    elif clock.shared:
        notes.append(
            "Larger batches were not tried, since a rank that ran out of memory would leave the "
            "others waiting."
        )
    else:
        measured = _larger(measured, replay, step, clock, notes)
        if clock.device.type == "cuda":
            with torch.cuda.device(clock.device):
                torch.cuda.empty_cache()  # training has no use for the larger blocks
    clock.say("timing the parts of the step")
    if (eager := _forced_eager() if compiled else nullcontext()) is None:
        notes.append("Modules and synchronisations of compiled code need PyTorch 2.6 or later.")
    else:
        try:
            with eager:
                # On host batches, since reading one before its copy does not wait for the GPU.
                measured = _listen(measured, replay, batches(BLOCK / 2, experiments.on_host), clock)
                if model is not None:
                    modules = time_modules(model, step, batches(BLOCK / 2), clock)
                    measured = replace(measured, modules=modules)
                else:
                    notes.append("The parts of the model were not timed: pass model= for that.")
        except torch.cuda.OutOfMemoryError as error:  # uncompiled, a step may need more
            if clock.shared:
                raise
            notes.append(f"The step was not looked at more closely, since it raised {brief(error)}")
    # Last, since the profiler's overhead can linger.
    clock.say("profiling the step")
    last = batches(BLOCK)
    traced = trace(lambda: replay.feed(last), len(last), clock)
    if traced is None:
        notes.append("Another profiler is running, so the step was not profiled.")
    else:
        notes += lingering_profiler(clock.device)
    return replace(measured, trace=traced)


def lingering_profiler(device: torch.device) -> list[str]:
    """We leave CUPTI's teardown to the user, since it has crashed programs with CUDA graphs."""
    if device.type != "cuda" or os.environ.get("TEARDOWN_CUPTI") == "1":
        return []
    return [
        "NVIDIA's profiling library, CUPTI, may stay attached to this process and slow its later "
        "steps. Do the real training in a new process, or set TEARDOWN_CUPTI=1 if you use no "
        "CUDA graphs."
    ]


def _listen(
    measured: Measurements, replay: Replay, batches: list[Any], clock: Clock
) -> Measurements:
    with AutocastListener(clock.device) as autocast:
        calls = find_synchronisations(lambda: replay.feed(batches), len(batches), clock.device)
    setup = replace(measured.setup, flags={**measured.setup.flags, "autocast": autocast.dtype})
    return replace(measured, synchronisations=calls, setup=setup)


def _is_compiled(replay: Replay, clock: Clock) -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    if not clock.reduce_max(bool(dynamo and dynamo.counters["stats"]["unique_graphs"]))[0]:
        return False
    traced = trace(lambda: replay.run(1), 1, clock, kernels=False)
    return bool(clock.reduce_max(traced is None or traced.compiled)[0])


def _forced_eager() -> AbstractContextManager[object] | None:
    """Our hooks would make compiled code compile again, or fall back to eager for good."""
    set_stance = getattr(torch.compiler, "set_stance", None)
    return set_stance("force_eager") if set_stance else None


def _larger(
    measured: Measurements, replay: Replay, step: Step, clock: Clock, notes: list[str]
) -> Measurements:
    size, batch = measured.batch_size, replay.batches[0]
    if not size:
        notes.append("Larger batches were not tried, since the size of a batch is not clear.")
        return measured
    for factor in _FACTORS:
        clock.reduce_max()
        needed = (3 * factor + 4) * measured.step.seconds
        skipped = f"A batch of {size * factor} was not tried"
        if not clock.has_left(needed):
            # The timed loops leave about a fifth of the time.
            enough = math.ceil(max(5 * needed, 2 * clock.budget))
            notes.append(f"{skipped}, for lack of time. seconds={enough} should leave enough.")
            break
        if not _fits(factor * bytes_of(batch), factor, clock.device):
            notes.append(f"{skipped}, since it might not fit in memory.")
            break
        if (larger := repeated(batch, size, factor)) is None:
            notes.append(f"{skipped}, since not all of a batch has a row for each sample.")
            break
        clock.say(f"trying a batch of {size * factor}")
        run = Replay(step, [larger], clock).run
        try:
            run(1)
            blocks = [clock.block(run, BLOCK * clock.budget / 2) for _ in range(2)]
        except Exception as error:
            notes.append(f"On a batch of {size * factor}, the step raised {brief(error)}")
            return replace(measured, larger_batch_failed=True)
        timed = LargerBatch(factor, Timing.of_blocks([block[:2] for block in blocks]))
        measured = replace(measured, larger_batches=[*measured.larger_batches, timed])
    return measured


def _fits(batch_bytes: int, factor: int, device: torch.device) -> bool:
    """Running out of GPU memory only raises. Running out of RAM kills, so that needs a margin."""
    if batch_bytes > 4 * MOST_BYTES:
        return False
    if device.type == "cuda":
        return True
    return bool(2 * factor * psutil.Process().memory_info().rss < free_memory(device))
