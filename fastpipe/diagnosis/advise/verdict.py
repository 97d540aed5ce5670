"""From measurements to a verdict. Nothing here looks at a clock."""

import math
from dataclasses import dataclass

from fastpipe.diagnosis.measure.measurements import Measurements, Timing

MOST_GAIN = 100.0  # a part that is the whole loop has no finite gain
# How far the profiler may misplace the line between launch and compute, as a share of the step.
_SPLIT_NOISE = 0.08
# Overhead beyond this much per operation is some other work: numpy, I/O, waiting.
MOST_OVERHEAD_PER_OPERATION = 100e-6
_FEWEST_STEPS = 2

_REASONS = {
    "loader": "The loop spends its time waiting for the loader, or sharing the CPU with it.",
    "copy": "The loop spends its time copying batches to the device.",
    "launch": "The GPU does each operation faster than Python can start the next, and waits.",
    "compute": "The step's arithmetic takes the time.",
}
_CPU_LAUNCH = "Starting each of many small operations takes longer than their arithmetic."


@dataclass(frozen=True)
class Part:
    """A share of the real loop's time, and the speed-up if it cost nothing."""

    name: str
    seconds: float
    noise: float
    share: float
    gain: float


@dataclass(frozen=True)
class Judgement:
    verdict: str
    reason: str
    parts: dict[str, Part]


def judge(measured: Measurements) -> Judgement:
    """The largest part is the verdict, unless the measurements cannot tell."""
    parts = _divide(measured)
    first, second = sorted(parts.values(), key=lambda part: -part.seconds)[:2]
    if doubt := _doubt(measured, first, second):
        return Judgement("unknown", doubt, parts)
    on_cpu = first.name == "launch" and measured.on_cpu
    return Judgement(first.name, _CPU_LAUNCH if on_cpu else _REASONS[first.name], parts)


def gain_from_loader(measured: Measurements, saved: float) -> float:
    """The speed-up from taking `saved` seconds off the loader's part."""
    return _ratio(_whole(measured), _whole(measured) - saved)


def gain_from_step(measured: Measurements, saved: float) -> float:
    """The speed-up from taking `saved` seconds off the step, up to the loader's own speed."""
    floor = measured.loader_alone.seconds if measured.loader_alone else 0.0
    return _ratio(_whole(measured), max(_whole(measured) - saved, floor))


def _ratio(before: float, after: float) -> float:
    return max(1.0, before / after) if after * MOST_GAIN > before else MOST_GAIN


def _whole(measured: Measurements) -> float:
    """Seconds for a step of the real loop, or for a replay if noise made that slower."""
    timings = (measured.real, measured.host_replay, measured.step)
    return max(timing.seconds for timing in timings if timing)


def _divide(measured: Measurements) -> dict[str, Part]:
    costs = {}
    if measured.real:
        costs["loader"] = _difference(measured.real, measured.host_replay)
    costs["copy"] = (0.0, 0.0)
    if measured.device_replay:
        costs["copy"] = _difference(measured.host_replay, measured.device_replay)
    costs |= _split_step(measured)
    total = sum(seconds for seconds, _ in costs.values()) or 1.0
    parts = {}
    for name, (seconds, noise) in costs.items():
        gain = (gain_from_loader if name == "loader" else gain_from_step)(measured, seconds)
        parts[name] = Part(name, seconds, noise, seconds / total, gain)
    return parts


def _difference(slower: Timing, faster: Timing) -> tuple[float, float]:
    return max(0.0, slower.seconds - faster.seconds), math.hypot(slower.noise, faster.noise)


def _split_step(measured: Measurements) -> dict[str, tuple[float, float]]:
    step, trace = measured.step, measured.trace
    if trace is None or trace.busy is None:
        return {"other": (step.seconds, step.noise)}
    # A profiled step that ran faster than the timed ones shows that the machine sped up.
    compute = min(1.0, trace.busy / max(1e-12, min(step.seconds, trace.seconds)))
    shares = {"launch": 1 - compute, "compute": compute}
    if measured.on_cpu:
        explained = trace.operations * MOST_OVERHEAD_PER_OPERATION / max(1e-12, step.seconds)
        if trace.compiled:  # the profiler does not see inside compiled CPU kernels
            explained = 0.0
        if explained < shares["launch"]:
            shares |= {"launch": explained, "other": shares["launch"] - explained}
    return {
        name: (share * step.seconds, math.hypot(share * step.noise, _SPLIT_NOISE * step.seconds))
        for name, share in shares.items()
    }


def _doubt(measured: Measurements, first: Part, second: Part) -> str | None:
    """Why the largest part cannot be trusted as the verdict, if there is a reason."""
    real, alone = measured.real, measured.loader_alone
    if real is None:
        return "The loader ran out before the real loop could be timed. Give it more batches."
    if min(real.steps, measured.step.steps) < _FEWEST_STEPS:
        return "Too few steps fitted into the time allowed. Raise seconds."
    if first.name == "loader":
        if _slower_on_real_batches(measured, first):
            return (
                "The step is slower on new batches than on repeated ones, yet it neither waits "
                "for the loader nor is slowed by it. With torch.compile or cudnn.benchmark, look "
                "for shapes that vary."
            )
    elif alone and alone.seconds - alone.noise > 1.25 * (real.seconds + real.noise):
        return (
            "The loader alone is slower than the real loop, which must have lived on batches "
            "made in advance. Raise seconds."
        )
    # A loader's stalls, such as a garbage collection, widen the noise but only ever add time.
    least = real.fastest - measured.host_replay.seconds - measured.host_replay.noise
    if first.name == "loader" and least > second.seconds + second.noise:
        return None
    if first.seconds - second.seconds <= _noise_between(measured, first, second):
        return (
            f"The largest parts, {first.name} and {second.name}, are closer than their noise, "
            "which is how much the timings vary. If they really are equal, both are worth fixing. "
            "To be surer, raise seconds, or stop other work on this machine."
        )
    if first.name == "compute" and measured.on_cpu and measured.crowded:
        return (
            "The step takes the time, but other processes held the cores, and an operation that "
            "waits for one looks like arithmetic. Stop them, or lower torch.set_num_threads."
        )
    if first.name != "other":
        return None
    if measured.trace is None or measured.trace.busy is None:
        return (
            "The step takes the time, but the profiler saw no kernels run on a GPU to split it by."
        )
    if measured.trace.compiled:
        return "The step takes the time, but compiled code on a CPU cannot be split by cause."
    return (
        "The step takes the time, but outside PyTorch's operations: in Python, numpy, I/O or "
        "waiting for other ranks. A sampling profiler, such as py-spy, will show where."
    )


def _noise_between(measured: Measurements, first: Part, second: Part) -> float:
    if {first.name, second.name} & {"loader", "copy"}:
        return math.hypot(first.noise, second.noise)
    # Shares of one step rise and fall together, so its timing noise cannot change their order.
    return 2 * _SPLIT_NOISE * measured.step.seconds


def _slower_on_real_batches(measured: Measurements, loader: Part) -> bool:
    if measured.contended is None:
        return False
    contention = max(0.0, measured.contended.seconds - measured.step.seconds)
    return measured.waiting + contention < loader.seconds / 3
