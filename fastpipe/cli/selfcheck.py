"""`fastpipe selfcheck`: runs on the user's own device what CI cannot run."""

import argparse
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing
from pathlib import Path

import torch

from fastpipe.selfcheck import results
from fastpipe.selfcheck.checks import Observed, Skipped, cameras, compiled, cuda, portable
from fastpipe.selfcheck.isolation import Isolated
from fastpipe.selfcheck.results import Json
from fastpipe.selfcheck.trials import Trial, trials

CHECKS: list[tuple[str, Callable[[torch.device], str]]] = [
    ("nested batches", portable.nested_batches),
    ("loading beside the step", portable.loading_overlaps),
    ("preloading", portable.preloading),
    ("slow copy stream", cuda.slow_copies),
    ("slow compute stream", cuda.slow_steps),
    ("reused pinned buffer", cuda.reused_pinned_buffer),
    ("memory over 40 epochs", cuda.flat_memory),
    ("memory behind a slow step", cuda.bounded_memory),
    ("copies beside kernels", cuda.copies_overlap),
    ("random loader beside dropout", cuda.random_loader),
    ("cameras, torch backend", cameras.torch_backend),
    ("cameras, DALI backend", cameras.dali_backend),
    ("torch.compile", compiled.compiled_step),
    ("CUDA graphs beside DALI", compiled.captures_beside_dali),
]
_REPORT_SECONDS = 450  # leaves time to start and to end within eight minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 (default: this machine's accelerator)")
    files = parser.add_mutually_exclusive_group()
    files.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="also time the workloads, in under eight minutes, and save everything as JSON",
    )
    files.add_argument("--show", metavar="FILE", type=Path, help="print a saved report's table")


def run(arguments: argparse.Namespace) -> int:
    checks = [Trial("Checks", name, check) for name, check in CHECKS]
    if arguments.show:
        return _show(arguments.show.expanduser())
    if arguments.report:
        return _report(checks, arguments.device, arguments.report.expanduser())
    machine = results.describe_machine(arguments.device)
    device = torch.device(machine["device"])
    return _print(machine, (_row(check, _attempt(check, device)) for check in checks))


def _show(path: Path) -> int:
    report = results.load(path)
    try:
        status = _print(report["machine"], iter(report["rows"]))
        if not report["complete"]:
            print("This run was stopped before its end.")
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Run selfcheck again.") from error
    return status


def _report(checks: list[Trial], wanted_device: str | None, path: Path) -> int:
    if path.exists() and path.stat().st_size:
        results.load(path)  # nothing but a report is ever replaced
    deadline = time.monotonic() + _REPORT_SECONDS
    scratch = tempfile.TemporaryDirectory(prefix="fastpipe-selfcheck-")
    with scratch as folder, closing(Isolated()) as isolated:
        try:
            machine = isolated.call(60, results.describe_machine, wanted_device)
        except (futures.TimeoutError, futures.BrokenExecutor) as error:
            raise OSError("PyTorch hung or crashed on waking the device: see its driver") from error
        device, rows = torch.device(machine["device"]), list[Json]()

        def saved_as_they_come() -> Iterator[Json]:
            for trial in [*checks, *trials(device, Path(folder))]:
                results.save(path, machine, rows, complete=False)
                began = time.monotonic()
                observed = _attempt_apart(isolated, trial, device, deadline - began)
                rows.append({**_row(trial, observed), "seconds": time.monotonic() - began})
                yield rows[-1]
            results.save(path, machine, rows, complete=True)

        print("```")  # so that the table keeps its columns in a bug report
        status = _print(machine, saved_as_they_come())
    print(f"```\nSaved as {path}")
    return status


def _print(machine: Json, coming: Iterator[Json]) -> int:
    print(results.heading(machine), flush=True)
    rows = []
    for row in coming:
        rows.append(row)
        print(results.last_line(rows), flush=True)
    print(results.summary(machine, rows))
    return int(any(row["outcome"] == "FAILED" for row in rows))


def _row(trial: Trial, observed: Observed) -> Json:
    return {"group": trial.group, "name": trial.name, **observed._asdict()}


def _attempt_apart(isolated: Isolated, trial: Trial, device: torch.device, left: float) -> Observed:
    if left <= 0:
        return Observed("skipped", "the report's time had run out")
    seconds = min(trial.seconds, left)
    try:
        observed = isolated.call(seconds, _attempt, trial, device)
        if observed.outcome != "FAILED":
            return observed
    except futures.TimeoutError:
        has_hung = not trial.compiles and seconds == trial.seconds
        observed = Observed("FAILED" if has_hung else "skipped", f"not done in {seconds:.0f} s")
    except futures.BrokenExecutor:
        observed = Observed("FAILED", "its process crashed, or was killed for its memory")
    isolated.close()  # after a CUDA error, every later call in that process fails too
    return observed


def _attempt(trial: Trial, device: torch.device) -> Observed:
    try:
        seen = trial.run(device)
        return seen if isinstance(seen, Observed) else Observed("passed", seen)
    except Skipped as reason:
        return Observed("skipped", str(reason))
    except Exception as error:  # the other trials may still tell something
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        return Observed("FAILED", f"{kind}{error}", data={"traceback": traceback.format_exc()})
