"""Where episodes end, and choosing among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastpipe.datasets.discovery import find_array
from fastpipe.datasets.fields import Column
from fastpipe.errors import StoreError
from fastpipe.formats import Source, StoredArray
from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.samples import Episodes
from fastpipe.stores.concurrent import map_concurrently

USUAL_PATH = "meta/episode_ends"
_MOST_EPISODES = 10**8


def stored_ends(sources: Sequence[Source], episodes: Any) -> list[Integers | None]:
    """The ends that each source itself holds, if `episodes` refers to any."""
    arrays = [_array_of_ends(source, episodes) for source in sources]
    if any(array is not None and array.is_remote for array in arrays):
        return map_concurrently(_read_ends, arrays)
    return list(map(_read_ends, arrays))


def _array_of_ends(source: Source, episodes: Any) -> StoredArray | None:
    if not isinstance(episodes, str):
        return None
    if episodes == "auto" and not source.has_array(USUAL_PATH):
        if source.has_stray_data(USUAL_PATH):  # else windows would run across episodes
            raise StoreError(
                f"{source.name}/{USUAL_PATH} holds chunks, but no metadata in the store's format. "
                "Copy it again in full, or pass the ends, or None, as episodes=."
            )
        return None
    array = source.open_array(USUAL_PATH if episodes == "auto" else find_array(source, episodes))
    if len(array.shape) != 1 or array.shape[0] > _MOST_EPISODES:
        raise StoreError(
            f"{array.name} must list episode ends, at most {_MOST_EPISODES:,}; "
            f"its shape is {array.shape}"
        )
    return array


def _read_ends(array: StoredArray | None) -> Integers | None:
    if array is None:
        return None
    column = Column(array.name, [array], np.array(array.shape, np.int64))
    bands = [column.read_band(band) for band in range(column.grid.band_count)]
    return checked_ends(np.concatenate(bands) if bands else [], array.name)


def checked_ends(values: Any, where: str) -> Integers:
    ends = np.asarray(values)
    if ends.ndim != 1 or ends.dtype.kind not in "iuf" or not np.array_equal(ends, np.floor(ends)):
        raise StoreError(f"{where} must be a list of whole numbers, each episode's exclusive end")
    ends = ends.astype(np.int64)
    falls = np.flatnonzero(np.diff(ends, prepend=0) < 0)
    if len(falls):
        at = int(falls[0])
        raise StoreError(
            f"{where} must not fall, but entry {at} is {ends[at]} after "
            f"{ends[at - 1] if at else 0}. If these are lengths, pass episodes=np.cumsum(lengths)."
        )
    return ends


def join_episodes(
    sources: Sequence[Source], source_rows: Integers, stored: Sequence[Integers | None], given: Any
) -> Episodes:
    offsets = offsets_of(source_rows)
    if given is None:
        return Episodes.from_ends(offsets[-1:])
    if not isinstance(given, str):
        ends = checked_ends(given, "episodes")
        _check_last(ends, int(offsets[-1]), "episodes")
        return Episodes.from_ends(ends)
    parts = []
    for source, rows, offset, own in zip(sources, source_rows, offsets, stored, strict=False):
        if own is not None:
            _check_last(own, int(rows), f"The episode ends of {source.name}")
        parts.append(offset + (np.array([rows]) if own is None else own))
    return Episodes.from_ends(np.concatenate(parts))


def choose(episodes: Episodes, numbers: Any) -> Episodes:
    wanted = np.asarray(numbers if hasattr(numbers, "shape") else list(numbers))
    if wanted.ndim != 1 or not len(wanted) or wanted.dtype.kind not in "iu":
        raise TypeError(f"Give one or more episode numbers, such as [0, 3, 4]; got {numbers!r:.80}")
    unknown = wanted[~np.isin(wanted, episodes.numbers)]
    if len(unknown):
        raise ValueError(
            f"There is no episode {unknown[0]} here: this dataset has {len(episodes.numbers)}, "
            f"numbered from {episodes.numbers[0]} to {episodes.numbers[-1]}"
        )
    return episodes.select(np.flatnonzero(np.isin(episodes.numbers, wanted)))


def split(episodes: Episodes, ratio: float, seed: int | None) -> tuple[Episodes, Episodes]:
    if not 0 < ratio < 1:
        raise ValueError(f"The validation share must lie between 0 and 1; got {ratio!r}")
    count = len(episodes.numbers)
    if count == 1:
        rows = int(episodes.ends[0] - episodes.starts[0])
        cut = episodes.ends - _held_out(rows, ratio)
        return episodes._replace(ends=cut), episodes._replace(starts=cut)
    held = np.arange(count) >= count - _held_out(count, ratio)
    if seed is not None:
        # numpy's generator, for once: Diffusion Policy draws its validation episodes this way.
        drawn = np.random.default_rng(seed).choice(count, _held_out(count, ratio), replace=False)
        held = np.isin(np.arange(count), drawn)
    return episodes.select(np.flatnonzero(~held)), episodes.select(np.flatnonzero(held))


def _held_out(count: int, ratio: float) -> int:
    return min(max(1, round(count * ratio)), count - 1)


def _check_last(ends: Integers, rows: int, what: str) -> None:
    last = int(ends[-1]) if len(ends) else 0
    if last != rows:
        raise StoreError(
            f"{what} finish at {last}, but the arrays have {rows} rows. Pass the true ends as "
            "episodes=, or length_attribute= if the arrays are padded."
        )
