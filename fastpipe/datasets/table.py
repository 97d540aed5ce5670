"""The joined sources as one table of rows."""

import copy
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastpipe.datasets.discovery import find_array, frame_arrays, own_name
from fastpipe.datasets.episode_values import episode_arrays, read_episode_values
from fastpipe.datasets.episodes import episodes_by_usual_name, join_episodes, stored_episodes
from fastpipe.datasets.fields import Column, fits_a_batch
from fastpipe.datasets.joins import Join, check_continuity, order_in_time
from fastpipe.datasets.keys import leaves_of, parse_keys
from fastpipe.datasets.meaning import Coordinate, CoordinateReader, check_axes
from fastpipe.errors import StoreError
from fastpipe.formats import Source, StoredArray, cf
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.codecs.image_headers import JPEG_MAGIC
from fastpipe.formats.converted import Cast, PadWithZeros, converted
from fastpipe.formats.protocol import StoredEpisodes, ask_each
from fastpipe.plan import Integers
from fastpipe.support.arguments import list_choices
from fastpipe.support.parallel import map_concurrently

_DECODED = "decoded, which decode_cf=False undoes"
_ALIGNED = "sources aligned, which may_differ='*' undoes"

_BySource = list[StoredEpisodes | None]


class _Opened(NamedTuple):
    """One source's arrays, by name. Coordinates are read only where sources are joined."""

    variables: dict[str, cf.Variable]
    coordinates: dict[str, dict[int, Coordinate]]
    times: Coordinate | None


