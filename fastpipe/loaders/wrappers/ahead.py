"""Prefetching for every wrapper: a pass that runs ahead of the user on a background thread."""

import atexit
import contextvars
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from fastpipe.device import Allocate
from fastpipe.device import streams as seam
from fastpipe.device.choice import DeviceLike, parse_device, resolve_device
from fastpipe.device.overwrites import OverwriteWatch
from fastpipe.device.transfer import StreamTransfer, Transfer
from fastpipe.loaders.samplers import is_accelerates
from fastpipe.loaders.stage import Mark, Pass, Stage, apply_transform
from fastpipe.loaders.wrappers.wrapper import layers_of

# Runs on the background thread, with the device and the side stream current. `transfer.move` takes
# host values to `transfer.device`.
Work = Callable[[Mark, Any, Transfer], Any]
# Runs on the consumer's thread and stream, with the batch on the target device.
Finish = Callable[[Mark, Any], Any]

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a time-out
_JOIN_SECONDS = 1.0  # a fetch from a foreign loader cannot be interrupted; it is left to end alone
_EXIT_SECONDS = 30.0
_WORKERS: "weakref.WeakSet[_Worker]" = weakref.WeakSet()
_THREAD = threading.local()


def seconds_behind_device() -> float:
    """How long this thread has waited for batches while its device was still running steps.

    A loop that never synchronises is held back here by the GPU, so this is not the loader's fault.
    """
    return getattr(_THREAD, "seconds_behind_device", 0.0)


def on_users_thread(call: Callable[[], object]) -> None:
    """Have the thread that takes the batches run `call`, while it waits for one."""
    if (worker := getattr(_THREAD, "worker", None)) is None:
        call()
    else:
        worker.hand_back(call)


class Feed:
    """Opens a wrapper's passes, each with a background thread and, on CUDA, a side stream.

    Feeds nest in any order. The inner one hands its batches to the outer one's side stream, just
    as it would to the user's stream, and nothing that is on the device is copied again.
    """

    def __init__(self, device: DeviceLike) -> None:
        self.wanted = parse_device(device)

    @property
    def device(self) -> torch.device:
        """Where a pass opened now would deliver. Ask on the consumer's thread."""
        return resolve_device(self.wanted)

    def open(
        self,
        inner: Stage,
        work: Work,
        *,
        depth: int = 2,
        finish: Finish | None = None,
        allocate: Allocate | None = None,
    ) -> Pass:
        """Open a pass of `inner`, and apply `work` to its batches, up to `depth` ahead."""
        device = self.device
        streams = seam.streams_for(device)
        layers = layers_of(inner)
        is_tied = streams is None and any(map(_needs_users_thread, layers))
        # Accelerate syncs gradients and trims metrics when its last batch is read: not early.
        if any(map(is_accelerates, layers)) or is_tied:
            depth = 0
        if streams is None:
            return _AheadPass(inner.open_pass(allocate), Transfer(device), work, finish, depth)
        source = inner.open_pass(streams.empty_pinned)
        return _AheadPass(source, StreamTransfer(streams, ahead=depth > 0), work, finish, depth)


def _needs_users_thread(layer: Any) -> bool:
    """Whether it works on a device such as MPS, where two threads at once abort the process."""
    device = getattr(layer, "device", None) if isinstance(layer, Stage) else None
    return isinstance(device, torch.device) and device.type not in ("cpu", "cuda")


class _AheadPass:
    """The user's end of the queue. The thread does not refer to it, so dropping it stops that."""

    def __init__(
        self, source: Pass, transfer: Transfer, work: Work, finish: Finish | None, depth: int
    ) -> None:
        self._transfer = transfer
        self._finish = finish
        self._worker = (
            _Worker(source, transfer, work, depth) if depth else _Inline(source, transfer, work)
        )
        self._stop = weakref.finalize(self, self._worker.stop)

    def __next__(self) -> tuple[Mark, Any]:
        mark, sealed = self._worker.take()
        batch = self._transfer.hand_over(sealed)
        return mark, batch if self._finish is None else apply_transform(self._finish, mark, batch)

    def close(self) -> None:
        self._stop()


class _Inline:
    """Stands in for `_Worker` where reading ahead is unsafe, and works on the user's thread."""

    def __init__(self, source: Pass, transfer: Transfer, work: Work) -> None:
        self._source, self._transfer, self._work = source, transfer, work

    def take(self) -> tuple[Mark, Any]:
        self._transfer.settle()
        mark, batch = next(self._source)
        return mark, self._transfer.seal(apply_transform(self._work, mark, batch, self._transfer))

    def stop(self) -> None:
        self._source.close()


