"""LeRobot's features as arrays: their base class, and the columns of numbers or text."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Describable, Storage
from fastpipe.formats.lerobot.metadata import COUNTERS
from fastpipe.formats.lerobot.tables import FrameTables, as_numpy
from fastpipe.formats.protocol import Position, StoredArray
from fastpipe.plan import Integers, offsets_of

TASK = "task"
_SPARE_LETTERS = 64
_Probed = TypeVar("_Probed")


class FeatureArray(StoredArray, Describable):
    """One feature of every episode, end to end. Absent and faulty episodes fail only when read."""

    band_edges: Integers
    _noun = "feature"

    def __init__(self, tables: FrameTables, feature: str) -> None:
        self._tables, self._catalogue, self._feature = tables, tables.catalogue, feature
        self._folder = self._catalogue.folder
        self.name, self.is_remote = f"{self._folder.name}/{feature}", self._folder.store.is_remote

    @abstractmethod
    def _fill(self, episode: int, rows: Integers, out: NDArray[Any], targets: Integers) -> None:
        """Fill `out[targets]`. `rows` ascend, never repeat, and count from the episode's start."""

    def key_of(self, episode: int) -> str:
        """The episode's file."""
        return self._tables.key_of(episode)

    def file_of(self, position: Position) -> str | None:
        return self._folder.path_of(self.key_of(self._place_of(position[0])[0]))

    def check_present(self, episode: int) -> None:
        """Raise if the episode's file is missing or known to be faulty. Nothing is decoded."""
        self._tables.locate(episode)

    def read_band(self, band: int, out: NDArray[Any], fetched: Any = None) -> None:
        places = np.arange(len(out))
        self.read_rows(band, places, out, places)

    def read_rows(
        self, band: int, places: Integers, out: NDArray[Any], targets: Integers, fetched: Any = None
    ) -> None:
        if not len(places):
            return
        episode, skip = self._place_of(band)
        unique, firsts = np.unique(places, return_index=True)
        with self._reading(episode):
            self._fill(episode, skip + unique, out, targets[firsts])
        if len(unique) < len(places):
            originals = targets[firsts[unique.searchsorted(places)]]
            is_repeat = targets != originals
            out[targets[is_repeat]] = out[originals[is_repeat]]

    def _place_of(self, band: int) -> tuple[int, int]:
        """The episode in which a band begins, and how far into it."""
        row, offsets = self.band_edges[band], self._catalogue.offsets
        episode = int(offsets.searchsorted(row, "right")) - 1
        return episode, int(row - offsets[episode])

    def _reading(self, episode: int) -> AbstractContextManager[None]:
        about = f"Episode {self._catalogue.numbers[episode]}, {self._noun} {self._feature!r}, "
        return self._folder.reading(self.key_of(episode), about)

    def _probe(self, look: Callable[[int], _Probed]) -> _Probed:
        """Calls `look` on the first readable episode, since declared shapes are often wrong."""
        absent: list[StoreError] = []
        faulty: list[StoreError] = []
        for episode in np.flatnonzero(self._catalogue.lengths).tolist():
            errors = absent
            try:
                with self._reading(episode):
                    self.check_present(episode)
                    errors = faulty
                    return look(episode)
            except StoreError as error:
                errors += [] if errors else [error]
        failure = [*faulty, *absent, f"{self._folder.name} has no rows"][0]
        raise StoreError(f"{failure}. No episode has it in a readable form; keys= can leave it out")

    def _lay_bands(self, firsts: Integers, row_shape: tuple[int, ...]) -> None:
        self.shape = (int(self._catalogue.offsets[-1]), *row_shape)
        self.band_edges = np.append(firsts, self.shape[0]).astype(np.int64)
        self.band_rows = int(np.diff(self.band_edges).max())

    def _every(self, step: int) -> Integers:
        """Every `step`th row of each episode."""
        counts = -(-self._catalogue.lengths // step)
        starts = self._catalogue.offsets[:-1] - offsets_of(counts)[:-1] * step
        return np.repeat(starts, counts) + np.arange(0, int(counts.sum()) * step, step)

    def _share_of_table(self, band: int, column: str) -> int:
        """The stored bytes of a band, supposing that those of its file are spread evenly."""
        with self._folder.parquet(self.key_of(self._place_of(band)[0])) as file:
            footer = file.metadata
            groups = map(footer.row_group, range(footer.num_row_groups))
            parts = [group.column(n) for group in groups for n in range(group.num_columns)]
            own = [p for p in parts if f"{p.path_in_schema}.".startswith(f"{column}.")]
            size = sum(part.total_compressed_size for part in own)
            return int(size * len(self.rows_of(band)) // footer.num_rows)


class TableFeature(FeatureArray):
    def __init__(self, tables: FrameTables, feature: str, narrows: bool) -> None:
        """`narrows` makes every float a float32 and every integer an int64, as LeRobot does."""
        super().__init__(tables, feature)
        self._column = feature if feature in self._catalogue.features else "task_index"
        row = self._probe(lambda episode: self._values(episode, 1))
        declared = self._catalogue.features.get(feature, {"dtype": "string", "shape": (1,)})
        shape = declared["shape"] if math.prod(declared["shape"]) == row.size else row.shape[1:]
        self.dtype = _choose_type(declared["dtype"], row.dtype)
        if narrows and self.dtype.kind in "fiu":
            self.dtype = np.dtype(np.float32 if self.dtype.kind == "f" else np.int64)
        self._recorded_type = self.dtype
        if self._column != feature:
            # A fixed width spares the caches measuring it, unless one text would widen every row.
            widths = [len(text) for text in self._catalogue.tasks.values()]
            self._recorded_type = np.dtype(f"U{max(1, *widths)}")
            is_even = max(widths) <= np.mean(widths) + _SPARE_LETTERS
            self.dtype = self._recorded_type if is_even else np.dtype(object)
        firsts = self._catalogue.offsets[tables.band_starts]
        self._lay_bands(firsts, () if shape == (1,) else shape)

    @property
    def as_recorded(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        return self._recorded_type, self.shape[1:]

    def storage(self) -> Storage:
        return Storage("parquet")

    def stored_bytes(self, band: int) -> int:
        return self._share_of_table(band, self._column)

    def _fill(self, episode: int, rows: Integers, out: NDArray[Any], targets: Integers) -> None:
        values, shape = self._values(episode, int(rows[-1]) + 1)[rows], self.shape[1:]
        is_text = self.dtype.kind in "OU"
        if values.size != len(rows) * math.prod(shape) or values.dtype.hasobject != is_text:
            raise StoreError(
                f"a row is {values.dtype} {values.shape[1:]} here, and {self.dtype} {shape} in "
                "another episode"
            )
        with np.errstate(invalid="ignore"):
            out[targets] = values = values.reshape(len(rows), *shape)
        if out.dtype.kind in "biu" and out.dtype != values.dtype and (out[targets] != values).any():
            raise StoreError(f"it holds values that do not fit its declared type, {out.dtype}")

    def _values(self, episode: int, count: int) -> NDArray[Any]:
        stored = self._tables.read(episode, self._column, 0, count)
        if stored is not None:
            values = as_numpy(stored)
        elif self._column in COUNTERS:
            values = np.concatenate(list(self._count(episode, count)))[:count]
        else:
            raise StoreError("the table has no such column")
        return values if self._column == self._feature else self._texts(values)

    def _count(self, episode: int, rows: int) -> Iterator[NDArray[Any]]:
        """Computes a counter that the table lacks, episode by episode, for at least `rows` rows."""
        catalogue = self._catalogue
        while rows > 0:
            frames = np.arange(catalogue.lengths[episode])
            if self._column == "task_index":
                yield np.full(len(frames), self._only_task(episode))
            else:
                yield {
                    "timestamp": frames / catalogue.fps,
                    "frame_index": frames,
                    "episode_index": np.full(len(frames), catalogue.numbers[episode]),
                    "index": frames + catalogue.offsets[episode],
                }[self._column]
            episode, rows = episode + 1, rows - len(frames)

    def _only_task(self, episode: int) -> int:
        tasks, own = self._catalogue.tasks, self._catalogue.episode_tasks[episode]
        numbers = [number for number, text in tasks.items() if text in own or not own]
        if len(numbers) != 1 and tasks:
            raise StoreError(f"the table has no task_index to choose among {len(numbers)} tasks")
        return numbers[0] if numbers else 0

    def _texts(self, numbers: NDArray[Any]) -> NDArray[Any]:
        used, places = np.unique(numbers.reshape(-1), return_inverse=True)
        try:
            return np.array([self._catalogue.tasks[n] for n in used.tolist()], object)[places]
        except KeyError as error:
            raise StoreError(f"task_index {error} is not in the list of tasks in meta/") from None


def _choose_type(declared: str, stored: np.dtype[Any]) -> np.dtype[Any]:
    """The declared type, unless the stored values are of a kind that it cannot hold."""
    with suppress(TypeError, ValueError, SyntaxError):
        dtype = np.dtype(declared)
        if stored.kind in "biuf" and dtype.kind in ("f" if stored.kind == "f" else "biuf"):
            return dtype.newbyteorder("=")
    return stored
