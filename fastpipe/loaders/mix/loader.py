"""The epochs, the state and the passes of a Mix.

Each loader is read as one endless stream of its epochs. How far a stream has got follows from the
mix's own epoch and batch, so `set_epoch` and `skip` need no state. From one whole pass to the
next, the streams simply stay open.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, cast

from fastpipe.batches.joining import join, with_source_index
from fastpipe.device import Allocate
from fastpipe.device.buffers import BufferPool
from fastpipe.loaders.cursor import Cursor
from fastpipe.loaders.frameworks import show_to_ray
from fastpipe.loaders.mix.stream import LoaderStream, unseeded_in
from fastpipe.loaders.ranks import EpochComparison, group_size
from fastpipe.loaders.samplers import SamplerEpoch, ShardingView
from fastpipe.loaders.seeds import Seed
from fastpipe.loaders.stage import Mark, Pass, Stage
from fastpipe.loaders.wrappers.wrapper import Wrapper, layers_of
from fastpipe.plan.choices import batches_before, choices
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.sampled import COMPARED_AT, length_of
from fastpipe.plan.weights import shares_of
from fastpipe.support.arguments import whole_number
from fastpipe.support.per_process import PerProcess
from fastpipe.support.versioned import VersionedFormat

_STATE = VersionedFormat("fastpipe.mix", 1, "a Mix's state", "Pass what state_dict() returned.")


class _MixPlace(NamedTuple):
    epoch: int
    batches: int = 0
    sampler_epoch: None = None
    inner: tuple[Any, ...] | None = None  # each loader's place. None leaves them to be worked out.


class Mix(Stage):
    """Joins one batch from each loader, or with `weights` takes each batch from one of them.

    Args:
        loaders: any loaders. One that runs out starts its next epoch.
        weights: each loader's share of the batches.
        steps: the batches in an epoch. None is the first loader's length, or with `weights` the
            sum of all their lengths.
        seed: fixes the choice of loaders, and stands in for torch's global generator in them. None
            draws one from torch, and with `weights` takes rank 0's.
    """

    batch_sampler = None  # Lightning reads it of a validation loader

    def __init__(
        self,
        loaders: Sequence[Iterable[Any]],
        *,
        weights: Sequence[float] | None = None,
        steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(loaders, list | tuple) or not loaders:
            raise TypeError(f"Mix takes a list of one or more loaders; got {loaders!r:.60}")
        self.loaders: list[Any] = list(loaders)
        self._stages = stages = [Wrapper(loader).inner for loader in loaders]
        if len({id(layers_of(loader)[-1]) for loader in loaders}) < len(loaders):
            raise ValueError("Mix has the same loader twice: make a second one, or use weights=")
        self.weights = None if weights is None else [float(weight) for weight in weights]
        self._steps = None if steps is None else whole_number(steps, "steps", least=1)
        if self.weights is not None:
            if len(self.weights) != len(loaders):
                raise ValueError(f"weights needs one entry for each of the {len(loaders)} loaders")
            shares_of(self.weights, 1)
            if steps is None and None in map(length_of, stages):
                raise TypeError("A loader of this Mix has no length: pass steps= for an epoch's")
        self._is_led = weights is None and steps is None  # whether its epochs are the first's
        self._first_epochs = [stage.cursor.upcoming.epoch for stage in stages]
        self.cursor = Cursor(SamplerEpoch(), _MixPlace)
        self.cursor.set_epoch(self._first_epochs[0] if self._is_led else 0)
        self._given_world_size = stages[0]._given_world_size
        self._can_skip = all(stage._can_skip for stage in stages)
        self._uses_seed = weights is not None or any(map(unseeded_in, stages))
        ranks_to_agree = 1 if weights is None else self._given_world_size
        self._seed = Seed(seed if self._uses_seed else 0, ranks_to_agree)
        self._seed.announce(self._owner)
        self._epochs = EpochComparison()
        self._pool = BufferPool()
        self._kept_open: PerProcess[dict[tuple[int, int], list[LoaderStream]]] = PerProcess()
        self._lock: PerProcess[threading.RLock] = PerProcess()  # over the loaders' cursors
        self._loaded: _MixPlace | None = None  # while the loaders stand where a state put them
        show_to_ray(self)

    @property
    def dataset(self) -> Any:
        """The first loader's dataset."""
        return self.loaders[0].dataset

    @property
    def batch_size(self) -> Any:
        """Of a joined batch; or with `weights`, the first loader's. None if that is unknown."""
        sizes = [it.batch_size for it in self.loaders[: 1 if self.weights else None]]
        return None if None in sizes else sum(sizes)

    @property
    def sampler(self) -> Any:
        """The first loader's sampler, with the mix's `set_epoch`."""
        return ShardingView(cast(Any, self._stages[0]).sampler, set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if self._is_led:
            self._stages[0].set_epoch(epoch)

    def __len__(self) -> int:
        return self._steps or sum(map(len, self._stages[: None if self.weights else 1]))

    def __repr__(self) -> str:
        kinds = ", ".join(type(loader).__name__ for loader in self.loaders)
        return f"Mix([{kinds}], weights={self.weights}, steps={self._steps})"

    def open_pass(self, allocate: Allocate | None = None) -> Pass:
        seed, steps = self._seed.agree(self._owner), length_of(self)
        with self._lock.get(threading.RLock):
            if self._is_led:  # the user may have named the epoch to the first loader's sampler
                self.cursor.set_epoch(self._stages[0].cursor.upcoming.epoch)
            start = self.cursor.begin_pass()
            streams = self._kept_open.get(dict).pop(start[:2], None)
            self._close_streams()
            if streams is None:
                streams = self._streams_from(start)
            own = allocate if self.weights or len(streams) == 1 else None  # else the join takes it
            for stream, weight in zip(streams, self.weights or repeat(1.0), strict=False):
                stream.allocate, stream.key = own, derive_key(seed, start.epoch)
                if weight:
                    stream.start_reading()
            self.cursor.record(start._replace(inner=tuple(stream.place for stream in streams)))
        order: Iterator[int | None] = repeat(None)
        if self.weights is not None:
            order = islice(choices(self.weights, len(self), start.epoch, seed), start.batches, None)
        return _MixPass(self, streams, start, order, steps, allocate)

    def state_dict(self) -> dict[str, Any]:
        place, states = self.cursor.reached, []
        with self._lock.get(threading.RLock):
            for stage, inner in zip(self._stages, self._places(place), strict=True):
                with stage.cursor.kept():  # a wrapper of the mix may have read further
                    stage.cursor.record(inner)
                    states.append(stage.state_dict())
        position = {"epoch": place.epoch, "batches": place.batches, "length": length_of(self)}
        seed = {"seed": self._seed.agree(self._owner), "first_epochs": self._first_epochs}
        return {**_STATE.header(), **position, **self._settings(), **seed, "states": states}

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        _STATE.check(state, "This state")
        own = self._settings() | ({"seed": self._seed.value} if self._seed.is_given else {})
        if not self._uses_seed:
            own.pop("seed")
        for name, value in own.items():
            if state.get(name) != value:
                raise ValueError(
                    f"This state was saved by a different Mix. {name}: saved {state.get(name)!r}, "
                    f"now {value!r}. Restore that, or skip the state and call set_epoch()."
                )
        with _STATE.parsing("This state"):
            epoch, batches = (whole_number(state[name], name) for name in ("epoch", "batches"))
            seed, states = whole_number(state["seed"], "seed", None), state["states"]
            first_epochs = [whole_number(it, "an epoch") for it in state["first_epochs"]]
            if self.weights is not None and batches:  # on other ranks, an epoch has another length
                batches = batches * len(self) // state["length"]
        with self._lock.get(threading.RLock):
            self._close_streams()
            for stage, inner in zip(self._stages, states, strict=True):
                stage.load_state_dict(inner, strict=strict)
            self._seed.restore(seed)
            self._first_epochs = first_epochs
            places = tuple(stage.cursor.upcoming for stage in self._stages)
            self._loaded = _MixPlace(epoch, batches, None, places)
        self._resume_at(self._loaded)

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        # A DataLoader may have only one iterator, so its open pass is resumed afterwards instead.
        is_open = self.cursor.upcoming[:2] in self._kept_open.get(dict)
        can_restart = not any(isinstance(layer, Iterator) for layer in layers_of(self))
        if is_open and can_restart and self.cursor.upcoming[:2] == self.cursor.reached[:2]:
            self.load_state_dict(self.state_dict())
        kept = self._kept_open, self._loaded
        self._kept_open = PerProcess()
        with ExitStack() as stack:
            for context in (self.cursor.kept(), *(it.keeping_position() for it in self._stages)):
                stack.enter_context(context)
            try:
                yield
            finally:
                self._close_streams()
                self._kept_open, self._loaded = kept

    def close(self) -> None:
        super().close()
        self._close_streams()
        for stage in self._stages:
            stage.close()

    @property
    def _owner(self) -> str:
        return f"a Mix of {len(self.loaders)} loaders"

    def _settings(self) -> dict[str, Any]:
        return {"loaders": len(self.loaders), "weights": self.weights, "steps": self._steps}

    def _places(self, place: _MixPlace) -> Sequence[Any]:
        """Where each loader stands at this place, if every epoch before it was whole."""
        if place.inner is not None:
            return place.inner
        if streams := self._kept_open.get(dict).get(place[:2]):
            return [stream.place for stream in streams]
        steps = length_of(self) or 0
        epochs_run = place.epoch - self._first_epochs[0] * self._is_led
        taken = [epochs_run * steps + min(place.batches, steps)] * len(self.loaders)
        if self.weights is not None:
            plan = self.weights, steps, place.epoch, self._seed.agree(self._owner)
            counts = Counter(islice(choices(*plan), place.batches))
            taken = [int(n) + counts[number] for number, n in enumerate(batches_before(*plan))]
        places: list[Any] = []
        for stage, first, count in zip(self._stages, self._first_epochs, taken, strict=True):
            length = length_of(stage)
            epochs, batches = divmod(count, length) if length and steps else (epochs_run, 0)
            if self._is_led and not places:
                epochs, batches = epochs_run, place.batches
            places.append(stage.cursor.place_at(max(0, first + epochs), batches * stage._can_skip))
        return places

    def _streams_from(self, start: _MixPlace) -> list[LoaderStream]:
        is_loaded, self._loaded = start == self._loaded, None
        return [
            LoaderStream(
                stage,
                number,
                place,
                self._lock.get(threading.RLock),
                is_loaded=is_loaded,
                is_leading=self._is_led and number == 0,
                is_nested=any(isinstance(layer, Mix) for layer in layers_of(stage)),
            )
            for number, (stage, place) in enumerate(
                zip(self._stages, self._places(start), strict=True)
            )
        ]

    def _close_streams(self) -> None:
        kept = self._kept_open.get(dict)
        while kept:
            for stream in kept.popitem()[1]:
                stream.close()


class _MixPass:
    """Not a generator, since another thread may close it while it is waiting for a batch."""

    def __init__(
        self,
        mix: Mix,
        streams: list[LoaderStream],
        start: _MixPlace,
        order: Iterator[int | None],
        steps: int | None,
        allocate: Allocate | None,
    ) -> None:
        self._mix, self._start, self._order = mix, start, order
        self._streams = [streams]  # popped by whichever comes first, the epoch's end or `close`
        self._steps, self._count = steps, start.batches
        self._for_join = allocate or mix._pool.empty

    def __next__(self) -> tuple[Mark, Any]:
        mix, streams, epoch = self._mix, next(iter(self._streams), []), self._start.epoch
        if not streams or (not mix._is_led and self._count >= (self._steps or 0)):
            raise StopIteration
        choice = next(self._order)
        numbers = range(len(streams)) if choice is None else (choice,)
        try:
            taken = [streams[n].take() for n in numbers]
        except StopIteration:
            self._end_epoch()
            raise
        marks, parts = zip(*taken, strict=True)
        batch = parts[0] if len(parts) == 1 else join(parts, self._for_join)
        batch = with_source_index(batch, parts, numbers)
        self._count += 1
        is_last = self._count == self._steps
        if mix._is_led and mix._stages[0]._marks_its_end:
            is_last = marks[0].remainder is not None
        if is_last:
            self._end_epoch()
        place = _MixPlace(epoch + 1, 0) if is_last else _MixPlace(epoch, self._count)
        place = place._replace(inner=tuple(stream.place for stream in streams))
        checks = [mark.compare_ranks for mark in marks if mark.compare_ranks]
        made = self._count - self._start.batches
        if mix.weights and (made == COMPARED_AT or (is_last and made < COMPARED_AT)):
            checks.append(self._compare_ranks)
        compare = partial(_call_all, checks) if checks else None
        remainder = 0 if is_last else None
        source = marks[0].source if choice is None else (choice, *marks[0].source)
        return Mark(epoch, marks[0].rank, self._count - 1, place, remainder, compare, source), batch

    def close(self) -> None:
        with suppress(IndexError):
            for stream in self._streams.pop():
                stream.close()

    def _end_epoch(self) -> None:
        """Leave the streams open for the next pass, unless this one has been closed."""
        mix = self._mix
        with mix._lock.get(threading.RLock), suppress(IndexError):
            streams = self._streams.pop()
            if mix._is_led:
                streams[0].end_epoch()
            mix._close_streams()
            mix._kept_open.get(dict)[self._start.epoch + 1, 0] = streams

    def _compare_ranks(self) -> None:
        mix = self._mix
        if 1 < group_size() == (mix._given_world_size or group_size()):
            facts = {"seed": mix._seed.value, "length": self._steps, **mix._settings()}
            mix._epochs.require_same(mix._owner, self._start.epoch, facts)


def _call_all(checks: list[Callable[[], None]]) -> None:
    for check in checks:
        check()
