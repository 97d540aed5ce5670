"""Finds each episode's rows among the parquet files, and reads a column of them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.folder import library
from fastpipe.formats.lerobot.metadata import Catalogue
from fastpipe.plan import Integers, segment_of
from fastpipe.support.cached import cached_property

_BAND_ROWS = 512  # shuffle orders depend on it


class TableRun(NamedTuple):
    """Consecutive rows of one episode in a file."""

    key: str
    first: int
    length: int
    group_start: int = 0  # the first row of the row group in which it begins
    first_index: int | None = None  # by the file's own "index" column
    is_ordered: bool = True


class FrameTables:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self._folder = catalogue, catalogue.folder
        self._checked: set[int] = set()
        if len(empty := np.flatnonzero(catalogue.lengths == 0)):
            catalogue.set_lengths(empty, self._count_rows(empty.tolist()))

    @cached_property
    def declared(self) -> list[str]:
        return self.catalogue.files()

    def key_of(self, episode: int) -> str:
        run = self._runs[episode]
        return self.declared[episode] if isinstance(run, str) else run.key

    def locate(self, episode: int) -> TableRun:
        """Where the episode's rows are. Raises if its file is missing. A v2 file is not opened."""
        run = self._runs[episode]
        if isinstance(run, str):
            raise StoreError(run)
        self._folder.find(run.key)
        return run

    @cached_property
    def band_starts(self) -> Integers:
        """The episodes that begin a band. One read serves all those of a band."""
        starts, last = [], None
        for episode, run in enumerate(self._runs):
            if isinstance(run, str) or isinstance(last, str | None):
                is_next = False
            else:
                is_next = (run.key, run.first) == (last.key, last.first + last.length) and (
                    run.group_start // _BAND_ROWS == last.group_start // _BAND_ROWS
                )
            if self.catalogue.lengths[episode]:
                starts += [] if is_next else [episode]
                last = run
        return np.array(starts, np.int64)

    def read(self, episode: int, name: str, skip: int, count: int) -> Any:
        """`count` rows from an episode's row `skip`, as an Arrow array; None for no such column."""
        with self.opened(episode) as (file, run):
            if name not in file.schema_arrow.names:
                return None
            edges = self._folder.row_groups(run.key)
            first = run.first + skip
            low, high = segment_of(edges, np.array([first, first + count - 1])).tolist()
            groups, ahead = range(low, high + 1), first - int(edges[low])
            # A row group of images may be huge, so it is read in steps, and no further than needed.
            parts, step = [], max(count, min(ahead, 64))
            for batch in file.iter_batches(step, groups, [name], use_threads=False):
                if ahead < len(batch):
                    parts.append(batch.column(0).slice(ahead, count))
                    count -= len(parts[-1])
                ahead = max(0, ahead - len(batch))
                if not count:
                    return parts[0] if len(parts) == 1 else library("pyarrow").concat_arrays(parts)
            raise StoreError("it has fewer rows than its footer says")

    def times(self, episode: int) -> NDArray[np.float64]:
        """The timestamps of an episode's rows."""
        length = int(self.catalogue.lengths[episode])
        stored = self.read(episode, "timestamp", 0, length)
        if stored is None:
            return np.arange(length) / self.catalogue.fps
        return as_numpy(stored).astype(np.float64).reshape(length)

    @contextmanager
    def opened(self, episode: int) -> Iterator[tuple[Any, TableRun]]:
        run = self.locate(episode)
        with self._folder.parquet(run.key) as file:
            if not self.catalogue.is_v3 and episode not in self._checked:
                frames = _counter(file, "frame_index")
                is_ordered = frames is None or bool((np.diff(frames) >= 0).all())
                found = run._replace(length=file.metadata.num_rows, is_ordered=is_ordered)
                if fault := _fault_of([found], run.length):
                    raise StoreError(fault)
                self._checked.add(episode)
            yield file, run

    @cached_property
    def _runs(self) -> list[TableRun | str]:
        """For each episode, its rows, or why they cannot be read."""
        lengths, numbers = self.catalogue.lengths.tolist(), self.catalogue.numbers.tolist()
        if not self.catalogue.is_v3:
            return [TableRun(key, 0, n) for key, n in zip(self.declared, lengths, strict=True)]
        # The declared file and rows are wrong in some well-known datasets, so the files' own
        # columns decide. Other files may hold stale copies, and so serve only as a last resort.
        found: dict[int, list[TableRun]] = {}
        unreadable: dict[str, str] = {}

        def scan(keys: list[str]) -> None:
            for key in keys:
                try:
                    for number, run in self._scan(key):
                        found.setdefault(number, []).append(run)
                except StoreError as error:
                    unreadable[key] = str(error)

        def choose(number: int, length: int, key: str, index: Any) -> TableRun | str:
            runs = found.get(number, [])
            own = [run for run in runs if run.key == key]
            if key in unreadable:  # then a copy elsewhere counts only if its index is right
                runs = [run for run in runs if run.first_index == index and run.length == length]
                if not runs:
                    return unreadable[key]
            fitting = [run for run in own or runs if run.length == length]
            if len(fitting) > 1:
                fitting = [run for run in fitting if run.first_index == index] or fitting
            return _fault_of(fitting or own or runs, length) or fitting[0]

        indexes = self.catalogue.column("dataset_from_index")
        wanted = list(zip(numbers, lengths, self.declared, indexes, strict=True))
        scanned = dict.fromkeys(self.declared)
        scan(list(scanned))
        runs = [choose(*episode) for episode in wanted]
        if any(isinstance(run, str) for run in runs):
            scan([key for key in self._folder.parquet_below("data") if key not in scanned])
            runs = [
                choose(*e) if isinstance(r, str) else r for r, e in zip(runs, wanted, strict=True)
            ]
        return runs

    def _count_rows(self, episodes: list[int]) -> list[int]:
        """From the tables, since some writers never fill in an episode's length."""
        numbers, counts = self.catalogue.numbers, Counter[tuple[str, int]]()
        for key, episode in {self.declared[episode]: episode for episode in episodes}.items():
            with suppress(StoreError):
                if self.catalogue.is_v3:
                    for number, run in self._scan(key):
                        counts[key, number] += run.length
                else:
                    with self._folder.parquet(key) as file:
                        counts[key, numbers[episode]] = file.metadata.num_rows
        return [counts[self.declared[episode], numbers[episode]] for episode in episodes]

    def _scan(self, key: str) -> Iterator[tuple[int, TableRun]]:
        with self._folder.parquet(key) as file:
            episodes, frames, indexes = (
                _counter(file, name) for name in ("episode_index", "frame_index", "index")
            )
        edges = self._folder.row_groups(key)
        if episodes is None:
            raise StoreError("it has no episode_index column to tell its episodes apart")
        firsts = np.flatnonzero(np.diff(episodes, prepend=-1))
        falls = (
            np.zeros(len(episodes), np.bool_) if frames is None else np.diff(frames, prepend=0) < 0
        )
        falls[firsts] = False
        for first, end in zip(firsts.tolist(), [*firsts[1:].tolist(), len(episodes)], strict=False):
            group_start = int(edges[edges.searchsorted(first, "right") - 1])
            index = None if indexes is None else int(indexes[first])
            is_ordered = not falls[first:end].any()
            yield (
                int(episodes[first]),
                TableRun(key, first, end - first, group_start, index, is_ordered),
            )


