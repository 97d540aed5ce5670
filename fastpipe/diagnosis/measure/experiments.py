"""The timed loops: the real one, the loader alone, and the step replayed on loaded batches.

They alternate, so that a change in the machine's speed affects them all alike.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from fastpipe.batches.tensors import move_blocking
from fastpipe.diagnosis.measure.batch_stream import BatchStream
from fastpipe.diagnosis.measure.clock import Block, Clock, Elapsed, Run, without_stalls
from fastpipe.diagnosis.measure.loaders import LoaderFacts, end_workers
from fastpipe.diagnosis.measure.measurements import Measurements, Timing
from fastpipe.diagnosis.measure.replay import (
    MOST_BYTES,
    Replay,
    Step,
    bytes_of,
    copy_batch,
    describe,
)

# Shares of the budget.
BLOCK = 0.025
_WARM_UP = 0.05
_ROUNDS_END = 0.75

_LATE_REPLAYS = 4
_MOST_KEPT = 16
_KEPT_FROM_ONE_PASS = 2


class Experiments:
    def __init__(self, stream: BatchStream, loader: LoaderFacts, step: Step, clock: Clock) -> None:
        self._stream, self._step, self._clock = stream, step, clock
        # These decide how many steps are taken, so every rank must use the same values.
        one_pass, batches, workers, queue = map(
            int,
            clock.reduce_max(loader.one_pass, loader.batches or 0, loader.workers, loader.queue),
        )
        self._loader = replace(
            loader, one_pass=bool(one_pass), batches=batches, workers=workers, queue=queue
        )
        self._blocks: defaultdict[str, list[Block]] = defaultdict(list)
        self._unit = BLOCK * clock.budget
        self._ended = False  # on any rank
        # A loader that fills its queue slowly would disturb the replays, so those then run last.
        self._fills_slowly = False
        self._rough_step = 0.0
        self._on_device: Replay | None = None
        self._moves, self._refused = True, False
        self.notes: list[str] = []
        clock.say("loading the first batch")
        stream.advance()
        if self._check_loader():
            raise ValueError(
                f"The loader yielded no batch{' on some rank' if clock.shared else ''}. "
                + (
                    "An iterator can be read only once: pass a new one."
                    if loader.one_pass
                    else "Is its dataset empty, or smaller than a batch with drop_last=True?"
                )
            )
        self._startup = stream.starting
        self.on_host = Replay(step, [copy_batch(stream.batch)], clock)

    @property
    def replay(self) -> Replay:
        """The step on loaded batches, which are on the device already if it accepts that."""
        return self._on_device or self.on_host

    def run(self) -> Measurements:
        clock = self._clock
        clock.say("warming up")
        self._keep_batches()
        warm = clock.block(self.on_host.run, _WARM_UP * clock.budget, burst=2)
        self._rough_step = warm.seconds / warm.steps
        shapes = {str(describe(batch)) for batch in self.on_host.batches}
        (varied,) = clock.reduce_max(len(shapes) > 2)  # one may be an epoch's short last batch
        for number in itertools.count(1):
            clock.say(f"timing the loader and the step, round {number}")
            began = clock.spent
            self._round()
            end = _ROUNDS_END - self._fills_slowly * _LATE_REPLAYS * BLOCK
            if clock.spent + (clock.spent - began) / 2 > end * clock.budget:
                break
            if varied and not self._loader.one_pass:
                self._keep_batches()  # other shapes, so that the noise includes their effect
        restart = self._restart_per_step()
        self._contend()
        self._stream.close()
        end_workers(self._loader)
        for done in range(_LATE_REPLAYS if self._fills_slowly else 0):
            if done < 2 or clock.has_left(_LATE_REPLAYS * self._rough_step):
                self._replays()
        real = self._blocks["real"]
        waiting = sum(block.waited for block in real) / max(1, sum(block.steps for block in real))
        host_replay = self._timing("host")
        assert host_replay is not None
        return Measurements(
            device=str(clock.device),
            real=self._timing("real", restart),
            host_replay=host_replay,
            device_replay=self._timing("device") if self._on_device else None,
            loader_alone=self._timing("alone", restart),
            contended=self._timing("contended"),
            waiting=waiting + restart,
            restart=restart,
            batch_refused_on_device=self._refused,
        )

    def _round(self) -> None:
        block, loader, unit = self._clock.block, self._loader, self._unit
        burst = loader.workers or 1
        most = loader.queue + 4 * burst if loader.one_pass else math.inf
        load = 0.0
        # A loader that may soon run out gives its first batches to the real loop.
        if not self._ended and (self._blocks["real"] or not loader.one_pass):
            if loader.queue:  # first discard the batches that were made during the replays
                block(self._alone, unit / 2, burst=burst, queued=loader.queue, most=most)
            alone = self._record("alone", self._alone, burst=burst, most=most)
            load = alone.seconds / max(1, alone.steps)
        self._fills_slowly |= loader.queue * load > 2 * unit and not loader.one_pass
        refill = min(2 * unit, loader.queue * load)
        # A loader that is far slower than the step never fills its queue, so do not wait for that.
        never_ahead = load > 2 * self._rough_step and burst * load > 2 * unit
        if loader.queue and not self._ended and not never_ahead:
            block(self._real, refill, burst=burst)  # untimed, to reach a steady state
        for _ in range(2):
            if not self._ended:
                self._record("real", self._real, burst=burst)
        if not self._fills_slowly:
            if loader.queue and not self._ended:
                block(self.replay.run, refill)  # untimed, until the loader's queue is full
            for _ in range(2):
                self._replays()

    def _replays(self) -> None:
        self._record("host", self.on_host.run)
        if self._on_device:
            self._record("device", self._on_device.run)

    def _record(self, name: str, run: Run, burst: int = 1, most: float = math.inf) -> Block:
        block = self._clock.block(run, self._unit, burst=burst, most=most)
        if block.steps:
            self._blocks[name].append(block)
        return block

    def _timing(self, name: str, extra: float = 0.0) -> Timing | None:
        kept = without_stalls(self._blocks[name])
        blocks = [(block.seconds + extra * block.steps, block.steps) for block in kept]
        return Timing.of_blocks(blocks) if blocks else None

    def _real(self, count: int) -> Elapsed:
        return self._draw(count, self._step)

    def _alone(self, count: int) -> Elapsed:
        return self._draw(count, None)

    def _draw(self, count: int, use: Step | None) -> Elapsed:
        stream = self._stream
        waited, starting = stream.waited, stream.starting

        def loop() -> None:
            for _ in range(count):
                if not stream.ended:
                    # The step comes first, so that even the last load overlaps the device's work.
                    if use is not None:
                        use(stream.batch)
                    stream.advance()
                elif use is self._step and self._clock.shared:
                    self.on_host.run(1)  # the other ranks expect this step
                else:
                    return

        seconds = self._clock.time(loop) - (stream.starting - starting)
        return Elapsed(seconds, stream.waited - waited, self._check_loader())

    def _check_loader(self) -> bool:
        """Whether it has ended on any rank. Its error is raised here, on all ranks at once."""
        stream = self._stream
        ended, failed = self._clock.reduce_max(stream.ended, stream.error is not None)
        if failed:
            raise stream.error or RuntimeError("The loader failed on another rank: see its log.")
        self._ended = bool(ended)
        return self._ended

    def _keep_batches(self) -> None:
        """Copy a few batches from the loader, to replay."""
        kept: list[Any] = []
        (size,) = self._clock.reduce_max(max(1, bytes_of(self.on_host.batches[0])))
        most = _KEPT_FROM_ONE_PASS if self._loader.one_pass else _MOST_KEPT
        self._clock.block(
            lambda count: self._draw(count, lambda batch: kept.append(copy_batch(batch))),
            self._unit * 2,
            burst=self._loader.workers or 1,
            most=min(most, max(1, MOST_BYTES // int(size)), self._loader.batches or most),
        )
        self.on_host = Replay(self._step, kept or self.on_host.batches, self._clock)
        self._move_batches()

    def _move_batches(self) -> None:
        clock, batches = self._clock, self.on_host.batches
        (on_host,) = clock.reduce_max(any(leaf.device == "cpu" for leaf in describe(batches[0])))
        if clock.device.type == "cpu" or not on_host or not self._moves:
            return
        self._on_device = None  # frees the batches moved before
        try:
            moved = [move_blocking(copy_batch(batch), clock.device) for batch in batches]
            self._on_device = Replay(self._step, moved, clock)
            self._on_device.run(1)
        except torch.cuda.OutOfMemoryError as error:
            if clock.shared:  # the other ranks have gone on
                raise
            self._on_device, self._moves = None, False
            self.notes.append(f"The copy was not timed, for lack of room: {brief(error)}")
        except Exception as error:  # it has just run on the same batch on the host
            self._on_device, self._moves, self._refused = None, False, True
            self.notes.append(f"On a batch already on the device, the step raised {brief(error)}")

    def _restart_per_step(self) -> float:
        """The time to start an epoch, divided by its steps. The slower first start is left out."""
        stream, clock, real = self._stream, self._clock, self._timing("real")
        length, startup, restarted = clock.reduce_max(
            stream.epoch_length or self._loader.batches or 0, self._startup, stream.starts > 1
        )
        if self._ended or not length or not real or self._loader.one_pass:
            return 0.0
        if not restarted and startup / length > 0.02 * real.seconds:
            if not clock.has_left(startup):
                self.notes.append(
                    f"The first batch took {startup:.1f} s, and no second epoch was timed. If "
                    "every epoch starts so slowly, the loader costs more than is shown."
                )
                return 0.0
            stream.close()
            self._alone(1)
        return (
            clock.reduce_max((stream.starting - self._startup) / max(1, stream.starts - 1))[0]
            / length
        )

    def _contend(self) -> None:
        """Time the replayed step while another thread loads batches, as a prefetcher would."""
        clock, stream = self._clock, self._stream
        # A loader's collectives would race with the step's, and MPS is not safe across threads.
        if clock.shared or self._ended or stream.one_pass or clock.device.type == "mps":
            return
        if not clock.has_left(4 * self._rough_step):
            self.notes.append("Whether loading slows the step was not timed, for lack of time.")
            return
        with stream.read_beside(clock.device) as ask:

            def step(batch: Any) -> None:
                ask()
                self._step(batch)

            beside = Replay(step, self.replay.batches, clock)

            def run(count: int) -> Elapsed:
                starting = stream.starting
                return Elapsed(beside.run(count).seconds - (stream.starting - starting))

            for _ in range(2):
                self._record("contended", run)
        if stream.ended:
            self._blocks["contended"].clear()
        if stream.error:
            self.notes.append(f"Read from another thread, the loader raised {brief(stream.error)}")


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
