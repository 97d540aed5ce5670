"""Checks of stream order on a real GPU. Each delays one stream, to bring out any race.

The prefetcher runs its loader with the side stream current, so a generator can delay that stream.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import torch

from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
from fastpipe.selfcheck.checks import expect
from fastpipe.selfcheck.workloads import hold_back
from fastpipe.support.sizes import format_size

_BATCHES = 40
_ELEMENTS = 2**18


def slow_copies(device: torch.device) -> str:
    def source() -> Iterator[torch.Tensor]:
        for number in range(_BATCHES):
            hold_back(device, 10)
            yield _batch(number)

    return _compare_checksums(GPUPrefetcher(source(), device))


def slow_steps(device: torch.device) -> str:
    def delayed(batch: torch.Tensor) -> torch.Tensor:
        hold_back(device, 10)
        return batch

    source = map(_batch, range(_BATCHES))
    return _compare_checksums(GPUPrefetcher(source, device, transform=delayed))


def reused_pinned_buffer(device: torch.device) -> str:
    buffer = _batch(0).pin_memory()

    def source() -> Iterator[torch.Tensor]:
        for number in range(_BATCHES):
            hold_back(device, 10)
            yield buffer.copy_(_batch(number))

    return _compare_checksums(GPUPrefetcher(source(), device))


def flat_memory(device: torch.device) -> str:
    batch = torch.zeros(24 * 2**20, dtype=torch.uint8)  # large enough for a segment of its own
    loader = GPUPrefetcher([batch] * 6, device)
    reserved = []
    for epoch in range(40):
        for on_device in islice(loader, 3 if epoch % 4 == 3 else None):
            on_device[:16].sum().item()
        reserved.append(torch.cuda.memory_reserved(device))
    growth = reserved[-1] - reserved[4]
    # Timing decides how many batches are alive at once. A leak would cost a batch every epoch.
    expect(growth <= 4 * batch.nbytes, f"reserved memory grew by {format_size(growth)}")
    return f"{format_size(reserved[4])} after 5 epochs, {format_size(reserved[-1])} after 40"


def bounded_memory(device: torch.device) -> str:
    batch = torch.zeros(24 * 2**20, dtype=torch.uint8)
    before = most = torch.cuda.memory_reserved(device)
    for _ in GPUPrefetcher([batch] * _BATCHES, device):
        hold_back(device, 30)  # a slow step, which the CPU does not wait for
        most = max(most, torch.cuda.memory_reserved(device))
    torch.cuda.synchronize(device)
    growth = f"reserved memory grew by {(most - before) / batch.nbytes:.0f} of {_BATCHES} batches"
    expect(most - before <= 6 * batch.nbytes, growth)
    return growth


def random_loader(device: torch.device) -> str:
    def noise(wrap: Callable[[Iterable[torch.Tensor]], Iterable[torch.Tensor]]) -> torch.Tensor:
        torch.manual_seed(0)
        batches = wrap(torch.rand(64, device=device) for _ in range(_BATCHES))
        return torch.stack([torch.nn.functional.dropout(batch) for batch in batches])

    same = torch.equal(noise(iter), noise(partial(GPUPrefetcher, device=device)))
    expect(same, "the loader's random numbers and the step's were mixed")
    return "the draws were those of a plain loop"


def copies_overlap(device: torch.device) -> str:
    copied: list[torch.cuda.Event] = []

    def source() -> Iterator[torch.Tensor]:
        for number in range(8):
            yield _batch(number)
            copied.append(torch.cuda.current_stream(device).record_event())

    class Loader:
        __iter__ = staticmethod(source)

    loader = GPUPrefetcher(Loader(), device, depth=8)  # a smaller depth would wait for the step
    for _ in range(3):  # a first allocation may synchronise the whole device
        batches = iter(loader)
        next(batches)
        hold_back(device, 500)
        step_done = torch.cuda.current_stream(device).record_event()
        count = sum(1 for _ in batches)
        copied[-1].synchronize()
        overlapped = not step_done.query()
        torch.cuda.synchronize(device)
        if overlapped:
            return f"{count} batches were copied and handed over while one kernel ran"
    raise AssertionError("copies, or the host, waited for the step's kernel")


def _batch(number: int) -> torch.Tensor:
    return torch.arange(_ELEMENTS) + number


def _compare_checksums(batches: Iterable[torch.Tensor]) -> str:
    # Read only at the end: one `.item()` a step would hide the races.
    sums = torch.stack([batch.sum() for batch in batches]).tolist()
    wrong = [number for number, found in enumerate(sums) if found != int(_batch(number).sum())]
    expect(len(sums) == _BATCHES, f"{len(sums)} of {_BATCHES} batches arrived")
    expect(not wrong, f"batches {wrong} had wrong checksums")
    return f"{_BATCHES} checksums were right"
