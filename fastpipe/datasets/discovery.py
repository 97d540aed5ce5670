"""Finds arrays by name, and finds the ones that have a row per frame."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from fastpipe.datasets.keys import array_called, parse_keys
from fastpipe.errors import StoreError
from fastpipe.formats.protocol import Shapes, Source, ask_each
from fastpipe.support.arguments import comma_list, list_choices
from fastpipe.support.extras import is_from

_FEW_ROWS = 16  # as in a calibration, or a mean for each joint
_TIME_AXIS = re.compile(r"(?!.*b(ou)?nd).*time.*", re.I)


def is_from_a_format(value: object) -> bool:
    """Whether it is an object of zarr's or h5py's."""
    return is_from(type(value), "zarr", "h5py")


def own_name(source: Source) -> str:
    """The last part of its path, by which a lone array is known."""
    return re.split(r"[/\\]", source.name)[-1]


def find_array(source: Source, name: str) -> str:
    """The path of the array that a user means by `name`."""
    if (path := source.path_of(name)) is not None:
        return path
    if source.is_array and source.short_name(name) == source.short_name(own_name(source)):
        return ""
    if (written := source.default_keys()) not in (None, ""):  # by its path in a stored sample
        array = array_called(parse_keys(written, source.short_name), name)
        if (path := source.path_of(array)) is not None:
            return path
    try:
        choices = list_choices(name, map(source.short_name, source.array_shapes()))
    except (OSError, ValueError):  # a server that cannot list
        choices = ""
    raise ValueError(f"{source.name} has no array {name!r}. {choices}".strip())


def frame_arrays(
    sources: Sequence[Source],
    known_rows: Sequence[int | None],
    padded: bool,
    ignored: Sequence[str],
) -> tuple[list[str], list[str]]:
    """The names that `keys=None` stands for, and those of the side arrays that it leaves out.

    `known_rows` has each source's row count where something states it; `padded` says that the
    arrays may be longer than that. `ignored` names arrays with a row for each episode.
    """
    known = dict(zip(sources, known_rows, strict=True))

    def sort(source: Source) -> tuple[Shapes, list[str], list[str]]:
        shapes = {name: shape for name, shape in _shapes(source, ignored).items() if shape}
        return shapes, *_frames_and_rivals(source, shapes, known[source], padded)

    all_shapes, chosen, rivals = zip(*ask_each(sources, sort), strict=True)
    holders = Counter(name for shapes in all_shapes for name in shapes)

    def by_vote(lists: Sequence[list[str]]) -> list[str]:
        """The names that half of the sources choose. In one, a length may match by chance."""
        votes = Counter(name for names in lists for name in names)
        return [name for name, count in votes.items() if 2 * count >= holders[name]]

    if not (names := by_vote(chosen)):
        raise StoreError(
            f"The joined sources disagree: {sources[0].name} has frames in {chosen[0]}, and "
            f"{sources[-1].name} in {chosen[-1]}. Pass keys= to choose."
        )
    for name in by_vote(rivals):
        if name not in names:
            at = next(at for at, own in enumerate(rivals) if name in own)
            raise StoreError(
                f"It is not clear how many rows {sources[at].name} has: {_listed(all_shapes[at])}. "
                f"{name!r} may be a stream at another rate, or along another axis. Pass keys= to "
                f"choose arrays of one length, such as keys={names}."
            )
    return names, [name for name in holders if name not in names]


def _shapes(source: Source, ignored: Sequence[str]) -> Shapes:
    shapes = source.frame_shapes()
    if paths := {source.path_of(name) for name in ignored} - {None}:
        shapes = {n: shape for n, shape in shapes.items() if source.path_of(n) not in paths}
    return shapes


def _frames_and_rivals(
    source: Source, shapes: Shapes, rows: int | None, padded: bool
) -> tuple[list[str], list[str]]:
    """The arrays with a row per frame, and their rivals: others that may hold frames too."""
    if not shapes:
        raise StoreError(f"{source.name} holds no array with rows")
    paths = {name: source.path_of(name) for name in shapes}
    axes = {
        n: (path is not None and source.dimension_names(path)) or () for n, path in paths.items()
    }

    coordinates = {name for name in shapes if axes[name] == (name.rpartition("/")[2],)}
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    largest = max(
        shapes, key=lambda n: (shapes[n][0] == rows, n not in coordinates, sizes[n], len(shapes[n]))
    )
    rows, row_axis = shapes[largest][0] if rows is None else rows, (*axes[largest], None)[0]
    candidates, rivals = dict(shapes), []
    for name, own in axes.items():
        if not (row_axis and own and own[0]) or own[0] == row_axis:
            continue
        is_static = name in coordinates or own[0] in axes[largest]
        if is_static or shapes[name][0] != rows:  # else it may be the row's axis, by another name
            del candidates[name]
            if row_axis in own or (not is_static and _TIME_AXIS.fullmatch(own[0])):
                rivals.append(name)
    names = _per_frame(source, candidates, rows, padded)
    for name in candidates.keys() - names:
        length = shapes[name][0]
        is_short = 10 * length <= rows or (length <= _FEW_ROWS and 2 * length < rows)
        is_large = sizes[name] >= sizes[largest]
        if not is_short or is_large or (row_axis and axes[name][:1] == (row_axis,)):
            rivals.append(name)
    return names, sorted(rivals)


def _per_frame(source: Source, shapes: Shapes, rows: int, padded: bool) -> list[str]:
    if padded:
        # Take the shortest arrays that fit, and any less than twice as long as the stated length.
        # A longer one is a stream at a higher rate, not a padded array.
        least = min((shape[0] for shape in shapes.values() if shape[0] >= rows), default=rows)
        names = [n for n, s in shapes.items() if s[0] == least or rows <= s[0] < 2 * rows]
    else:
        names = [name for name, shape in shapes.items() if shape[0] == rows]
    if not names:
        stated = "the stated length is" if padded else "its episode ends finish at"
        raise StoreError(
            f"In {source.name}, {stated} {rows} rows, which no array has: {_listed(shapes)}"
        )
    return names


def _listed(shapes: Shapes) -> str:
    return comma_list([f"{name!r} ({shape[0]} rows)" for name, shape in shapes.items()])
