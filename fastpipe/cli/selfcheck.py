"""`fastpipe selfcheck`: runs on the user's own device what CI cannot run."""

import argparse
from collections import Counter
from collections.abc import Callable

import torch

from fastpipe import __version__
from fastpipe.cli.checks import Skipped, cameras, compiled, cuda, portable
from fastpipe.device import resolve_device

CHECKS: list[tuple[str, Callable[[torch.device], str]]] = [
    ("nested batches", portable.nested_batches),
    ("loading beside the step", portable.loading_overlaps),
    ("preloading", portable.preloading),
    ("slow copy stream", cuda.slow_copies),
    ("slow compute stream", cuda.slow_steps),
    ("reused pinned buffer", cuda.reused_pinned_buffer),
    ("memory over 40 epochs", cuda.flat_memory),
    ("copies beside kernels", cuda.copies_overlap),
    ("cameras, torch backend", cameras.torch_backend),
    ("cameras, DALI backend", cameras.dali_backend),
    ("torch.compile", compiled.compiled_step),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 (default: this machine's accelerator)")


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    print(f"fastpipe {__version__}, PyTorch {torch.__version__}, on {device}{model}\n")
    width = max(len(name) for name, _ in CHECKS)
    counts: Counter[str] = Counter()
    for name, check in CHECKS:
        outcome, detail = _attempt(check, device)
        counts[outcome] += 1
        print(f"{outcome:8} {name:{width}}  {detail}", flush=True)
    print(f"\n{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped")
    if device.type != "cuda":
        print("No CUDA device was used, so this says nothing of streams or pinned memory.")
    return 1 if counts["FAILED"] else 0


def _attempt(check: Callable[[torch.device], str], device: torch.device) -> tuple[str, str]:
    try:
        return "passed", check(device)
    except Skipped as reason:
        return "skipped", str(reason)
    except AssertionError as error:
        return "FAILED", str(error)
    except Exception as error:  # the other checks may still tell something
        return "FAILED", f"{type(error).__name__}: {error}"
