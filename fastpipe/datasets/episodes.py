"""Where episodes end, and choosing among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.discovery import find_array
from fastpipe.errors import StoreError, warn
from fastpipe.formats.episode_ends import checked_ends, episodes_in_column, read_ends
from fastpipe.formats.protocol import Source, StoredEpisodes, ask_each
from fastpipe.plan import Integers, offsets_of, segment_of
from fastpipe.plan.samples import Episodes
from fastpipe.support.arguments import list_choices


def stored_episodes(
    source: Source, episodes: Any, rows: int | None, padded: bool
) -> tuple[StoredEpisodes | None, bool]:
    """The source's episodes, as `episodes=` defines them, and whether a column gave them.

    `rows` is the source's row count, if that is known yet; `padded` arrays may be longer.
    """
    if not isinstance(episodes, str):
        return None, False
    if episodes == "auto":
        return source.episodes(), False
    path = find_array(source, episodes)
    array = source.open_array(path)
    if array.shape[1:] in ((), (1,)) and array.shape and array.shape[0]:
        values = array.read_all().ravel()
        last = (
            values[-1] if values.dtype.kind in "iuf" and (values[1:] >= values[:-1]).all() else -1
        )
        if rows is None:
            lengths = {
                s[0] for n, s in source.frame_shapes().items() if s and source.path_of(n) != path
            }
            is_column = len(values) in lengths and not (last > len(values) and last in lengths)
        else:
            is_column = len(values) == rows or (padded and len(values) > rows and last != rows)
        if is_column:
            return episodes_in_column(values[:rows], array.name), True
    return StoredEpisodes(read_ends(array)), False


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
    given_numbers = [own.numbers for own in stored if own is not None and own.numbers is not None]
    if len(given_numbers) == len(stored):
        numbers = np.concatenate(given_numbers)
        if (np.diff(numbers) > 0).all():  # else joined sources reuse numbers, so count from 0
            return joined._replace(numbers=numbers)
    return joined


def in_subset(
    sources: Sequence[Source], source_rows: Integers, episodes: Episodes, name: str
) -> NDArray[np.bool_]:
    """For each episode, whether the sources count it in the subset of that name."""
    flags = []
    for source, subsets in zip(sources, ask_each(sources, lambda s: s.subsets()), strict=True):
        if name not in subsets:
            raise ValueError(
                f"{source.name} has no subset of episodes called {name!r}. "
                + list_choices(name, subsets)
            )
        flags.append(subsets[name])
    # Compared by rows, since `episodes=` may cut the episodes differently from the sources.
    stored = join_episodes(sources, source_rows, ask_each(sources, lambda s: s.episodes()), "auto")
    inside = np.concatenate(flags)
    rows_inside = np.where(inside, stored.ends - stored.starts, 0)
    first, last = (segment_of(stored.starts, at) for at in (episodes.starts, episodes.ends - 1))
    before = offsets_of(rows_inside)
    shared, spanned = before[last + 1] - before[first], stored.ends[last] - stored.starts[first]
    if len(mixed := episodes.numbers[(shared > 0) & (shared < spanned)]):
        raise ValueError(
            f"Episode {mixed[0]} has only some rows in the subset {name!r}, since episodes= joins "
            "several of the source's own. Leave episodes= out to choose by a subset's name."
        )
    return inside[first]


def check_stored(
    sources: Sequence[Source], source_rows: Integers, used: Episodes, names: Sequence[str]
) -> None:
    """Have each source raise now for the episodes in use that it knows to be unreadable."""
    offsets = offsets_of(source_rows).tolist()
    for source, offset, rows in zip(sources, offsets, source_rows.tolist(), strict=False):
        if type(source).check_episodes is not Source.check_episodes:
            stored = source.episodes()
            own = Episodes.from_ends(np.array([rows]) if stored is None else stored.ends)
            ended = used.ends.searchsorted(offset + own.starts, "right")
            chosen = np.flatnonzero(used.starts.searchsorted(offset + own.ends) > ended)
            if len(chosen):
                source.check_episodes(chosen, [find_array(source, name) for name in names])


def choose(episodes: Episodes, numbers: Any) -> Episodes:
    wanted = np.asarray(numbers if hasattr(numbers, "shape") else list(numbers))
    if wanted.dtype == np.bool_:
        wanted = episodes.numbers[check_mask(wanted, "episode", len(episodes.numbers))]
    if wanted.ndim != 1 or not len(wanted) or wanted.dtype.kind not in "iu":
        raise TypeError(
            "Give one or more episode numbers, such as [0, 3, 4], a bool for each episode, or a "
            f"subset's name; got {numbers!r:.80}"
        )
    unknown = wanted[~np.isin(wanted, episodes.numbers)]
    if len(unknown):
        raise ValueError(
            f"There is no episode {unknown[0]} here: this dataset has {len(episodes.numbers)}, "
            f"numbered from {episodes.numbers[0]} to {episodes.numbers[-1]}"
        )
    return episodes.select(np.flatnonzero(np.isin(episodes.numbers, wanted)))


def check_mask(mask: Any, each: str, *lengths: int) -> NDArray[np.bool_]:
    """Checks a mask with a bool for `each` row, sample or episode. It has one of `lengths`."""
    flags = np.asarray(mask)
    if flags.dtype != np.bool_:
        raise TypeError(f"Give a bool for each {each}, such as values > 0; got {flags.dtype}")
    if flags.shape[1:] not in ((), (1,)) or not flags.ndim or len(flags) not in lengths:
        expected = " or ".join(map(str, dict.fromkeys(lengths)))
        raise ValueError(f"Give a bool for each {each}: {expected}, not shape {flags.shape}")
    if not flags.any():
        raise ValueError(f"The mask is False for every {each}, which leaves no sample")
    return flags.ravel()


def split(episodes: Episodes, ratio: float, seed: int | None) -> tuple[Episodes, Episodes]:
    if not 0 <= ratio < 1:
        raise ValueError(f"The validation share must be 0, or lie between 0 and 1; got {ratio!r}")
    count = len(episodes.numbers)
    if ratio == 0:
        return episodes, episodes.select(np.zeros(0, np.int64))
    if count == 1:
        if seed is not None:
            warn(
                "This dataset is a single episode, so split() holds out its last rows whatever "
                "the seed: whole classes, if the rows are sorted. For random samples use "
                "torch.utils.data.random_split or select(); for the last rows, leave out seed=."
            )
        rows = int(episodes.ends[0] - episodes.starts[0])
        cut = episodes.ends - _held_out(rows, ratio)
        return episodes._replace(ends=cut), episodes._replace(starts=cut)
    held = np.arange(count) >= count - _held_out(count, ratio)
    if seed is not None:
        # numpy's generator, so that a seed holds out the same episodes as in Diffusion Policy.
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
            "episodes=, or length_attribute= or length_of= if the arrays are padded."
        )
