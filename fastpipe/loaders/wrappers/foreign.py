"""Makes a stage of an iterable that is not ours: a DataLoader, a list, a generator."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from fastpipe.device import Allocate
from fastpipe.errors import warn
from fastpipe.loaders.stage import Mark, Pass, Stage
from fastpipe.loaders.wrappers.epochs import (
    SamplerView,
    epoch_sampler,
    is_accelerates,
    sampler_epoch,
)
from fastpipe.support.arguments import whole_number

STATE_FORMAT = "fastpipe.wrapper"
STATE_VERSION = 1
_UNREPEATABLE = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@dataclass
class _Position:
    """What a checkpoint would hold."""

    epoch: int = 0
    batch: int = 0
    loader_state: Any = None  # the loader's own state after that many batches, if it has one
    begun: bool = False  # a pass has used this position, so the next one starts the next epoch
    sampler_epoch: int | None = None  # the sampler's epoch when last seen
    follows_sampler: bool = False  # someone calls the sampler's `set_epoch`


class ForeignLoader(Stage):
    """Counts epochs and batches for a loader that has no marks of its own."""

    def __init__(self, loader: Iterable[Any]) -> None:
        _check_is_loader(loader)
        self.loader: Any = loader
        self._stateful = _is_stateful(loader)
        self._position = _Position(sampler_epoch=0)
        self._latest: _Progress | None = None
        # An abandoned pass may still be inside the loader when the next one starts.
        self._turn = threading.RLock()

    @property
    def sampler(self) -> Any:
        """The loader's sampler, or else a stand-in that only takes `set_epoch`."""
        sampler = getattr(self.loader, "sampler", None)
        return SamplerView(None, set_epoch=self.set_epoch) if sampler is None else sampler

    @property
    def batch_sampler(self) -> Any:
        """Lightning calls `batch_sampler.sampler.set_epoch` too, so we hear of every epoch here."""
        real = getattr(self.loader, "batch_sampler", None)
        if real is None:
            return None
        listener = SamplerView(getattr(real, "sampler", None), set_epoch=self.set_epoch)
        return SamplerView(real, sampler=listener)

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        self._follow_sampler()
        if self._position.begun:
            epoch = self._position.epoch + (not self._position.follows_sampler)
            self._start_of(epoch)
        position = self._position
        position.begun = True
        with self._turn:
            iterator, earlier = iter(self.loader), self._latest
            # Persistent workers share one iterator, from which an open pass would take batches.
            if earlier and earlier.iterator_id == id(iterator) and isinstance(self.loader, Sized):
                earlier.overtaken = True
            self._latest = progress = _Progress(id(iterator))
        batches = self._batches(iterator, replace(position), progress)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        return _ForeignPass(self, batches, progress, Mark(position.epoch, rank, position.batch))

    def record_delivery(self, mark: Mark) -> None:
        position = self._position
        if mark.epoch == position.epoch:
            position.begun = True  # Lightning may name an epoch after fetching its first batch
            position.batch, position.loader_state = mark.batch + 1, mark.progress

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        position, latest = replace(self._position), self._latest
        loader_state = self._snapshot()
        try:
            yield
        finally:
            self._position, self._latest = position, latest
            if self._stateful and not position.begun:
                self.loader.load_state_dict(position.loader_state or loader_state)

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch")
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(epoch)
        elif (sampler := epoch_sampler(self.loader)) is not None:
            sampler.set_epoch(epoch)
        if self._position.begun or epoch != self._position.epoch:  # else keep a resumed position
            self._start_of(epoch)
        self._position.sampler_epoch = sampler_epoch(self.loader)
        self._position.follows_sampler = False

    def state_dict(self) -> dict[str, Any]:
        self._follow_sampler()
        position = self._position
        ended = position.begun and position.batch == self._epoch_length()
        state = {
            "format": STATE_FORMAT,
            "version": STATE_VERSION,
            "epoch": position.epoch + ended,
            "batch": 0 if ended else position.batch,
            "sampler_epoch": position.sampler_epoch,
        }
        if self._stateful:
            unread = position.loader_state is None and not position.begun
            state["loader"] = self._snapshot() if unread else position.loader_state
        return state

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            if not self._stateful:
                raise ValueError(
                    "this state was not saved by a wrapper around such a loader: load it into the "
                    "same chain of loaders that saved it"
                )
            self.loader.load_state_dict(state)  # saved before the loader was wrapped
            self._start_of(self._position.epoch)
            return
        if whole_number(state.get("version"), "the state's version") > STATE_VERSION:
            raise ValueError(
                f"this state has version {state['version']}, and this fastpipe reads up to "
                f"{STATE_VERSION}: upgrade fastpipe"
            )
        epoch, batch = (whole_number(state.get(k), f"the state's {k}") for k in ("epoch", "batch"))
        loader_state = state.get("loader") if self._stateful else None
        if (
            state.get("sampler_epoch") is not None
            and (sampler := epoch_sampler(self.loader)) is not None
        ):
            sampler.set_epoch(state["sampler_epoch"])
        if is_accelerates(self.loader):
            self.loader.set_epoch(epoch)
        if loader_state is not None:
            self.loader.load_state_dict(loader_state)
        elif batch and _shuffles_unrepeatably(self.loader):
            warn(
                f"resuming after batch {batch} of a loader that cannot repeat its shuffle: the "
                "rest of this epoch has the right length, but other samples. For an exact resume "
                "use ZarrChunkLoader, PreloadedLoader or torchdata's StatefulDataLoader."
            )
        self._position = _Position(
            epoch, batch, loader_state, sampler_epoch=sampler_epoch(self.loader)
        )

    def __len__(self) -> int:
        return len(self.loader)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_turn"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock())

    def _batches(
        self, iterator: Iterator[Any], start: _Position, progress: "_Progress"
    ) -> Iterator[tuple[Any, Any]]:
        """Each batch with the loader's state just after it, since the loader will run ahead."""
        count = start.batch
        if start.loader_state is None:
            iterator = islice(iterator, count, None)  # no way to seek but to read
        for batch in iterator:
            count += 1
            yield batch, self._snapshot()
        if count == 0 and start.loader_state is not None:
            # Saved after an epoch's last batch, the loader had yet to notice that epoch's end.
            yield from self._batches(iter(self.loader), _Position(), progress)
        else:
            progress.length = count

    def _snapshot(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self._stateful else None

    def _start_of(self, epoch: int) -> None:
        self._position = replace(self._position, epoch=epoch, batch=0, begun=False)
        self._position.loader_state = None

    def _epoch_length(self) -> int | None:
        if self._latest is not None and self._latest.length is not None:
            return self._latest.length
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):
            return None

    def _follow_sampler(self) -> None:
        """Users and Lightning call `set_epoch` on the sampler itself, which tells nobody."""
        epoch = sampler_epoch(self.loader)
        if epoch is not None and epoch != self._position.sampler_epoch:
            if epoch != self._position.epoch or self._position.begun:
                self._start_of(epoch)
            self._position.follows_sampler = True
        self._position.sampler_epoch = epoch


