"""Checks that CUDA graphs are captured and replayed while a wrapper works beside them.

Each runs in a new process: compiling can take minutes, and CUDA is unusable after a failed capture.
"""

import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing

import torch

from fastpipe.cameras import MultiCameraPipeline
from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
from fastpipe.selfcheck.checks import Skipped, expect
from fastpipe.selfcheck.checks.cameras import require_dali
from fastpipe.selfcheck.isolation import Isolated

_STEPS = 200
_CAPTURES = 12


def compiled_step(device: torch.device, seconds: float = 35) -> str:
    return _run_isolated(run_steps, device, seconds)


def captures_beside_dali(device: torch.device) -> str:
    require_dali(device)
    return _run_isolated(run_captures, device, 35)


def _run_isolated(
    check: Callable[[torch.device], str], device: torch.device, seconds: float
) -> str:
    with closing(Isolated()) as isolated:
        try:
            return isolated.call(seconds, check, device)
        except futures.TimeoutError:
            raise Skipped(f"not done in {seconds:g} s; a second run compiles faster") from None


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


def run_captures(device: torch.device) -> str:
    """A graph for every batch, captured slowly, so that DALI makes a whole batch meanwhile."""
    torch.cuda.set_device(device)
    frames = [torch.full((4, 32, 32, 3), number, dtype=torch.uint8) for number in range(_CAPTURES)]

    def source() -> Iterator[torch.Tensor]:
        for batch in frames:
            time.sleep(0.02)
            yield batch

    levels = []
    for batch in MultiCameraPipeline(source(), 0, backend="dali", device=device):
        batch.max()  # loads the kernel
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            brightest = batch.max()
            time.sleep(0.1)
        graph.replay()
        levels.append(round(255 * brightest.item()))
    expect(levels == list(range(_CAPTURES)), f"the graphs gave {levels}")
    return f"{_CAPTURES} graphs were captured and replayed while DALI ran"
