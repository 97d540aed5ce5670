"""Entries that are wanted in parts but can only be read whole, kept in a temporary file.

They are the compressed entries of zips, and long row groups of images in parquet files.
"""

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
_SHARE_OF_FREE_SPACE, _SHARE_FOR_A_SAMPLE = 0.25, 0.75
_ARRAYS_OF_A_SAMPLE = 32

EntryName = tuple[Hashable, Hashable]  # of a file, and of one version of an entry in it


class _SpillFile:
    """An unnamed temporary file, so that even a killed process leaves nothing behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.free, self.used = shutil.disk_usage(tempfile.gettempdir()).free, 0
        self.position = threading.Lock()  # held from a seek to the end of its read or write
        self.places: dict[EntryName, _SpillPlace] = {}

    def has_room(self, name: EntryName, size: int) -> bool:
        """A few entries of one source get a higher limit, since each sample may read them all."""
        limit = min(MOST_BYTES, self.free * _SHARE_OF_FREE_SPACE)
        if len(self.places) < _ARRAYS_OF_A_SAMPLE and all(at[0] == name[0] for at in self.places):
            limit = self.free * _SHARE_FOR_A_SAMPLE
        return not self.used or self.used + size <= limit


class _SpillPlace:
    def __init__(self, start: int) -> None:
        self.start, self.is_filled, self.filling = start, False, threading.Lock()


class _SpillState:
    def __init__(self) -> None:
        self.lock, self.has_warned = threading.Lock(), False
        self.current: _SpillFile | None = None
        self.inflated: set[int] = set()  # hashes of the names unpacked so far


class Spill:
    """Reads parts of entries through the file. When that is full, a new one replaces it."""

    def __init__(self) -> None:
        self._state: PerProcess[_SpillState] = PerProcess()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_spill, ()

    def read(
        self,
        name: EntryName,
        size: int,
        span: ByteRange,
        inflate: Callable[[], Iterable[Any]],
        fix: str,
    ) -> memoryview:
        """Part of the entry `name`, whose `size` bytes `inflate` yields in pieces.

        `fix` tells the user how to do without the temporary file.
        """
        spilled, place = self._place(name, size, fix)
        with place.filling:
            if not place.is_filled:
                at = place.start
                for piece in inflate():
                    _write(spilled, at, memoryview(piece), fix)
                    at += len(piece)
                place.is_filled = True
        data = rest = new_buffer(span[1])
        with spilled.position:
            spilled.file.seek(place.start + span[0])
            while count := spilled.file.readinto(rest):
                rest = rest[count:]
        return data[: len(data) - len(rest)]

    def _place(self, name: EntryName, size: int, fix: str) -> tuple[_SpillFile, _SpillPlace]:
        state = self._state.get(_SpillState)
        with state.lock:
            spilled = state.current = state.current or _SpillFile()
            if name not in spilled.places:
                if hash(name) in state.inflated and not state.has_warned:
                    state.has_warned = True
                    warn(
                        "the unpacked data does not fit the temporary folder, so it is unpacked "
                        f"again and again. To avoid that, {fix}"
                    )
                state.inflated.add(hash(name))
                if not spilled.has_room(name, size):
                    spilled = state.current = _SpillFile()
                spilled.places[name] = _SpillPlace(spilled.used)
                spilled.used += size
            return spilled, spilled.places[name]


_IN_USE: weakref.WeakValueDictionary[None, Spill] = weakref.WeakValueDictionary()


def shared_spill() -> Spill:
    """All open sources share one, and so one descriptor. Its file goes with the last of them."""
    return _IN_USE.setdefault(None, Spill())


def _write(spilled: _SpillFile, start: int, data: memoryview, fix: str) -> None:
    try:
        with spilled.position:
            spilled.file.seek(start)
            while data:
                data = data[spilled.file.write(data) :]
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot unpack it into {tempfile.gettempdir()} ({error.strerror}): set TMPDIR to a "
            f"folder with more room, or {fix}",
        ) from None