@dataclass
class _Progress:
    iterator_id: int  # a reference would keep the loader's workers alive
    overtaken: bool = False  # a newer pass has started the same iterator again
    length: int | None = None  # known once the pass has run out


class _ForeignPass:
    """May be closed from any thread, even while another is inside the loader."""

    def __init__(
        self,
        stage: ForeignLoader,
        batches: Iterator[tuple[Any, Any]],
        progress: _Progress,
        first: Mark,
    ) -> None:
        self._turn, self._progress = stage._turn, progress
        self._batches: Iterator[tuple[Any, Any]] = batches
        self._epoch, self._rank, self._count = first.epoch, first.rank, first.batch

    def __next__(self) -> tuple[Mark, Any]:
        with self._turn:
            if self._progress.overtaken and self._progress.length is None:
                raise RuntimeError(
                    "a newer pass has restarted the wrapped loader, which has only one iterator, "
                    "as with persistent_workers=True. Give each loop a loader of its own."
                )
            batch, loader_state = next(self._batches)
        self._count += 1
        return Mark(self._epoch, self._rank, self._count - 1, loader_state), batch

    def close(self) -> None:
        # Dropped and not closed: the iterator may be the user's own generator, or a DataLoader's
        # persistent one. Any other ends with its last reference.
        self._batches = iter(())


def _check_is_loader(loader: Any) -> None:
    is_dataset = isinstance(loader, torch.utils.data.Dataset) and not isinstance(loader, Iterable)
    is_batch = isinstance(loader, Mapping | str | bytes | torch.Tensor | np.ndarray)
    if (
        is_dataset
        or is_batch
        or not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__"))
    ):
        raise TypeError(
            f"expected a loader, that is, an iterable of batches; got {type(loader).__name__}. "
            "Give data to ZarrChunkLoader, PreloadedLoader or a DataLoader first, and wrap that."
        )


def _shuffles_unrepeatably(loader: Any) -> bool:
    holders = [loader]  # a batch sampler may itself be wrapped, to share it among ranks
    while len(holders) < 3 and (inner := getattr(holders[-1], "batch_sampler", None)) is not None:
        holders.append(inner)
    samplers = (getattr(holder, "sampler", None) for holder in holders)
    return any(isinstance(s, _UNREPEATABLE) and not hasattr(s, "set_epoch") for s in samplers)


def _is_stateful(loader: Any) -> bool:
    # Accelerate's loaders have these methods even where they do not work.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and bool(getattr(loader, "use_stateful_dataloader", True))
