"""The one way in which a wrapper works ahead: a pass that runs on a background thread."""

import atexit
import contextvars
import threading
import time
import weakref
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
from fastpipe.loaders.stage import Mark, Pass, Stage, apply_transform
from fastpipe.loaders.wrappers.epochs import is_accelerates
from fastpipe.loaders.wrappers.foreign import ForeignLoader
from fastpipe.loaders.wrappers.wrapper import Wrapper

# Runs on the background thread, with the device and the side stream current. `transfer.move` takes
# host values to `transfer.device`.
Work = Callable[[Mark, Any, Transfer], Any]
# Runs on the consumer's thread and stream, with the batch on the target device.
Finish = Callable[[Mark, Any], Any]

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a time-out
_JOIN_SECONDS = 1.0  # a fetch from a foreign loader cannot be interrupted; it is left to end alone
_EXIT_SECONDS = 30.0
_WORKERS: "weakref.WeakSet[_Worker]" = weakref.WeakSet()


class Feed:
    """A wrapper's way to its device. Keep one per wrapper: a stream per epoch strands memory.

    Feeds nest in any order. The inner one hands its batches to the outer one's side stream, just
    as it would to the user's stream, and nothing that is on the device is copied again.
    """

    def __init__(self, device: DeviceLike) -> None:
        self.wanted = parse_device(device)
        self._side_streams: dict[torch.device, seam.Stream] = {}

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
        if _ends_epochs_for_accelerate(inner) or (streams is None and _needs_users_thread(inner)):
            depth = 0
        if streams is None:
            return _AheadPass(inner.open_pass(allocate), Transfer(device), work, finish, depth)
        if device not in self._side_streams:
            self._side_streams[device] = streams.new_stream()
        source = inner.open_pass(streams.empty_pinned)
        side = self._side_streams[device] if depth else streams.current_stream()
        return _AheadPass(source, StreamTransfer(streams, side), work, finish, depth)

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self.wanted,)  # streams cannot be pickled


def _ends_epochs_for_accelerate(stage: Any) -> bool:
    """Read ahead, it would have gradients synced and metrics trimmed at the wrong batch."""
    while isinstance(stage, Wrapper | ForeignLoader):
        stage = stage.loader
    return is_accelerates(stage)


def _needs_users_thread(stage: Stage) -> bool:
    """Whether it works on a device such as MPS, where two threads at once abort the process."""
    device = getattr(stage, "device", None)
    if isinstance(device, torch.device) and device.type not in ("cpu", "cuda"):
        return True
    return isinstance(stage, Wrapper) and _needs_users_thread(stage.inner)


class _AheadPass:
    """The consumer's end. The thread holds no reference to it, so dropping it stops the thread."""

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
    """Does a worker's job on the consumer's thread, and so not ahead."""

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
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[tuple[Mark, Any] | BaseException] = SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, torch.is_grad_enabled()),
            name="fastpipe-ahead",
            daemon=True,
        )
        self._thread.start()
        _WORKERS.add(self)

    def take(self) -> tuple[Mark, Any]:
        while not self._stopped:
            try:
                result = self._results.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if isinstance(result, BaseException):
                self.stop()
                try:
                    raise result
                finally:
                    del result  # or the exception and this frame would keep each other alive
            self._taken.put(None)
            return result
        raise StopIteration

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._taken.put(None)
        self._close_source()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
        with suppress(Empty):
            while True:
                self._results.get_nowait()

    def wait_while_busy(self, deadline: float) -> None:
        """A thread that is merely blocked may never end, and does no harm."""
        while self._thread.is_alive() and time.monotonic() < deadline:
            before = time.process_time()
            self._thread.join(_POLL_SECONDS)
            if time.process_time() - before < _POLL_SECONDS / 50:
                return

    def _close_source(self) -> None:
        with suppress(ValueError):  # a running generator; the thread closes it as it ends
            self._source.close()

    def _run(self, grad_enabled: bool) -> None:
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
        room, watch = self._depth, OverwriteWatch(self._depth)
        while True:
            if room:
                room -= 1
            else:
                self._taken.get()
            if self._stopped:
                return
            self._produce_one(watch)
            self._transfer.settle()

    def _produce_one(self, watch: OverwriteWatch) -> None:
        watch.before_fetch()
        mark, batch = next(self._source)
        watch.after_fetch()
        if self._stopped:
            return
        self._transfer.receive(batch)
        batch = apply_transform(self._work, mark, batch, self._transfer)
        watch.check(batch)
        self._results.put((mark, self._transfer.seal(batch)))


@atexit.register
def _end_workers() -> None:
    """A thread that is inside torch when the interpreter goes down aborts the process."""
    workers, deadline = list(_WORKERS), time.monotonic() + _EXIT_SECONDS
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.wait_while_busy(deadline)