class Table:
    """Opens the arrays that `keys` names, and checks that they line up."""

    def __init__(
        self,
        sources: Sequence[Source],
        keys: Any,
        episodes: Any,
        *,
        length_attribute: str | None,
        length_of: str | None,
        episode_keys: Any,
        missing: str,
        decode_cf: bool | None,
        with_index: bool,
        may_differ: str | Iterable[str],
        has_windows: bool,
    ) -> None:
        if length_attribute is not None and length_of is not None:
            raise ValueError("Pass length_attribute or length_of, not both")
        self.sources, self._missing, self._decode_cf = list(sources), missing, decode_cf
        self._is_padded = length_attribute is not None or length_of is not None
        self._join, self.left_out = Join(may_differ), list[str]()
        # What defaults did to the stored values or their order. A saved state must agree on it.
        self.adjustments: frozenset[str] = frozenset()
        rows = ask_each(sources, lambda source: _stated_rows(source, length_attribute))
        if length_of is not None:
            rows = ask_each(sources, lambda s: self._variable(s, length_of).array.shape[0])
        keys, stored = self._choose_keys(keys, episodes, rows, episode_keys, with_index)
        name = own_name(sources[0]) if keys == "" else None
        self.tree = parse_keys(keys, sources[0].short_name, name)
        names = list(dict.fromkeys(leaf.array for leaf in leaves_of(self.tree)))
        opened = self._open(names, with_times=has_windows or not isinstance(episodes, str))
        if not self._is_padded:
            rows = [own.variables[names[0]].array.shape[0] for own in opened]
        order = order_in_time(sources, [own.times for own in opened]) if episodes is None else []
        if order != sorted(order):
            self.sources, opened = [sources[at] for at in order], [opened[at] for at in order]
            sources, rows = self.sources, [rows[at] for at in order]
            self.adjustments |= {_ALIGNED}
        self.source_rows = np.array(rows, np.int64)
        self._row_count_from = f"{length_of or names[0]!r} has"
        if length_attribute is not None:
            self._row_count_from = "length_attribute gives"
        for own in opened if length_of is None else ():
            check_axes(own.variables, has_windows)
        self.columns = {}
        for name in names:
            self.columns[name], adjustments = self._column(name, opened)
            self.adjustments |= adjustments
        stored = stored or self._stored_episodes(episodes, rows)[0]
        if isinstance(episodes, str) and episodes == "auto":
            stored = self._with_marked_episodes(stored)
        self.episodes = join_episodes(sources, self.source_rows, stored, episodes)
        times = [own.times for own in opened]
        check_continuity(sources, self.source_rows, times, self.episodes.ends, has_windows)
        if has_windows and len(sources) > 1:
            self._join.check_rates(sources, times)
        counts = self._episode_counts(stored, episodes)
        self.episode_values = read_episode_values(
            episode_keys, sources, counts, self.episodes, self._open_by_episode
        )

    def column(self, name: str) -> Column:
        """Any array of the sources, whether or not `keys` names it."""
        return self.columns.get(name) or self._column(name, self._open([name]))[0]

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "Table":
        table = copy.copy(self)
        table.columns = {
            name: Column(
                column.name,
                [
                    a.with_cache_dir(cache_dir, limit) if isinstance(a, Fetchable) else a
                    for a in column.arrays
                ],
                self.source_rows,
            )
            for name, column in self.columns.items()
        }
        return table

    def _choose_keys(
        self, keys: Any, episodes: Any, rows: list[int | None], episode_keys: Any, with_index: bool
    ) -> tuple[Any, _BySource | None]:
        """Resolves `keys=None`. Also returns the sources' episodes, if they had to be read."""
        # Every source is asked, since this is the call in which an unfinished store raises.
        default = ask_each(self.sources, lambda source: source.default_keys())[0]
        if keys is not None:
            return keys, None
        named = episodes if isinstance(episodes, str) else None
        keys, stored = default, None
        if keys is None:
            stored, is_column = self._stored_episodes(episodes, rows)
            known = [
                count if count is not None or own is None else int(own.ends.max(initial=0))
                for count, own in zip(rows, stored, strict=True)
            ]
            if len(known) == 1 and known[0] is None and np.ndim(episodes) == 1 and len(episodes):
                known[0] = int(episodes[-1])
            ignored = episode_arrays(episode_keys)
            if named and named != "auto" and not is_column:
                ignored.append(named)
            keys, self.left_out = frame_arrays(self.sources, known, self._is_padded, ignored)
        if with_index and named in ("auto", "episode_index"):
            keys = _without(keys, "episode_index")  # with_index gives that, for joined sources too
        return keys, stored

    def _stored_episodes(self, episodes: Any, rows: list[int | None]) -> tuple[_BySource, bool]:
        """Each source's episodes, and whether a column gave those of the first."""
        known = dict(zip(self.sources, rows, strict=True))
        found = ask_each(
            self.sources,
            lambda source: stored_episodes(source, episodes, known[source], self._is_padded),
        )
        return [own for own, _ in found], found[0][1]

    def _with_marked_episodes(self, stored: _BySource) -> _BySource:
        """Where a source records no episodes, one of its arrays may still mark them."""
        known = dict(zip(self.sources, stored, strict=True))
        rows = dict(zip(self.sources, self.source_rows.tolist(), strict=True))
        return ask_each(
            self.sources, lambda s: known[s] or episodes_by_usual_name(s, rows[s], self._is_padded)
        )

    def _episode_counts(self, stored: _BySource, episodes: Any) -> Integers | None:
        """How many episodes each source has. None if one runs across sources."""
        if isinstance(episodes, str):
            return np.array([1 if own is None else len(own.ends) for own in stored], np.int64)
        joints = np.cumsum(self.source_rows)[:-1]
        if not np.isin(joints[joints > 0], self.episodes.ends).all():
            return None
        begun = self.episodes.starts.searchsorted(joints)
        return np.diff(begun, prepend=0, append=len(self.episodes.starts))

    def _open_by_episode(self, source: Source, name: str) -> StoredArray:
        variable = cf.Variable.open(source, find_array(source, name), self._missing)
        if not variable.array.shape:
            return variable.array
        if self._decode_cf is None and cf.is_encoded(variable):
            self.adjustments |= {_DECODED}
        return cf.decoded([variable], self._decode_cf)[0]

    def _variable(self, source: Source, name: str) -> cf.Variable:
        try:
            path = find_array(source, name)
        except ValueError as error:
            if isinstance(error, StoreError) or source is self.sources[0]:
                raise
            first = self.sources[0].name
            raise StoreError(f"{error} {first} has it: pass keys= that all have.") from None
        variable = cf.Variable.open(source, path, self._missing)
        if not variable.array.shape:
            raise StoreError(f"{variable.array.name} is a scalar, so it has no rows to load")
        return variable.with_units_of_bounds()

    def _open(self, names: Sequence[str], with_times: bool = False) -> list[_Opened]:
        """Finishes with each source before the next, since only a few files are kept open."""
        reader, is_joined = CoordinateReader(self._join.may_differ), len(self.sources) > 1

        def open_in(source: Source) -> _Opened:
            found = map_concurrently(partial(self._variable, source), names, source.is_remote)
            variables = dict(zip(names, found, strict=True))
            compared = variables if is_joined else {}
            coordinates = {name: reader.within_a_row(own) for name, own in compared.items()}
            times = filter(None, map(reader.times, compared.values() if with_times else ()))
            return _Opened(variables, coordinates, next(times, None))

        return ask_each(self.sources, open_in)

    def _column(self, name: str, opened: Sequence[_Opened]) -> tuple[Column, set[str]]:
        """Also returns its `adjustments`."""
        variables = [own.variables[name] for own in opened]
        self._join.check_units(variables, are_raw=self._decode_cf is False)
        decoded = _of_one_width(list(map(_as_bytes, cf.decoded(variables, self._decode_cf))))
        first = decoded[0]
        for array, rows in zip(decoded, self.source_rows.tolist(), strict=True):
            if array.shape[0] < rows or (array.shape[0] > rows and not self._is_padded):
                raise StoreError(
                    f"{array.name} has {array.shape[0]} rows, but {self._row_count_from} {rows}. "
                    "Pass keys= with arrays that have one row per frame. Streams at different "
                    "rates must be resampled first. If they have one rate and start together, "
                    "length_of= the shortest cuts the others."
                )
            if _row_type(array) != _row_type(first):
                raise StoreError(
                    f"Joined sources disagree: a row of {first.name} is {first.dtype} "
                    f"{first.shape[1:]}, and of {array.name} is {array.dtype} {array.shape[1:]}"
                )
        coordinates = [own.coordinates.get(name, {}) for own in opened]
        arrays = self._join.aligned(variables, coordinates, decoded)
        adjustments = set() if arrays == decoded else {_ALIGNED}
        if self._decode_cf is None and any(map(cf.is_encoded, variables)):
            adjustments.add(_DECODED)
        column = Column(self.sources[0].short_name(name.strip("/")), arrays, self.source_rows)
        if not fits_a_batch(column.dtype):
            raise StoreError(
                f"{first.name} holds {column.dtype}, for which torch has no type. "
                "Pass keys= to leave it out."
            )
        return column, adjustments


