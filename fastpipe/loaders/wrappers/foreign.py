"""Makes a stage of an iterable that is not ours: a DataLoader, a list, a generator."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from fastpipe.device import Allocate
from fastpipe.loaders.cursor import Cursor
from fastpipe.loaders.generators import Generators
from fastpipe.loaders.ranks import group_rank
from fastpipe.loaders.sampler_draws import repeating_draws
from fastpipe.loaders.samplers import (
    SamplerView,
    ShardingView,
    draws_its_order,
    is_accelerates,
    is_stateful,
    sampler_epoch_of,
    samplers_of,
)
from fastpipe.loaders.stage import Mark, Pass, Stage
from fastpipe.loaders.wrappers.overlap import OverlapCheck
from fastpipe.plan.sampled import length_of
from fastpipe.support.arguments import whole_number
from fastpipe.support.per_process import PerProcess
from fastpipe.support.versioned import VersionedFormat

_STATE = VersionedFormat(
    name="fastpipe.wrapper",
    version=1,
    description="that of a wrapper around such a loader",
    advice="Load it into the same chain of loaders that saved it.",
)
_ENDED = object()


class _ForeignPlace(NamedTuple):
    epoch: int
    batches: int = 0
    sampler_epoch: int | None = None
    loader_state: Any = None  # the loader's own state after that many batches, if it has one
    draws: Any = None  # or else its random generators as the epoch began


class ForeignLoader(Stage):
    """Counts the epochs and batches of another library's loader, so that wrappers can resume."""

    _marks_its_end = False

    def __init__(self, loader: Iterable[Any]) -> None:
        _check_is_loader(loader)
        self.loader: Any = loader
        self.cursor = Cursor(sampler_epoch_of(loader), _ForeignPlace)
        if is_accelerates(loader):
            self.cursor.set_epoch(cast(Any, loader).iteration)
        self._stateful = is_stateful(loader)
        self._loaded: _ForeignPlace | None = None  # a loaded position, until a pass opens
        self._is_strict = True
        self._latest: _Claim | None = None
        self._can_skip = not self._stateful and _can_repeat(loader, None)
        self._overlap = OverlapCheck(loader)
        # An abandoned pass may still be inside the loader when the next one starts.
        self._lock: PerProcess[threading.RLock] = PerProcess()

    @property
    def sampler(self) -> Any:
        """The loader's sampler, or else a stand-in that only takes `set_epoch`."""
        sampler = getattr(self.loader, "sampler", None)
        return ShardingView(None, set_epoch=self.set_epoch) if sampler is None else sampler

    @property
    def batch_sampler(self) -> Any:
        """A proxy whose `sampler.set_epoch` is ours, since Lightning calls that for every epoch."""
        real = getattr(self.loader, "batch_sampler", None)
        if real is None:
            return None
        listener = SamplerView(getattr(real, "sampler", None), set_epoch=self.set_epoch)
        return SamplerView(real, sampler=listener)

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        lock, rank = self._lock.get(threading.RLock), group_rank()
        with lock:
            self._forget_unwanted_state()
            start, resumed, self._loaded = self.cursor.begin_pass(), self._loaded is not None, None
            (iterator, draws), earlier = self._iterate_from(start, rank), self._latest
            # Persistent workers share one iterator, from which an open pass would take batches.
            if earlier and earlier.iterator_id == id(iterator) and isinstance(self.loader, Sized):
                earlier.overtaken = True
            self._latest = claim = _Claim(id(iterator))
            if start.loader_state is None:  # now, since a wrapper may read ahead
                self.cursor.record(start._replace(loader_state=self._snapshot()))
        marked = self._marked(iterator, start, rank, resumed and self._is_strict, claim, draws)
        return _ForeignPass(marked, claim, lock)

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        self._forget_unwanted_state()
        kept, upcoming = (self._loaded, self._latest), self.cursor.upcoming
        unread = self._stateful and self.cursor.is_unread
        loader_state = upcoming.loader_state or self._snapshot()
        try:
            with self.cursor.kept():
                yield
        finally:
            self._loaded, self._latest = kept
            if unread:
                self.loader.load_state_dict(loader_state)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)
        is_set = any(sampler is self.loader for sampler in self.cursor.sampler.samplers)
        if hasattr(self.loader, "set_epoch") and not is_set:
            self.loader.set_epoch(epoch)
            self.cursor.sampler.poll()

    def state_dict(self) -> dict[str, Any]:
        self._forget_unwanted_state()
        epoch, batches, sampler_epoch, loader_state, draws = self.cursor.reached
        if self._stateful and loader_state is None and not batches:
            loader_state = self._snapshot()
        if batches and batches == length_of(self.loader):
            epoch, batches = epoch + 1, 0
        state = {
            **_STATE.header(),
            "epoch": epoch,
            "batch": batches,
            "sampler_epoch": sampler_epoch if batches else self.cursor.sampler.current,
        }
        if self._stateful:
            return {**state, "loader": loader_state}
        return {**state, "draws": draws} if batches and draws else state

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        is_ours = isinstance(state, Mapping) and state.get("format") == _STATE.name
        if self._stateful and not is_ours:  # the loader saved it before it was wrapped
            self._load(_ForeignPlace(self.cursor.reached.epoch), state)
            return
        _STATE.check(state, "This state")
        epoch, batch = (whole_number(state.get(k), f"the state's {k}") for k in ("epoch", "batch"))
        told = state.get("sampler_epoch")
        if told is not None:
            whole_number(told, "the state's sampler_epoch")
        loader_state = state.get("loader") if self._stateful else None
        draws = state.get("draws")
        if strict and batch and loader_state is None and not _can_repeat(self.loader, draws):
            raise ValueError(
                f"This state was saved after batch {batch} of a shuffle that the loader cannot "
                "repeat: by an earlier release, or with other persistent_workers. Pass "
                "strict=False to finish the epoch with as many batches, but of other samples."
            )
        self._is_strict = strict
        self._load(_ForeignPlace(epoch, batch, told, loader_state, draws), loader_state)

    def __len__(self) -> int:
        return len(self.loader)

    def _load(self, place: _ForeignPlace, loader_state: Any) -> None:
        self._resume_at(place)
        self._loaded = place
        with self._lock.get(threading.RLock):
            if is_accelerates(self.loader):
                self.loader.set_epoch(place.epoch)
            if loader_state is not None:
                self.loader.load_state_dict(loader_state)

    def _forget_unwanted_state(self) -> None:
        """If `set_epoch` has overruled a loaded state, start a pass so that the loader drops it."""
        loaded = self._loaded
        if loaded and loaded.loader_state is not None and self.cursor.upcoming is not loaded:
            self._loaded = None
            next(iter(self.loader), None)

    def _iterate_from(
        self, start: _ForeignPlace, rank: int
    ) -> tuple[Iterator[Any], Callable[[], Any]]:
        """The loader's iterator, and a function that gives its draws once it has made a batch."""
        if hasattr(self.loader, "_num_iter_calls"):  # Fabric's sets its sampler's epoch to this
            self.loader._num_iter_calls = start.epoch
        if self._stateful:
            return iter(self.loader), lambda: None
        plain = _plain_loader(self.loader)
        if start.draws:
            _set_workers_running(plain, start.draws["workers_ran"])
        workers = {"workers_ran": getattr(plain, "_iterator", None) is not None}
        with repeating_draws([plain, *samplers_of(self.loader)], rank, start.draws) as draws:
            iterator = iter(self.loader)
            for _ in range(start.batches):  # the only way to skip batches
                next(iterator, None)
            redrawn = draws() if start.batches else None

        def drawn() -> Any:
            found = redrawn if start.batches else draws()
            return found and found | workers

        return iterator, drawn

    def _marked(
        self,
        iterator: Iterator[Any],
        start: _ForeignPlace,
        rank: int,
        resumed: bool,
        claim: "_Claim",
        draws: Callable[[], Any],
    ) -> Iterator[tuple[Mark, Any]]:
        """Each mark holds the loader's state just after its batch, since the loader runs ahead."""
        epoch, count, told, loader_state, drawn = start
        comparison = self._overlap.watch()
        # Not a for loop, whose `iter()` would start Ray's loader, its own iterator, once more.
        while (batch := next(iterator, _ENDED)) is not _ENDED:
            if count == start.batches:
                self._check_sampler_stayed(told if resumed else None)
                drawn = draws()
            place = _ForeignPlace(epoch, count + 1, told, self._snapshot(), drawn)
            yield Mark(epoch, rank, count, place, None, comparison(batch)), batch
            count += 1
        if count == 0 and loader_state is not None:
            # The state was saved after an epoch's last batch, so that pass was empty. Run the next.
            start = start._replace(loader_state=None)
            yield from self._marked(iter(self.loader), start, rank, resumed, claim, draws)
        claim.ended = True

    def _snapshot(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self._stateful else None

    def _check_sampler_stayed(self, resumed_in: int | None) -> None:
        """Some loaders set their sampler's epoch in `iter()`. That matters only on resuming."""
        named = self.cursor.sampler.poll()
        if named is not None and resumed_in is not None and named < resumed_in:
            raise ValueError(
                f"The state was saved in epoch {resumed_in}, but the wrapped loader has set its "
                f"sampler back to epoch {named}, so samples would repeat. Leave the sampler's "
                "epoch to set_epoch, or pass strict=False to load_state_dict to go on."
            )


@dataclass
class _Claim:
    """Which iterator of the wrapped loader a pass reads, and whether it still may."""

    iterator_id: int  # a reference would keep the loader's workers alive
    overtaken: bool = False  # a newer pass has started the same iterator again
    ended: bool = False


class _ForeignPass:
    """May be closed from any thread, even while another is inside the loader."""

    def __init__(
        self, marked: Iterator[tuple[Mark, Any]], claim: _Claim, lock: "threading.RLock"
    ) -> None:
        self._marked, self._claim, self._lock = marked, claim, lock

    def __next__(self) -> tuple[Mark, Any]:
        with self._lock:
            if self._claim.overtaken and not self._claim.ended:
                raise RuntimeError(
                    "a newer pass has restarted the wrapped loader, which has only one iterator, "
                    "as with persistent_workers=True. Give each loop a loader of its own."
                )
            return next(self._marked)

    def close(self) -> None:
        # The iterator is dropped, not closed: it may be the user's own generator, or a DataLoader's
        # persistent one. Any other kind stops when its last reference goes.
        self._marked = iter(())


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
            "Give data to ChunkLoader, PreloadedLoader or a DataLoader first, and wrap that."
        )


def _plain_loader(loader: Any) -> Any:
    """The DataLoader inside one of Accelerate's or Fabric's, or else the loader itself."""
    return getattr(loader, "base_dataloader", getattr(loader, "_dataloader", loader))


def _set_workers_running(loader: Any, running: bool) -> None:
    """A DataLoader draws a number before its sampler does, unless its workers run already."""
    if getattr(loader, "persistent_workers", False) and hasattr(loader, "_iterator"):
        if not running:
            loader._iterator = None
        elif loader._iterator is None:
            with Generators(None).put_back():
                iter(loader)


def _can_repeat(loader: Any, draws: Any) -> bool:
    samplers = samplers_of(loader)
    if not any(map(draws_its_order, samplers)):
        return True
    keeps_workers = getattr(_plain_loader(loader), "persistent_workers", False)
    return bool(draws) and (keeps_workers or not draws["workers_ran"])
