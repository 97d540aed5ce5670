"""Reads runs of rows from many bands: in one call of the native core, and what that declines, in
Python.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.formats.abilities import FilePerRow
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.formats.protocol import StoredArray
from fastpipe.native import calls
from fastpipe.native.calls import BAND, COUNT, FIRST, KEY, SOURCE, TO, Described, Take
from fastpipe.plan import Integers
from fastpipe.plan.intervals import Intervals

_LOCKS, _MOST_KEYS = 64, 2**18


class _Handles:
    """Describes each source's array to the core when its first band is wanted."""

    def __init__(
        self, arrays: Sequence[StoredArray], describe: Callable[[StoredArray], Described | None]
    ) -> None:
        self._arrays, self._describe = arrays, describe
        self._handles = np.zeros(len(arrays), np.uint64)
        self._described: dict[int, Described | None] = {}  # the handles point into these
        self._is_complete: bool | np.bool_ = False

    def covering(self, runs: Integers) -> NDArray[np.uint64]:
        if not self._is_complete:
            sources = runs[:, SOURCE]
            for source in set(sources[self._handles[sources] == 0].tolist()):
                found = self._described.setdefault(source, self._describe(self._arrays[source]))
                self._handles[source] = found.handle if found else calls.NOT_NATIVE
            self._is_complete = len(self._described) == len(self._arrays) and self._handles.all()
        return self._handles


class Reader:
    """Reads one array of each of some joined sources. Safe on many threads."""

    def __init__(
        self, arrays: Sequence[StoredArray], dtype: np.dtype[Any], disk: DecodedDir | None = None
    ) -> None:
        """`dtype` is that of the memory to fill. Strings may be narrower in some sources."""
        self.arrays, self.disk = arrays, disk if all(a.dtype == dtype for a in arrays) else None
        self._stored = _Handles(arrays, lambda a: a.described() if a.dtype == dtype else None)
        self.are_files = all(isinstance(array, FilePerRow) for array in arrays)
        if self.disk is not None:
            self._copies = _Handles(arrays, self.disk.describe)
            self._keys: dict[int, int] = {}
            self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def check_copies_again(self) -> None:
        """Forgets the bands' keys in `decoded_dir`, so that a changed source is noticed."""
        self._keys = {}

    def for_core(self, runs: Integers) -> list[tuple[NDArray[np.uint64], Integers]]:
        """The runs with the core's handles: of the copies where a band may have one."""
        if self.disk is None:
            return [(self._stored.covering(runs), runs)]
        runs = runs.copy()
        runs[:, KEY] = self._keys_of(runs, self.disk)
        parts = (self._copies, runs[runs[:, KEY] != 0]), (self._stored, runs[runs[:, KEY] == 0])
        return [(handles.covering(part), part) for handles, part in parts if len(part)]

    def read_in_python(self, runs: Integers, out: NDArray[Any], fetched: Any = None) -> None:
        """Reads the runs of one band, through `decoded_dir` if they have a key."""
        source, band, first, count, to, key = runs[0].tolist()
        array = self.arrays[source]
        if len(runs) == 1 and not (first or key) and array.dtype == out.dtype:
            array.read_band(band, out[to : to + count], fetched)
            return
        places, targets = (Intervals(runs[:, at], runs[:, COUNT]).values() for at in (FIRST, TO))
        if self.disk is None or not key:
            array.read_rows(band, places, out, targets, fetched)
        elif (found := self.disk.read_rows(array, band, key, places)) is not None:
            out[targets] = found
        elif self.disk.is_full:  # it will get no copy, so it is read from the source from now on
            self._keys[band * len(self.arrays) + source] = 0
            carry_out((), [Load(self, runs, out)], bytearray(1))
        else:
            with self._locks[(source + band) % _LOCKS]:  # another thread may be making the copy
                if (found := self.disk.read_rows(array, band, key, places)) is None:
                    found = (values := array.new_band(band))[places]
                    if self.disk.key(array, band) == key:  # else it changed while being read
                        self.disk.write(array, band, key, values)
            out[targets] = found

    def read_files(self, runs: Integers, out: NDArray[Any], stop: bytearray) -> None:
        """For arrays whose rows are files. The runs may be of any bands, and have one row each."""
        for array, own in self._by_source(runs):
            if out.dtype.hasobject:
                out[runs[own, TO]] = array.read_files(runs[own, BAND])
                continue
            for band, to, key in runs[own][:, (BAND, TO, KEY)].tolist():
                row, disk = out[to : to + 1], self.disk if key else None
                if not (stop[0] or (disk and disk.read_file(array, band, key, row))):
                    array.read_band(band, row)
                    if disk:  # if the file has changed since, no later key will match
                        disk.write(array, band, key, row)

    def _by_source(self, runs: Integers) -> Iterator[tuple[Any, NDArray[np.bool_]]]:
        sources = runs[:, SOURCE]
        return ((self.arrays[source], sources == source) for source in set(sources.tolist()))

    def _keys_of(self, runs: Integers, disk: DecodedDir) -> Integers:
        if self.are_files:
            found = np.empty(len(runs), np.int64)
            for array, own in self._by_source(runs):
                found[own] = disk.keys_of_files(array, runs[own, BAND])
            return found
        if len(self._keys) > _MOST_KEYS:
            self.check_copies_again()
        keys, names = self._keys, (runs[:, BAND] * len(self.arrays) + runs[:, SOURCE]).tolist()
        for name in set(names).difference(keys):
            band, source = divmod(name, len(self.arrays))
            keys[name] = disk.key(self.arrays[source], band)
        return np.fromiter(map(keys.get, names, repeat(0)), np.int64, len(names))


class Load(NamedTuple):
    """Rows to be read into `out`. `native/calls.py` has the columns of `runs`."""

    reader: Reader
    runs: Integers
    out: NDArray[Any]


def carry_out(
    takes: Sequence[Take], loads: Sequence[Load], stop: bytearray, fetched: Sequence[Any] = ()
) -> None:
    """Does the takes and the loads. Ends early, with work undone, once `stop[0]` is set.

    `fetched` has the stored bytes of each band, where there is just one load, and that is remote.
    """
    if fetched:  # remote bands are not for the core, and have no copies in `decoded_dir`
        reader, runs, out = loads[0]
        for (start, end), stored in zip(pairwise(band_cuts(runs)), fetched, strict=True):
            if out.size and not stop[0]:
                reader.read_in_python(runs[start:end], out, stored)
        return
    parts = [
        (reader, (handles, part, out))
        for reader, runs, out in loads
        if out.size and len(runs)
        for handles, part in reader.for_core(runs)
    ]
    if (declined := calls.run(takes, [native for _, native in parts], stop)) is None:
        return
    for reader, (_, runs, out) in parts:
        left, declined = runs[declined[: len(runs)]], declined[len(runs) :]
        if reader.are_files:
            reader.read_files(left, out, stop)
            continue
        for start, end in pairwise(band_cuts(left)):
            if not stop[0]:
                reader.read_in_python(left[start:end], out)


def band_cuts(runs: Integers) -> list[int]:
    """Where each band's runs begin, and then their count."""
    changes = (runs[1:, :FIRST] != runs[:-1, :FIRST]).any(axis=1)
    return [0, *(np.flatnonzero(changes) + 1).tolist(), len(runs)] if len(runs) else [0]
