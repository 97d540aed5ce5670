"""Where episodes end, and choosing among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastpipe.datasets.discovery import find_array
from fastpipe.errors import StoreError
from fastpipe.formats.episode_ends import checked_ends, read_ends
from fastpipe.formats.protocol import Source, StoredEpisodes
from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.samples import Episodes


def stored_episodes(source: Source, episodes: Any) -> StoredEpisodes | None:
    """Those that the source itself holds, if the argument `episodes` refers to any."""
    if not isinstance(episodes, str):
        return None
    if episodes == "auto":
        return source.episodes()
    return StoredEpisodes(read_ends(source.open_array(find_array(source, episodes))))


def join_episodes(
    sources: Sequence[Source],
    source_rows: Integers,
    stored: Sequence[StoredEpisodes | None],
    given: Any,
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
            _check_last(own.ends, int(rows), f"The episode ends of {source.name}")
        parts.append(offset + (np.array([rows]) if own is None else own.ends))
    joined = Episodes.from_ends(np.concatenate(parts))
    # The numbers of joined sources would collide, so those are counted afresh.
    if len(stored) == 1 and stored[0] is not None and stored[0].numbers is not None:
        return joined._replace(numbers=stored[0].numbers)
    return joined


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
