"""Where episodes end, and choosing among them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.discovery import find_array
from fastpipe.errors import StoreError
from fastpipe.formats.episode_ends import checked_ends, episodes_in_column, read_ends
from fastpipe.formats.protocol import Source, StoredEpisodes, ask_each
from fastpipe.formats.zarr.conventions import GroupSource
from fastpipe.plan import Integers, offsets_of, segment_of
from fastpipe.plan.samples import Episodes
from fastpipe.support.arguments import list_choices

_EPISODE_ENDS = "episode_ends"
_EPISODE_COLUMNS = ("episode_index", "episode_id", "episode_idx", "episode", "traj_id")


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


def episodes_by_usual_name(source: Source, rows: int, padded: bool) -> StoredEpisodes | None:
    """Those of an array such as "episode_index", if the source has one that marks several."""
    names = () if source.is_array or not rows else (_EPISODE_ENDS, *_EPISODE_COLUMNS)
    for name in source.may_hold(names) if names and isinstance(source, GroupSource) else names:
        path = None
        with suppress(PermissionError):  # some servers forbid what is merely absent
            path = source.path_of(name)
        if path is None or (array := source.open_array(path)).shape[1:] not in ((), (1,)):
            continue
        if array.shape[:1] == (rows,) or (padded and array.shape[:1] > (rows,)):
            found = episodes_in_column(
                array.read_all().ravel()[:rows], array.name, name == _EPISODE_ENDS
            )
        elif name == _EPISODE_ENDS and len(array.shape) == 1:
            found = StoredEpisodes(read_ends(array))
        else:
            continue
        if len(found.ends) > 1:
            return found
    return None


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


def split_together(items: Integers, ratio: float) -> list[Integers]:
    """The episodes' indices, in groups that are each split by `ratio`.

    `items` says from which item in the list of sources each episode comes.
    """
    _, item, counts = np.unique(items, return_inverse=True, return_counts=True)
    # A group gives at least one episode, so many small ones would give far more than their share.
    is_small = counts * ratio < 0.5
    is_pooled = is_small if is_small.sum() * ratio >= 1 else counts == 1
    groups = np.where(is_pooled[item], -1, item)
    order = groups.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def held_out(count: int, ratio: float, seed: int | None) -> NDArray[np.bool_]:
    """A mask of the validation set: the last ones, or with a seed a random choice."""
    held = np.zeros(count, np.bool_)
    if seed is None:
        held[count - _held_out_count(count, ratio) :] = True
    else:
        # numpy's generator, so that a seed holds out the same episodes as in Diffusion Policy.
        held[np.random.default_rng(seed).choice(count, _held_out_count(count, ratio), False)] = True
    return held


def cut(episode: Episodes, ratio: float) -> tuple[Episodes, Episodes]:
    """A single episode without its last rows, and those."""
    row = episode.ends - _held_out_count(episode.row_count, ratio)
    return episode._replace(ends=row), episode._replace(starts=row)


def _held_out_count(count: int, ratio: float) -> int:
    return min(max(1, round(count * ratio)), count - 1)


def _check_last(ends: Integers, rows: int, what: str) -> None:
    last = int(ends[-1]) if len(ends) else 0
    if last != rows:
        raise StoreError(
            f"{what} finish at {last}, but the arrays have {rows} rows. Pass the true ends as "
            "episodes=, or length_attribute= or length_of= if the arrays are padded."
        )
