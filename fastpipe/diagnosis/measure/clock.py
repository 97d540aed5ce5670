"""Times blocks of steps within a budget, in the same way on every rank.

A step under DDP waits for the other ranks, so a rank that took one step more would hang. Steps
therefore run in groups whose size is fixed beforehand. After each group the ranks all-reduce their
timings, and every decision is drawn from those shared figures, never from a rank's own clock.
"""

import math
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist

from fastpipe.device import resolve_device, synchronize
from fastpipe.loaders.ranks import has_process_group
from fastpipe.support.wording import Log

_LONGEST_BLOCK = 0.12  # of the budget
_STALL = 0.5  # a block counts as stalled if its steps take this much longer than usual
_MOST_GROWTH = 3  # from one group of steps to the next, since queued batches come at once


class Elapsed(NamedTuple):
    """The time that a group of steps took."""

    seconds: float
    waited: float = 0.0  # the part of `seconds` spent inside the loader
    invalid: bool = False  # the loader ended or failed, so the time means nothing


class Block(NamedTuple):
    """One measurement: the total of several groups of steps."""

    seconds: float
    steps: int
    waited: float


Run = Callable[[int], Elapsed]


def without_stalls(blocks: list[Block]) -> list[Block]:
    """Drop up to a quarter of the blocks, as outliers. A stall inside the loader is no outlier."""
    if len(blocks) < 4:
        return blocks

    def outside_loader(block: Block) -> float:
        return (block.seconds - block.waited) / block.steps

    usual = median(block.seconds / block.steps for block in blocks)
    limit = median(map(outside_loader, blocks)) + _STALL * usual
    stalled = sorted(blocks, key=outside_loader)[-(len(blocks) // 4) :]
    return [block for block in blocks if block not in stalled or outside_loader(block) <= limit]


class Clock:
    def __init__(self, budget: float, *, distributed: bool, log: Log | None = None) -> None:
        self.budget = budget
        self.device = torch.device("cpu")
        self.spent = 0.0  # as of the last all-reduce
        self.shared = distributed and has_process_group() and dist.get_world_size() > 1
        self._log = None if self.shared and dist.get_rank() else log
        self._start = self._made = perf_counter()

    def say(self, doing: str) -> None:
        """Show progress: with slow steps, a diagnosis takes much longer than its budget."""
        if self._log is not None:
            self._log(f"fastpipe.diagnose, {perf_counter() - self._made:.0f} s: {doing}")

    def restart(self) -> None:
        self.synchronize()
        self.reduce_max()
        self._start, self.spent = perf_counter(), 0.0

    def synchronize(self) -> None:
        synchronize(self.device)

    def time(self, work: Callable[[], object]) -> float:
        """Seconds until the device has finished `work`."""
        self.synchronize()
        start = perf_counter()
        work()
        self.synchronize()
        return perf_counter() - start

    def reduce_max(self, *values: float) -> list[float]:
        """The greatest of each value over the ranks, since the slowest sets the pace."""
        shared = [perf_counter() - self._start, *values]
        if self.shared:
            device = "cpu" if "cpu:" in dist.get_backend_config() else self._own_accelerator()
            tensor = torch.tensor(shared, dtype=torch.float64, device=device)
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
            shared = tensor.tolist()
        self.spent = shared[0]
        return shared[1:]

    def _own_accelerator(self) -> torch.device:
        """A rank that never calls `set_device` has GPU 0 current, whichever it trains on."""
        return resolve_device() if self.device.type == "cpu" else self.device

    def has_left(self, seconds: float) -> bool:
        return self.spent + seconds <= self.budget

    def block(
        self,
        run: Run,
        seconds: float,
        *,
        burst: int = 1,
        queued: int = 0,
        most: float = math.inf,
    ) -> Block:
        """Time `run` for about `seconds`, and for at most `most` steps.

        Workers deliver `burst` batches at once, and `queued` batches may be ready at the start.
        Such steps look free, so if time allows, the block empties the queue and ends on a burst.
        """
        began, longest = self.spent, _LONGEST_BLOCK * self.budget
        total = Block(0.0, 0, 0.0)
        count = 1
        while count > 0:
            took, waited, invalid = self.reduce_max(*run(count))
            if invalid:
                break
            total = Block(total.seconds + took, total.steps + count, total.waited + waited)
            passed = max(self.spent - began, 1e-9)
            pace = total.steps / passed
            wanted = total.steps if passed > 0.8 * seconds else math.ceil(seconds * pace)
            wanted = burst * math.ceil(max(wanted, queued) / burst)
            allowed = int(longest * pace)
            if total.waited > total.seconds / 2:  # the rest of a burst costs little
                allowed = burst * max(allowed // burst, math.ceil(total.steps / burst))
            if total.steps < queued + burst:
                allowed = min(allowed, burst * (total.steps // burst + 1))
            count = int(min(wanted, allowed, most, (1 + _MOST_GROWTH) * total.steps)) - total.steps
        return total
