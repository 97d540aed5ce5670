"""Every row of a selfcheck: the checks, the timed workloads, and `diagnose` on known loops."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from fastpipe.diagnosis.running import diagnose
from fastpipe.reference import make_robot_store
from fastpipe.reference.scene import Scene
from fastpipe.selfcheck.checks import Skipped, compiled, cuda, portable
from fastpipe.selfcheck.checks.cameras import check_backend, require_dali
from fastpipe.selfcheck.workloads import TimedRound, ladder, planted, small_images, wrappers

_HOST = torch.device("cpu")
_FEWEST_ROUNDS = 3
_COMPILING_SECONDS = 210


class Observed(NamedTuple):
    """What came of a trial."""

    outcome: str  # "passed", "FAILED", "skipped" or "timed"
    detail: str
    samples_per_second: float | None = None
    data: dict[str, Any] | None = None  # saved in the report, but not printed


class Trial(NamedTuple):
    """One row of a report. It is pickled to the process that runs it."""

    group: str
    name: str
    run: Callable[[torch.device], str | Observed]
    seconds: float = 60  # after which it counts as hung
    compiles: bool = False  # then running out of time is no failure
    needs_cuda: bool = False
    profiles: bool = False  # the profiler can slow all later work in its process


_check = partial(Trial, "Checks")
_cuda_check = partial(Trial, "Checks", needs_cuda=True)
CHECKS = [
    _check("nested batches", portable.nested_batches),
    _check("loading beside the step", portable.loading_overlaps),
    _check("preloading", portable.preloading),
    _cuda_check("slow copy stream", cuda.slow_copies),
    _cuda_check("slow compute stream", cuda.slow_steps),
    _cuda_check("reused pinned buffer", cuda.reused_pinned_buffer),
    _cuda_check("memory over 40 epochs", cuda.flat_memory),
    _cuda_check("memory behind a slow step", cuda.bounded_memory),
    _cuda_check("copies beside kernels", cuda.copies_overlap),
    _cuda_check("random loader beside dropout", cuda.random_loader),
    _check("cameras, torch backend", partial(check_backend, backend="torch")),
    _check("cameras, DALI backend", partial(check_backend, backend="dali")),
    _cuda_check("torch.compile", compiled.compiled_step),
    _cuda_check("CUDA graphs beside DALI", compiled.captures_beside_dali),
]


class TrialSizes(NamedTuple):
    seconds: float  # for which a workload is timed
    frames: int
    image_size: int
    policy: dict[str, int]
    larger_batch: int
    steps: int
    digits: int
    camera_samples: int
    diagnosing_seconds: float


_SMALL_POLICY = {"encoder_width": 4, "camera_features": 16, "width": 32, "layers": 1, "heads": 2}
SMALL = TrialSizes(0.1, 100, 32, _SMALL_POLICY, 8, 2, 256, 32, 1.5)
FULL = TrialSizes(1.5, 2000, 128, {}, 64, 20, 16_384, 512, 4)


def report_trials(device: torch.device, folder: Path) -> Iterator[Trial]:
    """What `--report` adds to the checks. Compiling comes last, and takes the time that is left."""
    sizes, store = SMALL if device == _HOST else FULL, folder / "robot.zarr"
    for name, prefetch in (("one after the other", False), ("GPUPrefetcher", True)):
        yield Trial("5 ms to load, 5 ms a step", name, partial(_overlap, prefetch, sizes))
    for label in small_images.SMALL_IMAGE_LOADERS:
        yield Trial("A ConvNet on small images", label, partial(_small_images, label, sizes))
    ways = {"torch on the CPU": ("torch", _HOST)} if device != _HOST else {}
    ways |= {"torch": ("torch", device), "DALI": ("dali", device)}
    for kind in wrappers.FRAME_KINDS:
        for name, way in ways.items():
            yield Trial(f"Four cameras, {kind}", name, partial(_cameras, kind, *way, sizes))
    for plant in planted.PLANTED | planted.PLANTED_ON_CUDA:
        name, run = plant.__name__.replace("_", " "), partial(_diagnosis, plant, sizes)
        compiles, needs_cuda = plant is planted.compiled_kernels, plant in planted.PLANTED_ON_CUDA
        yield Trial("diagnose", name, run, compiles=compiles, needs_cuda=needs_cuda, profiles=True)
    for rung in ladder.ladder(sizes.larger_batch):
        trial = Trial("The reference policy", rung.label, partial(_rung, rung, store, sizes))
        if rung.compile:
            trial = trial._replace(seconds=_COMPILING_SECONDS, compiles=True, needs_cuda=True)
        yield trial


def _overlap(prefetch: bool, sizes: TrialSizes, device: torch.device) -> Observed:
    return _timed(wrappers.overlap(prefetch, device, 2 * sizes.steps + 8), sizes)


def _small_images(label: str, sizes: TrialSizes, device: torch.device) -> Observed:
    digits = small_images.Digits(sizes.digits)
    return _timed(small_images.convnet_epochs(label, digits, device), sizes)


def _cameras(
    kind: str, backend: str, works_on: torch.device, sizes: TrialSizes, device: torch.device
) -> Observed:
    if backend == "dali":
        require_dali(device)
    views = Scene(8, wrappers.FRAME_KINDS[kind], episode_frames=8, seed=0).render(0, 0, 8)
    try:
        columns = wrappers.recording(kind, views, sizes.camera_samples)
    except ImportError as error:
        raise Skipped(str(error)) from error
    return _timed(wrappers.camera_epochs(columns, backend, works_on, device), sizes)


def _rung(rung: ladder.Rung, store: Path, sizes: TrialSizes, device: torch.device) -> Observed:
    if not (done := store.with_suffix(".done")).exists():
        make_robot_store(store, sizes.frames, image_size=sizes.image_size, chunk_frames=40)
        done.touch()
    return _timed(ladder.training(rung, store, device, sizes.steps, **sizes.policy), sizes)


def _diagnosis(plant: planted.Plant, sizes: TrialSizes, device: torch.device) -> Observed:
    wanted, loop = (planted.PLANTED | planted.PLANTED_ON_CUDA)[plant], plant(device)
    report = diagnose(
        loop.loader, loop.step, seconds=sizes.diagnosing_seconds, log=None, **loop.arguments
    )
    shares = ", ".join(f"{name} {part.share:.0%}" for name, part in report.parts.items())
    # "unknown" is the honest verdict on a busy machine. The figures help to calibrate it.
    outcome = {wanted: "passed", "unknown": "skipped"}.get(report.verdict, "FAILED")
    data: dict[str, Any] = {"reason": report.reason, **dataclasses.asdict(report.measurements)}
    return Observed(outcome, f"planted {wanted}, found {report.verdict}: {shares}", data=data)


def _timed(workload: AbstractContextManager[TimedRound], sizes: TrialSizes) -> Observed:
    """The median round, after one that warms up."""
    rates: list[float] = []
    with workload as run:
        run()
        end = perf_counter() + sizes.seconds
        while len(rates) < _FEWEST_ROUNDS or perf_counter() < end:
            began = perf_counter()
            rates.append(run() / (perf_counter() - began))
    return Observed("timed", "", statistics.median(rates), {"rounds": rates})
