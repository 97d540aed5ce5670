"""Counts a step's operations, and finds how much of it is arithmetic."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._autograd import DeviceType, _profiler_enabled
from torch.autograd import profiler

from fastpipe.diagnosis.measure.clock import Clock
from fastpipe.diagnosis.measure.measurements import Trace

# On a CPU, what an operation may cost beside its arithmetic: dispatch, checks and allocation.
_FIXED_COST = 10e-6
_OPERATION = re.compile(r"\w+::\w+")
_OPTIMIZER = re.compile(r"Optimizer\.step#(\w+)\.step")
_BACKWARD = "autograd::engine::evaluate_function"
_COMPILED = ("Torch-Compiled Region", "CompiledFunction")


@dataclass
class Event:
    name: str
    start: float
    end: float
    thread: int = 0
    on_gpu: bool = False
    is_label: bool = False  # a record_function range, which also spans the GPU's idle time


def trace(
    work: Callable[[], object], steps: int, clock: Clock, *, kernels: bool = True
) -> Trace | None:
    """Profile `work`, which takes `steps` steps. None if the user's own profiler is running."""
    if _profiler_enabled():
        work()  # the other ranks may be taking these steps
        return None
    cuda = kernels and clock.device.type == "cuda"
    # The profiler ends by waiting for the current GPU, which may be another rank's.
    with warnings.catch_warnings(), torch.cuda.device(clock.device) if cuda else nullcontext():
        warnings.filterwarnings("ignore", module=r"torch\.(autograd\.)?profiler")
        with profiler.profile(use_device="cuda" if cuda else None, use_kineto=True) as profile:
            seconds = clock.time(work)
    # The raw events: building the profiler's own tree takes far longer than the steps did.
    return summarise(events_of(profile.kineto_results.events()), seconds, steps, clock.device.type)


def events_of(raw: Sequence[Any]) -> list[Event]:
    origin = raw[0].start_ns() if raw else 0
    events = []
    for event in raw:
        start = (event.start_ns() - origin) * 1e-9
        end, on_gpu = start + event.duration_ns() * 1e-9, event.device_type() == DeviceType.CUDA
        events.append(Event(event.name(), start, end, event.start_thread_id(), on_gpu))
    on_host = {event.name for event in events if not event.on_gpu}
    for made, event in zip(events, raw, strict=True):
        if hasattr(event, "is_user_annotation"):
            made.is_label = made.on_gpu and event.is_user_annotation()
        else:  # in older PyTorch. The host's call of a compiled kernel has the kernel's name too.
            made.is_label = made.name in on_host and not made.name.startswith("triton")
    return events


def summarise(events: Sequence[Event], seconds: float, steps: int, device_type: str) -> Trace:
    host = [event for event in events if not event.on_gpu]
    names = {event.name for event in host}
    operation_names = set(filter(_OPERATION.fullmatch, names))
    outermost, arithmetic = _operations([event for event in host if event.name in operation_names])
    busy = arithmetic if device_type == "cpu" else None
    if kernels := [event for event in events if event.on_gpu and not event.is_label]:
        busy = _covered(kernels)
    backward_ends = [event.end for event in host if event.name.startswith(_BACKWARD)]
    updates = [event for event in host if event.name.startswith("Optimizer.step#")]
    for update in updates:  # leave out the forward and backward pass of a closure
        update.start = max([update.start, *(end for end in backward_ends if end < update.end)])
    match = _OPTIMIZER.match(updates[0].name) if updates else None
    in_updates = sum(any(it.start <= op.start < it.end for it in updates) for op in outermost)
    return Trace(
        seconds=seconds / steps,
        operations=len(outermost) / steps,
        busy=None if busy is None else busy / steps,
        compiled=any(name.startswith(_COMPILED) for name in names),
        optimizer=match[1] if match else None,
        optimizer_fused=any(re.match(r"aten::_fused_(ada|sgd)", name) for name in names),
        optimizer_operations=in_updates / steps,
        optimizer_seconds=_covered(updates) / steps,
    )


def _operations(events: list[Event]) -> tuple[list[Event], float]:
    """The top-level operations, and the self time of all operations less their fixed costs."""
    events = sorted(events, key=lambda event: (event.thread, event.start, -event.end))
    own = [event.end - event.start for event in events]
    outermost: list[Event] = []
    callers: list[int] = []
    for index, event in enumerate(events):
        while callers and (
            events[callers[-1]].end <= event.start or events[callers[-1]].thread != event.thread
        ):
            callers.pop()
        if callers:
            own[callers[-1]] -= event.end - event.start
        else:
            outermost.append(event)
        callers.append(index)
    return outermost, sum(max(0.0, seconds - _FIXED_COST) for seconds in own)


def _covered(events: Sequence[Event]) -> float:
    """The length of the union of the intervals: kernels on several streams overlap."""
    total, reached = 0.0, -float("inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(0.0, event.end - max(event.start, reached))
        reached = max(reached, event.end)
    return total
