"""Batches kept for replay. A step may change its batch, so it never sees the kept ones."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastpipe.batches.nested import leaves, leaves_with_paths, map_leaves, path_name
from fastpipe.batches.tensors import tensors_in
from fastpipe.diagnosis.measure.clock import Clock, Elapsed
from fastpipe.diagnosis.measure.measurements import BatchValue

Step = Callable[[Any], object]
MOST_BYTES = 128 * 2**20  # of kept batches, and again of the copies made ahead of a timed run
_MOST_PREPARED = 1024
_CHECKED_STEPS = 16


class Replay:
    """Runs the step on the same few batches, in turn."""

    def __init__(self, step: Step, batches: list[Any], clock: Clock) -> None:
        self.batches = batches
        self._step = step
        self._clock = clock
        self._turn = 0
        # One set of copies serves every step. If the step writes to it, each gets a fresh copy.
        self._reused: list[Any] | None = [copy_batch(batch) for batch in batches]
        largest = max(map(bytes_of, batches))
        self._at_once = min(_MOST_PREPARED, max(1, MOST_BYTES // max(1, largest)))

    def run(self, count: int) -> Elapsed:
        seconds = 0.0
        while count > 0:
            checking = self._reused is not None and self._turn < _CHECKED_STEPS
            prepared = self.prepare(1 if checking and not self._turn else min(count, self._at_once))
            seconds += self._clock.time(lambda: self.feed(prepared))  # noqa: B023
            count -= len(prepared)
            if checking and self._was_written(min(self._turn, len(self.batches))):
                self._reused = None
        return Elapsed(seconds)

    def prepare(self, count: int) -> list[Any]:
        """The next batches, made before the clock starts."""
        turns = [(self._turn + offset) % len(self.batches) for offset in range(count)]
        self._turn += count
        if self._reused is None:
            return [copy_batch(self.batches[turn]) for turn in turns]
        return [map_leaves(_reuse_leaf, self._reused[turn]) for turn in turns]

    def feed(self, prepared: list[Any]) -> None:
        step = self._step
        for batch in prepared:
            step(batch)

    def steps_in(self, seconds: float, step_seconds: float, most: int) -> int:
        """How many steps to prepare at once to run for about `seconds`."""
        return max(1, min(most, self._at_once, int(seconds / max(step_seconds, 1e-9))))

    def _was_written(self, used: int) -> bool:
        # By value, since a write through `.numpy()` or `.data` leaves no other trace.
        pairs = zip(leaves(self.batches[:used]), leaves((self._reused or [])[:used]), strict=True)
        return any(_is_dense(kept) and not _same(kept, reused) for kept, reused in pairs)


def _is_dense(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested


def _same(kept: torch.Tensor, reused: torch.Tensor) -> bool:
    return kept.dtype == reused.dtype and kept.device == reused.device and torch.equal(kept, reused)


def _reuse_leaf(leaf: Any) -> Any:
    return leaf if _is_dense(leaf) else _copy_leaf(leaf)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _pinned_like(leaf, leaf.detach().clone()).requires_grad_(leaf.requires_grad)
    try:
        return copy.deepcopy(leaf)
    except (TypeError, RuntimeError, copy.Error):  # a lock or an open file, say
        return leaf


def _pinned_like(original: torch.Tensor, made: torch.Tensor) -> torch.Tensor:
    return made.pin_memory() if _is_pinned(original) else made


def _is_pinned(leaf: Any) -> bool:
    return bool(_is_dense(leaf) and torch.cuda.is_initialized() and leaf.is_pinned())


def copy_batch(batch: Any) -> Any:
    return map_leaves(_copy_leaf, batch)


def bytes_of(batch: Any) -> int:
    return sum(leaf.bytes for leaf in describe(batch))


def describe(batch: Any) -> list[BatchValue]:
    """The batch's tensors and arrays."""
    found: list[BatchValue] = []
    for path, leaf in leaves_with_paths(batch):
        name = path_name(path)
        if isinstance(leaf, np.ndarray):
            found.append(
                BatchValue(name, list(leaf.shape), str(leaf.dtype), "cpu", False, leaf.nbytes)
            )
            continue
        tensors = tensors_in([leaf])
        for number, tensor in enumerate(tensors):
            label = name if len(tensors) == 1 else f"{name}.{number}"
            dtype, device = str(tensor.dtype).removeprefix("torch."), str(tensor.device)
            pinned = _is_pinned(tensor)
            found.append(
                BatchValue(label, list(tensor.shape), dtype, device, pinned, tensor.nbytes)
            )
    return found


def batch_size_of(batch: Any, claimed: object) -> int | None:
    """The loader's `batch_size` if it fits the batch, or else the commonest first dimension."""
    shapes = [leaf.shape for leaf in describe(batch) if leaf.shape]
    if isinstance(claimed, int):
        listed = len(shapes) >= claimed > 1  # a tensor for each sample
        if listed or not shapes or any(claimed in shape[:2] for shape in shapes):
            return claimed
    return Counter(shape[0] for shape in shapes).most_common(1)[0][0] if shapes else None


def repeated(batch: Any, size: int, factor: int) -> Any | None:
    """A batch `factor` times as large, or None unless nearly all of it has `size` rows."""

    def repeat(leaf: Any) -> Any:
        if isinstance(leaf, list | tuple) and len(leaf) == size:
            return leaf * factor
        if not (_is_dense(leaf) or isinstance(leaf, np.ndarray)) or leaf.shape[:1] != (size,):
            return leaf
        if isinstance(leaf, np.ndarray):
            return np.concatenate([leaf] * factor)
        return _pinned_like(leaf, torch.cat([leaf] * factor))

    larger = map_leaves(repeat, batch)
    return larger if bytes_of(larger) > 0.9 * factor * bytes_of(batch) else None
