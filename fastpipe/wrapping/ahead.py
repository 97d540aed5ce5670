"""The one way in which a wrapper works ahead: a pass that runs on a background thread."""

import contextvars
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from fastpipe.device import streams as seam
from fastpipe.device.choice import DeviceLike, parse_device, resolve_device
from fastpipe.device.overwrites import OverwriteWatch
from fastpipe.device.transfer import StreamTransfer, Transfer
from fastpipe.stage import Allocate, Mark, Pass, Stage

# Runs on the background thread, with the device and the side stream current. `transfer.move` takes
# host values to `transfer.device`.
Work = Callable[[Mark, Any, Transfer], Any]
# Runs on the consumer's thread and stream, with the batch on the target device.
Finish = Callable[[Mark, Any], Any]

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a time-out
_JOIN_SECONDS = 1.0  # a fetch from a foreign loader cannot be interrupted; it is left to end alone


class Feed:
    """A wrapper's way to its device. Keep one per wrapper: a stream per epoch strands memory.

    Feeds nest in any order. The inner one hands its batches to the outer one's side stream, just
    as it would to the user's stream, and nothing that is on the device is copied again.
    """

    def __init__(self, device: DeviceLike) -> None:
        self._wanted = parse_device(device)
        self._side_streams: dict[torch.device, seam.Stream] = {}

    @property
    def device(self) -> torch.device:
        """Where a pass opened now would deliver. Ask on the consumer's thread."""
        return resolve_device(self._wanted)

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
        if streams is None:
            return _AheadPass(inner.open_pass(allocate), Transfer(device), work, finish, depth)
        if device not in self._side_streams:
            self._side_streams[device] = streams.new_stream()
        source = inner.open_pass(streams.empty_pinned)
        transfer = StreamTransfer(streams, self._side_streams[device])
        return _AheadPass(source, transfer, work, finish, depth)

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self._wanted,)  # streams cannot be pickled


class _AheadPass:
    """The consumer's end. The thread holds no reference to it, so dropping it stops the thread."""

    def __init__(
        self, source: Pass, transfer: Transfer, work: Work, finish: Finish | None, depth: int
    ) -> None:
        self._transfer = transfer
        self._finish = finish
        self._worker = _Worker(source, transfer, work, depth)
        self._stop = weakref.finalize(self, self._worker.stop)  # also runs at exit

    def __next__(self) -> tuple[Mark, Any]:
        mark, sealed = self._worker.take()
        batch = self._transfer.hand_over(sealed)
        try:
            return mark, batch if self._finish is None else self._finish(mark, batch)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError("the transform raised StopIteration") from error

    def close(self) -> None:
        self._stop()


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
        try:
            batch = self._work(mark, batch, self._transfer)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError("the work on a batch raised StopIteration") from error
        watch.check(batch)
        self._results.put((mark, self._transfer.seal(batch)))
