"""One loader of a Mix, read without end."""

import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastpipe.batches.joining import SOURCE_INDEX
from fastpipe.device import Allocate
from fastpipe.loaders.ranks import group_rank
from fastpipe.loaders.samplers import draws_its_order, is_accelerates, is_stateful, samplers_of
from fastpipe.loaders.stage import Mark, Pass, Stage
from fastpipe.loaders.wrappers.ahead import on_users_thread
from fastpipe.loaders.wrappers.wrapper import layers_of
from fastpipe.plan.hashing import derive_key


def unseeded_in(stage: Stage) -> list[Any]:
    """Its DataLoader and samplers, where they would draw from torch's global generator."""
    source = layers_of(stage)[-1]
    if isinstance(source, Stage):
        found = [] if source._can_skip else samplers_of(source)
    else:
        is_managed = is_stateful(source) or is_accelerates(source)
        found = [] if is_managed else [source, *samplers_of(source)]
    drawing = (it for it in found if isinstance(it, DataLoader) or draws_its_order(it))
    return [it for it in drawing if getattr(it, "generator", False) is None]


class LoaderStream:
    """One loader's epochs, end to end, from `place` on.

    Args:
        is_loaded: whether a state has put the loader at `place` already.
        is_leading: whether its epochs are the mix's. It then stops at the end of each.
        is_nested: whether it has a Mix inside, whose `source_index` gives way.
    """

    # The mix sets these for each of its passes.
    allocate: Allocate | None = None
    key = 0

    def __init__(
        self,
        stage: Stage,
        number: int,
        place: Any,
        lock: "threading.RLock",
        *,
        is_loaded: bool,
        is_leading: bool,
        is_nested: bool,
    ) -> None:
        self.place, self._stage, self._number, self._lock = place, stage, number, lock
        self._epoch, self._skip = place.epoch, None if is_loaded else place.batches
        self._is_leading, self._is_nested, self._is_closed = is_leading, is_nested, False
        self._pass: Pass | None = None

    def start_reading(self) -> None:
        """Open the pass early, on the user's thread, unless its order would be drawn later.

        A state repeats an order from the generators as they were when the pass was opened, so no
        other loader may draw from them between then and its first batch.
        """
        source = layers_of(self._stage)[-1]
        draws_later = unseeded_in(self._stage) or not is_stateful(source)  # ours are stateful
        if self._pass is None and (self._is_nested or self.place.batches or not draws_later):
            self._open_seeded()

    def take(self) -> tuple[Mark, Any]:
        for _ in range(2):  # one pass may have nothing left
            try:
                if self._pass is not None:
                    mark, batch = next(self._pass)
                else:
                    mark, batch = self._take_first()
            except StopIteration:
                if self._is_closed or self._is_leading:
                    raise
                self.end_epoch()
                continue
            self._reach(mark.progress)
            if isinstance(batch, MutableMapping) and SOURCE_INDEX in batch:
                if not self._is_nested:
                    raise ValueError(
                        f"The batches of loaders[{self._number}] have a {SOURCE_INDEX!r} already, "
                        "which Mix would overwrite. Rename it in that loader's transform."
                    )
                del batch[SOURCE_INDEX]
            return mark, batch
        raise ValueError(
            f"loaders[{self._number}] of this Mix yields no batches. It may be smaller than its "
            "batch with drop_last=True, or a generator, which cannot start again."
        )

    def end_epoch(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass, self._epoch, self._skip = None, self._epoch + 1, 0
        self._reach(self._stage.cursor.place_at(self._epoch, 0))

    def close(self) -> None:
        self._is_closed = True
        if self._pass is not None:
            self._pass.close()

    def _take_first(self) -> tuple[Mark, Any]:
        """Workers that a wrapper's thread forks inherit the locks of the step, and can hang."""
        if self._is_nested or getattr(layers_of(self._stage)[-1], "num_workers", None):
            on_users_thread(self._open_seeded)  # the wait may be long, so it holds no generators
        with self._own_generators():
            return next(self._pass or self._open())

    def _open_seeded(self) -> None:
        with self._own_generators():
            self._open()

    def _open(self) -> Pass:
        with self._lock:
            if not self._is_leading:
                self._stage.set_epoch(self._epoch)
            if self._skip is not None:
                self._stage.cursor.skip(self._skip)
            self._pass = self._stage.open_pass(self.allocate)
            self.place = self._stage.cursor.reached
        return self._pass

    def _reach(self, place: Any) -> None:
        with self._lock:
            self.place = place
            self._stage.cursor.record(place)

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """An epoch may begin on a wrapper's thread, while the step draws from torch's generator."""
        holders = [] if self._is_nested else unseeded_in(self._stage)
        for count, holder in enumerate(holders):
            key = derive_key(self.key, group_rank(), self._number, self._epoch, count)
            holder.generator = torch.Generator().manual_seed(key)
        try:
            yield
        finally:
            for holder in holders:
                holder.generator = None
