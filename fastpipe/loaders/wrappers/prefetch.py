"""GPUPrefetcher: loads the next batches and copies them to the device while a step runs."""

from collections.abc import Iterable
from typing import Any

import torch

from fastpipe.batches.nested import Transform
from fastpipe.device import Allocate, DeviceLike
from fastpipe.device.transfer import Transfer
from fastpipe.loaders.stage import Mark, Pass
from fastpipe.loaders.transforms import checked_transform
from fastpipe.loaders.wrappers.ahead import Feed
from fastpipe.loaders.wrappers.wrapper import Wrapper
from fastpipe.support.arguments import whole_number


class GPUPrefetcher(Wrapper):
    """Yields the batches of any loader, already on the device.

    Args:
        loader: any iterable of batches, nested in any way. Numeric arrays become tensors.
        device: where batches go. None is the current accelerator, else the CPU.
        depth: how many batches are fetched and copied ahead of the one in use.
        transform: maps a batch to a batch, on the device, after the copy. It runs on the thread
            and stream that take the batch, so its random numbers follow `torch.manual_seed`.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: DeviceLike = None,
        *,
        depth: int = 2,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(loader)
        checked_transform(transform)
        self.depth = whole_number(depth, "depth", least=1)
        self.transform = transform
        self._feed = Feed(device)

    @property
    def device(self) -> torch.device:
        """Where the next pass delivers its batches."""
        return self._feed.device

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        given, checked = self.transform, checked_transform(self.transform)

        def finish(mark: Mark, batch: Any) -> Any:
            transform = checked if self.transform is given else self.transform  # if replaced since
            return batch if transform is None else transform(batch)

        return self._feed.open(
            self.inner, _copy, depth=self.depth, finish=finish, allocate=allocate
        )

    def __repr__(self) -> str:
        return f"GPUPrefetcher({type(self.loader).__name__}, depth={self.depth})"


def _copy(mark: Mark, batch: Any, transfer: Transfer) -> Any:
    return transfer.move(batch)
