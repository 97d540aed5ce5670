"""Notices a loader that refills a tensor which is still on its way to the user."""

from collections import deque
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from fastpipe.batches.tensors import tensors_in

_VERSION = attrgetter("_version")


class OverwriteWatch:
    """Watches tensors' version counters, since those already on the device are not copied."""

    def __init__(self, depth: int) -> None:
        self._in_flight: deque[list[torch.Tensor]] = deque(maxlen=depth)
        self._before: list[int] = []
        self._written: set[int] = set()

    def before_fetch(self) -> None:
        """Only a change during the fetch counts: users may change their batches in place."""
        self._before = self._versions()

    def after_fetch(self) -> None:
        self._written = set()
        if (after := self._versions()) != self._before:
            watched = zip(chain.from_iterable(self._in_flight), self._before, after, strict=True)
            self._written = {t.data_ptr() for t, old, new in watched if old != new and t.numel()}

    def check(self, batch: Any) -> None:
        """Raise if the batch is in memory of an earlier one that the fetch wrote to."""
        tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_inference()]
        if self._written and any(tensor.data_ptr() in self._written for tensor in tensors):
            raise RuntimeError(
                "the wrapped loader wrote its next batch into the tensor of an earlier one, which "
                "was still waiting or in use. Make it yield new tensors, for instance with .clone()"
            )
        self._in_flight.append(tensors)

    def _versions(self) -> list[int]:
        return list(map(_VERSION, chain.from_iterable(self._in_flight)))
