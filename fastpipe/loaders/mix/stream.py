"""One loader of a Mix, read without end."""

import threading
from collections.abc import MutableMapping
from typing import Any

from fastpipe.batches.joining import SOURCE_INDEX
from fastpipe.device import Allocate
from fastpipe.loaders.stage import Mark, Pass, Stage


class LoaderStream:
    """One loader's epochs, end to end, from `place` on.

    Args:
        is_loaded: whether a state has put the loader at `place` already.
        is_leading: whether its epochs are the mix's. It then stops at the end of each.
        is_nested: whether it has a Mix inside, whose `source_index` gives way.
    """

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

    def open(self, allocate: Allocate | None) -> Pass:
        if self._pass is None:
            with self._lock:
                if not self._is_leading:
                    self._stage.set_epoch(self._epoch)
                if self._skip is not None:
                    self._stage.cursor.skip(self._skip)
                self._pass = self._stage.open_pass(allocate)
        return self._pass

    def take(self, allocate: Allocate | None) -> tuple[Mark, Any]:
        for _ in range(2):  # one pass may have nothing left
            try:
                mark, batch = next(self.open(allocate))
            except StopIteration:
                if self._is_closed or self._is_leading:
                    raise
                self.end_epoch()
                continue
            self.place = mark.progress
            with self._lock:
                self._stage.cursor.record(mark.progress)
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
        self.place = self._stage.cursor.place_at(self._epoch, 0)

    def close(self) -> None:
        self._is_closed = True
        if self._pass is not None:
            self._pass.close()
