"""Notices a loader that refills a tensor which is still on its way to the user."""

from collections import deque
from typing import Any

import torch

from fastpipe.device.tensors import tensors_in


class OverwriteWatch:
    """A tensor that is on the device already is not copied, so working ahead would spoil it."""

    def __init__(self, depth: int) -> None:
        self._in_flight: deque[dict[int, torch.Tensor]] = deque(maxlen=depth)
        self._versions: dict[int, int] = {}
        self._after: dict[int, int] = {}

    def before_fetch(self) -> None:
        """Only a change during the fetch counts: users may change their batches in place."""
        self._versions = self._current_versions()

    def after_fetch(self) -> None:
        self._after = self._current_versions()

    def check(self, batch: Any) -> None:
        """Raise if the batch is in memory of an earlier one that the fetch wrote to."""
        tensors = {t.data_ptr(): t for t in tensors_in(batch) if not t.is_inference()}
        tensors.pop(0, None)  # empty ones
        if self._after != self._versions and any(
            self._after.get(address) != self._versions.get(address) for address in tensors
        ):
            raise RuntimeError(
                "the wrapped loader wrote its next batch into the tensor of an earlier one, which "
                "was still waiting or in use. Make it yield new tensors, for instance with .clone()"
            )
        self._in_flight.append(tensors)

    def _current_versions(self) -> dict[int, int]:
        return {address: t._version for batch in self._in_flight for address, t in batch.items()}
