"""Compressed zip entries that are wanted in parts, inflated once into a temporary file."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from fastpipe.errors import warn
from fastpipe.stores.base import ByteRange
from fastpipe.support.allocation import new_buffer
from fastpipe.support.per_process import PerProcess

MOST_BYTES = 16 * 2**30
_SHARE_OF_FREE_SPACE = 4


class _SpillFile:
    """An unnamed temporary file, so that even a killed process leaves nothing behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        free = shutil.disk_usage(tempfile.gettempdir()).free
        self.limit, self.used = min(MOST_BYTES, free // _SHARE_OF_FREE_SPACE), 0
        self.position = threading.Lock()  # held from a seek to the end of its read or write
        self.places: dict[Hashable, _SpillPlace] = {}


class _SpillPlace:
    def __init__(self, start: int) -> None:
        self.start, self.is_filled, self.filling = start, False, threading.Lock()


class _SpillState:
    def __init__(self) -> None:
        self.lock, self.has_warned = threading.Lock(), False
        self.current: _SpillFile | None = None


class Spill:
    """Shared by zips that were opened together. A full file is dropped, and a new one begun."""

    def __init__(self) -> None:
        self._state: PerProcess[_SpillState] = PerProcess()

    def read(
        self, name: Hashable, size: int, span: ByteRange, inflate: Callable[[], Iterable[Any]]
    ) -> memoryview:
        """Part of the entry `name`, whose `size` bytes `inflate` yields in pieces."""
        spilled, place = self._place(name, size)
        with place.filling:
            if not place.is_filled:
                at = place.start
                for piece in inflate():
                    _write(spilled, at, memoryview(piece))
                    at += len(piece)
                place.is_filled = True
        data = rest = new_buffer(span[1])
        with spilled.position:
            spilled.file.seek(place.start + span[0])
            while count := spilled.file.readinto(rest):
                rest = rest[count:]
        return data[: len(data) - len(rest)]

    def _place(self, name: Hashable, size: int) -> tuple[_SpillFile, _SpillPlace]:
        state = self._state.get(_SpillState)
        with state.lock:
            spilled = state.current = state.current or _SpillFile()
            if name not in spilled.places:
                if spilled.used and spilled.used + size > spilled.limit:
                    if not state.has_warned:
                        state.has_warned = True
                        warn(
                            "the zips' compressed entries do not fit the temporary folder, so they "
                            "are inflated again and again. Unpack them, or zip them with `zip -0`"
                        )
                    spilled = state.current = _SpillFile()
                spilled.places[name] = _SpillPlace(spilled.used)
                spilled.used += size
            return spilled, spilled.places[name]


def _write(spilled: _SpillFile, start: int, data: memoryview) -> None:
    try:
        with spilled.position:
            spilled.file.seek(start)
            while data:
                data = data[spilled.file.write(data) :]
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot inflate it into {tempfile.gettempdir()} ({error.strerror}): unpack the zip, "
            "or set TMPDIR to a folder with more room",
        ) from None
