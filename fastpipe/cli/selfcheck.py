"""`fastpipe selfcheck`: runs on the user's own device what CI cannot run."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from fastpipe.selfcheck import results
from fastpipe.selfcheck.results import Json
from fastpipe.selfcheck.running import run_checks, run_report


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
    if arguments.show:
        return _show(arguments.show.expanduser())
    if not arguments.report:
        return _print(*run_checks(arguments.device))
    path = arguments.report.expanduser()
    with run_report(arguments.device, path) as (machine, rows):
        print("```")  # so that the table keeps its columns in a bug report
        status = _print(machine, rows)
    print(f"```\nSaved as {path}")
    return status


def _show(path: Path) -> int:
    report = results.FORMAT.load(path)
    with results.FORMAT.parsing(path):
        status = _print(report["machine"], report["rows"])
        if not report["complete"]:
            print("This run was stopped before its end.")
    return status


def _print(machine: Json, rows: Iterable[Json]) -> int:
    """Print each row as it arrives, and return the exit status."""
    print(results.heading(machine), flush=True)
    printed = []
    for row in rows:
        printed.append(row)
        print(results.last_line(printed), flush=True)
    print(results.summary(machine, printed))
    return int(any(row["outcome"] == "FAILED" for row in printed))
