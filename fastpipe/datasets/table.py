"""The joined sources as one table of rows."""

import copy
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastpipe.datasets import meaning
from fastpipe.datasets.discovery import find_array, frame_arrays
from fastpipe.datasets.episode_values import episode_arrays, read_episode_values
from fastpipe.datasets.episodes import join_episodes, stored_episodes
from fastpipe.datasets.fields import Column, fits_a_batch
from fastpipe.datasets.keys import leaves_of, parse_keys
from fastpipe.errors import StoreError, warn
from fastpipe.formats import Source, StoredArray, cf
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.converted import PadWithZeros, converted
from fastpipe.formats.protocol import StoredEpisodes, ask_each
from fastpipe.plan import Integers
from fastpipe.support.arguments import list_choices

_EPISODE_COLUMNS = ("episode_index", "episode_id", "episode_idx", "episode", "traj_id")
_JPEG_START = b"\xff\xd8\xff"

_BySource = list[StoredEpisodes | None]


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
    ) -> None:
        if length_attribute is not None and length_of is not None:
            raise ValueError("Pass length_attribute or length_of, not both")
        self.sources, self._missing, self._decode_cf = list(sources), missing, decode_cf
        self._is_padded = length_attribute is not None or length_of is not None
        rows = ask_each(sources, lambda source: _stated_rows(source, length_attribute))
        if length_of is not None:
            rows = [array.shape[0] for array in self._open([length_of])[length_of]]
        keys, stored = self._choose_keys(keys, episodes, rows, episode_keys, with_index)
        own_name = re.split(r"[/\\]", sources[0].name)[-1] if keys == "" else None
        self.tree = parse_keys(keys, sources[0].short_name, own_name)
        names = list(dict.fromkeys(leaf.array for leaf in leaves_of(self.tree)))
        opened = self._open(names)
        if not self._is_padded:
            rows = [array.shape[0] for array in opened[names[0]]]
        self.source_rows = np.array(rows, np.int64)
        self._ruler = f"{length_of or names[0]!r} has"
        if length_attribute is not None:
            self._ruler = "length_attribute gives"
        meaning.check_axes(sources, opened, rows_are_stated=length_of is not None)
        self.columns = {name: self._join(name, arrays) for name, arrays in opened.items()}
        if decode_cf is None:
            meaning.warn_if_encoded(opened)
        stored = stored or self._stored_episodes(episodes, rows)[0]
        self.episodes = join_episodes(sources, self.source_rows, stored, episodes)
        is_auto = isinstance(episodes, str) and episodes == "auto"
        self._may_have_more_episodes = is_auto and len(self.episodes.ends) == len(sources)
        counts = self._episode_counts(stored, episodes)
        self.episode_values = read_episode_values(
            episode_keys, sources, counts, self.episodes, self._open_by_episode
        )

    def column(self, name: str) -> Column:
        """Any array of the sources, whether or not `keys` names it."""
        return self.columns.get(name) or self._join(name, self._open([name])[name])

    def warn_of_unused_episodes(self) -> None:
        """Warn if a column such as "episode_index" marks episodes that windows would cross."""
        source = self.sources[0]
        for name in _EPISODE_COLUMNS if self._may_have_more_episodes else ():
            # To look for a remote array costs requests.
            is_at_hand = not source.is_remote or any(c.name == name for c in self.columns.values())
            with suppress(OSError, StoreError):
                if is_at_hand and source.path_of(name) is not None:
                    rows = int(self.source_rows[0])
                    found, is_column = stored_episodes(source, name, rows, self._is_padded)
                    if found and is_column and len(found.ends) > 1:
                        warn(
                            f"Windows will cross the places where {name!r} changes. Pass "
                            f'episodes="{name}" to end an episode there, or episodes=None if they '
                            "may."
                        )
                        return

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
            keys = frame_arrays(self.sources, known, self._is_padded, ignored)
        if with_index and (
            named == "episode_index" or (named == "auto" and self.sources[0].episodes())
        ):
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
        array = source.open_array(find_array(source, name), self._missing)
        return cf.decoded([array])[0] if self._decode_cf and array.shape else array

    def _open(self, names: Sequence[str]) -> dict[str, list[StoredArray]]:
        """Each name's array in every source. It goes source by source, as few files stay open."""
        first = self.sources[0]
        for name in names:
            find_array(first, name)

        def open_in(source: Source, name: str) -> StoredArray:
            try:
                path = find_array(source, name)
            except ValueError as error:
                if isinstance(error, StoreError):
                    raise
                raise StoreError(
                    f"{error} {first.name} has it: pass keys= that all have."
                ) from None
            array = source.open_array(path, self._missing)
            if not array.shape:
                raise StoreError(f"{array.name} is a scalar, so it has no rows to load")
            return array

        found = ask_each(self.sources, lambda source: [open_in(source, name) for name in names])
        return {name: [own[at] for own in found] for at, name in enumerate(names)}

    def _join(self, name: str, arrays: list[StoredArray]) -> Column:
        arrays = _of_one_width(cf.decoded(arrays) if self._decode_cf else arrays)
        first = arrays[0]
        for array, rows in zip(arrays, self.source_rows.tolist(), strict=True):
            if array.shape[0] < rows or (array.shape[0] > rows and not self._is_padded):
                raise StoreError(
                    f"{array.name} has {array.shape[0]} rows, but {self._ruler} {rows}. Pass keys= "
                    "with arrays that have one row per frame, or length_of= the shortest of them "
                    "to cut the others."
                )
            if _row_type(array) != _row_type(first):
                raise StoreError(
                    f"Joined sources disagree: a row of {first.name} is {first.dtype} "
                    f"{first.shape[1:]}, and of {array.name} is {array.dtype} {array.shape[1:]}"
                )
        column = Column(self.sources[0].short_name(name.strip("/")), arrays, self.source_rows)
        if not fits_a_batch(column.dtype):
            raise StoreError(
                f"{first.name} holds {column.dtype}, for which torch has no type. "
                "Pass keys= to leave it out."
            )
        return column


def _without(keys: Any, name: str) -> Any:
    if isinstance(keys, dict):
        return {key: inner for key, inner in keys.items() if key != name}
    return [key for key in keys if key != name] if isinstance(keys, list) else keys


def _of_one_width(arrays: list[StoredArray]) -> list[StoredArray]:
    """ALOHA pads each file's JPEG frames with zeros to that file's longest."""
    if any(array.dtype != np.uint8 or len(array.shape) != 2 for array in arrays):
        return arrays
    by_width = sorted((a for a in arrays if a.shape[0]), key=lambda array: array.shape[1])
    if len({array.shape[1] for array in arrays}) == 1 or not by_width:
        return arrays
    if any(by_width[at].new_band(0)[0, :3].tobytes() != _JPEG_START for at in (0, -1)):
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
