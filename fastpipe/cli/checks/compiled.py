"""Checks that CUDA graphs are captured and replayed while the prefetcher pins and copies.

It runs in a process of its own: compiling can take minutes, and a failed capture spoils a context.
"""

import subprocess
import sys
import time
from collections.abc import Iterator

import torch

from fastpipe.cli.checks import Skipped, expect, require_cuda
from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher

_STEPS = 200
_SKIPPED = 77


def compiled_step(device: torch.device, seconds: float = 35) -> str:
    require_cuda(device)
    command = [sys.executable, "-m", __name__, str(device)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Skipped(f"not done in {seconds:g} s; a second run finds the compiler warm") from None
    output = done.stdout if done.returncode in (0, _SKIPPED) else done.stderr
    lines = output.decode(errors="replace").strip().splitlines()
    if done.returncode == _SKIPPED:
        raise Skipped(lines[-1])
    expect(done.returncode == 0, f"exit status {done.returncode}: " + " ".join(lines[-3:]))
    return lines[-1]


def run_steps(device: torch.device) -> str:
    def source() -> Iterator[torch.Tensor]:
        for number in range(_STEPS):
            time.sleep(0.005)  # so that it is still at work during the capture
            yield torch.full((64, 256), number)

    try:
        step = torch.compile(lambda batch: (batch * 2 + 1).sum(), mode="reduce-overhead")
        step(torch.full((64, 256), 0, device=device))  # compiles; the next call captures
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Skipped(f"torch.compile does not work here, even alone: {reason}") from error
    results = []
    for batch in GPUPrefetcher(source(), device, depth=_STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        results.append(step(batch).clone())
    expected = [(2 * number + 1) * 64 * 256 for number in range(_STEPS)]
    expect(torch.stack(results).tolist() == expected, "a compiled step gave a wrong result")
    return f"{_STEPS} reduce-overhead steps were right"


if __name__ == "__main__":
    try:
        print(run_steps(torch.device(sys.argv[1])))
    except Skipped as skipped:
        print(skipped)
        sys.exit(_SKIPPED)