class _Worker:
    """Uses `SimpleQueue`s and no lock, since the garbage collector may call `stop` anywhere."""

    def __init__(self, source: Pass, transfer: Transfer, work: Work, depth: int) -> None:
        self._source = source
        self._transfer = transfer
        self._work = work
        self._depth = depth
        self._stopped = False
        self._started = False
        self._asked: SimpleQueue[seam.DeviceEvent] = SimpleQueue()  # a device event for each `take`
        self._results: SimpleQueue[tuple[Mark, Any] | BaseException | Callable[[], object]]
        self._results = SimpleQueue()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()  # of `hand_back`
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, torch.is_grad_enabled()),
            name="fastpipe-ahead",
            daemon=True,
        )
        _WORKERS.add(self)

    def take(self) -> tuple[Mark, Any]:
        asked_at, steps = time.perf_counter(), self._transfer.steps_so_far()
        self._asked.put(steps)
        if not (self._started or self._stopped):
            # Not in `__init__`: after a Ctrl-C there, nothing could stop the thread.
            self._started = True
            self._thread.start()
        while not self._stopped:
            try:
                result = self._results.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if callable(result):
                self._run_handed_back(result)
                continue
            if isinstance(result, BaseException):
                self.stop()
                try:
                    raise result
                finally:
                    del result  # or the exception and this frame would keep each other alive
            if (behind := self._transfer.last_seen_busy(steps) - asked_at) > 0:
                _THREAD.seconds_behind_device = seconds_behind_device() + behind
            return result
        raise StopIteration

    def hand_back(self, call: Callable[[], object]) -> None:
        self._results.put(call)
        if (error := self._outcomes.get()) is not None:
            try:
                raise error
            finally:
                del error

    def _run_handed_back(self, call: Callable[[], object]) -> None:
        try:
            on_users_thread(call)  # this may be an outer wrapper's thread
        except BaseException as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._asked.put(None)
        self._outcomes.put(GeneratorExit())
        self._close_source()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
        self._transfer.close()
        with suppress(Empty):
            while True:
                self._results.get_nowait()

    def wait_while_busy(self, deadline: float) -> None:
        """Wait while the thread uses the CPU. A blocked one may never end, and does no harm."""
        while self._thread.is_alive() and time.monotonic() < deadline:
            before = time.process_time()
            self._thread.join(_POLL_SECONDS)
            if time.process_time() - before < _POLL_SECONDS / 50:
                return

    def _close_source(self) -> None:
        with suppress(ValueError):  # a running generator; the thread closes it as it ends
            self._source.close()

    def _run(self, grad_enabled: bool) -> None:
        _THREAD.worker = self
        try:
            torch.set_grad_enabled(grad_enabled)
            self._transfer.start()
            try:
                self._produce()
            finally:
                self._transfer.settle()
                self._close_source()
        except BaseException as error:
            if not self._stopped:
                self._results.put(error)

    def _produce(self) -> None:
        transfer, watch = self._transfer, OverwriteWatch(self._depth)
        steps, random_state = self._asked.get(), transfer.random_state()
        if self._stopped:
            return
        first = self._make(watch, steps)
        # The user was waiting, so if the GPU's random state has changed, the loader drew numbers.
        # During a step its draws would mix with dropout's, or break a CUDA graph's capture. So such
        # a loader runs only while the user waits for a batch.
        room = self._depth if transfer.random_state() == random_state else 0
        # Steps that are queued on the GPU keep their batches alive, so stay within `depth` of it.
        queued = deque([steps], maxlen=1 + self._depth - room)
        self._results.put(first)
        del first
        while True:
            transfer.settle()
            if room:
                room -= 1
            elif not self._stopped:
                queued.append(self._asked.get())
            if self._stopped:
                return
            self._results.put(self._make(watch, queued[0]))

    def _make(self, watch: OverwriteWatch, steps: seam.DeviceEvent) -> tuple[Mark, Any]:
        watch.before_fetch()
        mark, batch = next(self._source)
        watch.after_fetch()
        if self._stopped:
            raise StopIteration
        self._transfer.receive(batch)
        self._transfer.wait_for(steps)
        batch = apply_transform(self._work, mark, batch, self._transfer)
        watch.check(batch)
        return mark, self._transfer.seal(batch)


@atexit.register
def _end_workers() -> None:
    """A thread that is inside torch when the interpreter goes down aborts the process."""
    workers, deadline = list(_WORKERS), time.monotonic() + _EXIT_SECONDS
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.wait_while_busy(deadline)
