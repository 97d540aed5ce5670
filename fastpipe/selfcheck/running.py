"""Runs trials, and turns whatever happens in each into a row of results."""

import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from fastpipe.selfcheck import results
from fastpipe.selfcheck.checks import Skipped
from fastpipe.selfcheck.isolation import Isolated
from fastpipe.selfcheck.results import Json
from fastpipe.selfcheck.trials import CHECKS, Observed, Trial, report_trials

_REPORT_SECONDS = 450  # leaves time to start and to end within eight minutes


def run_checks(wanted_device: str | None) -> tuple[Json, Iterator[Json]]:
    """A description of the machine, and the rows. Each check runs when its row is asked for."""
    machine = results.describe_machine(wanted_device)
    device = torch.device(machine["device"])
    return machine, (_row(check, _attempt(check, device)) for check in CHECKS)


@contextmanager
def run_report(wanted_device: str | None, path: Path) -> Iterator[tuple[Json, Iterator[Json]]]:
    """As `run_checks`, but with the workloads, in another process, and saved after each row."""
    if path.exists() and path.stat().st_size:
        results.FORMAT.load(path)  # raises, so that only a report is ever replaced
    deadline = time.monotonic() + _REPORT_SECONDS
    scratch = tempfile.TemporaryDirectory(prefix="fastpipe-selfcheck-")
    with scratch as folder, closing(Isolated()) as isolated:
        try:
            machine = isolated.call(60, results.describe_machine, wanted_device)
        except (futures.TimeoutError, futures.BrokenExecutor) as error:
            raise OSError("PyTorch hung or crashed on waking the device: see its driver") from error
        device, rows = torch.device(machine["device"]), list[Json]()

        def run_and_save() -> Iterator[Json]:
            for trial in [*CHECKS, *report_trials(device, Path(folder))]:
                results.save(path, machine, rows, complete=False)
                began = time.monotonic()
                observed = _attempt_in(isolated, trial, device, deadline - began)
                rows.append({**_row(trial, observed), "seconds": time.monotonic() - began})
                yield rows[-1]
            results.save(path, machine, rows, complete=True)

        yield machine, run_and_save()


def _row(trial: Trial, observed: Observed) -> Json:
    return {"group": trial.group, "name": trial.name, **observed._asdict()}


def _attempt_in(isolated: Isolated, trial: Trial, device: torch.device, left: float) -> Observed:
    if left <= 0:
        return Observed("skipped", "the report's time had run out")
    if trial.needs_cuda and device.type != "cuda":
        return _attempt(trial, device)  # which skips it, and needs no process
    seconds = min(trial.seconds, left)
    try:
        observed = isolated.call(seconds, _attempt, trial, device)
        if observed.outcome != "FAILED" and not trial.profiles:
            return observed
    except futures.TimeoutError:
        has_hung = not trial.compiles and seconds == trial.seconds
        observed = Observed("FAILED" if has_hung else "skipped", f"not done in {seconds:.0f} s")
    except futures.BrokenExecutor:
        observed = Observed("FAILED", "its process crashed, or was killed for its memory")
    isolated.close()  # a CUDA error, or the profiler, stays with its process
    return observed


def _attempt(trial: Trial, device: torch.device) -> Observed:
    if trial.needs_cuda and device.type != "cuda":
        return Observed("skipped", "needs a CUDA device")
    try:
        seen = trial.run(device)
        return seen if isinstance(seen, Observed) else Observed("passed", seen)
    except Skipped as reason:
        return Observed("skipped", str(reason))
    except Exception as error:  # the other trials may still tell something
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        return Observed("FAILED", f"{kind}{error}", data={"traceback": traceback.format_exc()})