def as_numpy(values: Any) -> NDArray[Any]:
    """An Arrow array of numbers or text, in lists of any kind and depth."""
    arrow, compute = library("pyarrow"), library("pyarrow.compute")
    shape = [len(values)]
    while True:
        if isinstance(values, arrow.ExtensionArray):
            values = values.storage
        elif isinstance(values, arrow.DictionaryArray):
            values = values.dictionary_decode()
        elif isinstance(values, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
            sides = np.unique(_flat_numpy(compute.list_value_length(values)))
            if len(sides) != 1:
                raise StoreError(f"its rows differ in length, from {sides[0]} to {sides[-1]}")
            shape.append(int(sides[0]))
            values = values.flatten()
        elif arrow.types.is_nested(values.type) or arrow.types.is_temporal(values.type):
            raise StoreError(f"it holds {values.type}, which is neither numbers nor text")
        else:
            return _flat_numpy(values).reshape(shape)


def _flat_numpy(values: Any) -> NDArray[Any]:
    # pandas writes NaN as null.
    if values.null_count and not library("pyarrow").types.is_floating(values.type):
        raise StoreError(f"{values.null_count:,} of its values are missing")
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _counter(file: Any, name: str) -> Integers | None:
    if name not in file.schema_arrow.names or not file.metadata.num_rows:
        return None
    column = file.read([name], use_threads=False).column(0).combine_chunks()
    with suppress(ValueError, TypeError):
        return as_numpy(column).astype(np.int64).reshape(len(column))
    raise StoreError(f"its {name} column is not one whole number for each row")


def _fault_of(runs: list[TableRun], length: int) -> str:
    if len(runs) > 1:
        places = ", ".join(f"{run.length:,} in {run.key}" for run in runs[:4])
        return f"the metadata gives the episode {length:,} rows, and they lie in pieces: {places}"
    if not runs or runs[0].length != length:
        count = runs[0].length if runs else 0
        return f"the metadata gives the episode {length:,} rows, but the table has {count:,}"
    return "" if runs[0].is_ordered else "the episode's rows are not in the order of frame_index"