def _without(keys: Any, name: str) -> Any:
    if isinstance(keys, dict):
        return {key: inner for key, inner in keys.items() if key != name}
    return [key for key in keys if key != name] if isinstance(keys, list) else keys


def _as_bytes(array: StoredArray) -> StoredArray:
    """Opaque items, such as encoded frames."""
    is_opaque = array.dtype.kind == "V" and not array.dtype.names
    return converted(array, Cast(), np.dtype(object), array.shape[1:]) if is_opaque else array


def _of_one_width(arrays: list[StoredArray]) -> list[StoredArray]:
    """ALOHA pads each file's JPEG frames with zeros to that file's longest."""
    if any(array.dtype != np.uint8 or len(array.shape) != 2 for array in arrays):
        return arrays
    by_width = sorted((a for a in arrays if a.shape[0]), key=lambda array: array.shape[1])
    if len({array.shape[1] for array in arrays}) == 1 or not by_width:
        return arrays
    if any(by_width[at].new_band(0)[0, :3].tobytes() != JPEG_MAGIC for at in (0, -1)):
        return arrays
    width = max(array.shape[1] for array in arrays)
    pad = PadWithZeros(width)
    return [a if a.shape[1] == width else converted(a, pad, a.dtype, (width,)) for a in arrays]


def _row_type(array: StoredArray) -> tuple[Any, ...]:
    dtype = array.as_recorded[0] if array.dtype.hasobject else np.dtype(array.dtype)
    return dtype.kind if dtype.kind in "SU" else dtype, array.shape[1:]


def _stated_rows(source: Source, attribute: str | None) -> int | None:
    if attribute is None:
        return None
    if attribute not in source.attributes:
        raise StoreError(
            f"{source.name} has no attribute {attribute!r} for length_attribute. "
            + list_choices(attribute, source.attributes)
        )
    rows = source.attributes[attribute]
    if isinstance(rows, np.generic):
        rows = rows.item()
    if isinstance(rows, float) and rows.is_integer():
        rows = int(rows)
    if isinstance(rows, bool) or not isinstance(rows, int) or not 0 <= rows < 2**62:
        raise StoreError(f"In {source.name}, {attribute!r} is {rows!r:.80}, not a row count")
    return rows
