"""Finds arrays by name, and finds the ones that have a row per frame."""

import math
from collections import Counter
from collections.abc import Sequence

from fastpipe.datasets.keys import array_called, parse_keys
from fastpipe.errors import StoreError, warn
from fastpipe.formats.protocol import Shapes, Source, ask_each
from fastpipe.support.arguments import list_choices
from fastpipe.support.extras import is_from


def is_from_a_format(value: object) -> bool:
    """Whether it is an object of zarr's or h5py's."""
    return is_from(type(value), "zarr", "h5py")


def find_array(source: Source, name: str) -> str:
    """The path of the array that a user means by `name`."""
    if (path := source.path_of(name)) is not None:
        return path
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
) -> list[str]:
    """The names that `keys=None` stands for.

    `known_rows` has each source's row count where something states it; `padded` says that the
    arrays may be longer than that. `ignored` names arrays with a row for each episode.
    """
    all_shapes = ask_each(sources, lambda source: _on_frame_axis(source, _shapes(source, ignored)))
    known = dict(zip(sources, zip(all_shapes, known_rows, strict=True), strict=True))
    chosen = ask_each(sources, lambda source: _per_frame(source, *known[source], padded))
    votes = Counter(name for names in chosen for name in names)
    # In a short episode an unrelated array may have the right length by chance.
    holders = Counter(name for shapes in all_shapes for name in shapes)
    names = [name for name, count in votes.items() if 2 * count >= holders[name]]
    if not names:
        raise StoreError(
            f"The joined sources disagree: {sources[0].name} has frames in {chosen[0]}, and "
            f"{sources[-1].name} in {chosen[-1]}. Pass keys= to choose."
        )
    left_out = {n: s for shapes in all_shapes[::-1] for n, s in shapes.items() if n not in names}
    if left_out:
        warn(
            f"Left out, since they do not have one row per frame: {_listed(left_out)}. "
            "Pass keys= to choose arrays without this warning."
        )
    return names


def _shapes(source: Source, ignored: Sequence[str]) -> Shapes:
    shapes = source.frame_shapes()
    if paths := {source.path_of(name) for name in ignored} - {None}:
        shapes = {n: shape for n, shape in shapes.items() if source.path_of(n) not in paths}
    return shapes


def _per_frame(source: Source, shapes: Shapes, rows: int | None, padded: bool) -> list[str]:
    shapes = {name: shape for name, shape in shapes.items() if shape}
    if not shapes:
        raise StoreError(f"{source.name} holds no array with rows")
    if rows is None:
        rows = _common_length(source, shapes)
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


def _on_frame_axis(source: Source, shapes: Shapes) -> Shapes:
    """Without the coordinates of other axes, which xarray stores beside the data."""
    axes = {n: source.dimension_names(n) if source.has_array(n) else None for n in shapes}
    coordinates = {n: a[0] for n, a in axes.items() if a == (n.rsplit("/", 1)[-1],)}
    leading = {a[0] for name, a in axes.items() if a and name not in coordinates}
    return {
        name: shape
        for name, shape in shapes.items()
        if not leading or name not in coordinates or coordinates[name] in leading
    }


def _common_length(source: Source, shapes: Shapes) -> int:
    """The commonest length, provided that arrays of that length also hold the most values."""
    arrays: Counter[int] = Counter()
    values: Counter[int] = Counter()
    for shape in shapes.values():
        arrays[shape[0]] += 1
        values[shape[0]] += math.prod(shape)
    (length, count), *others = arrays.most_common()
    if any(rivals == count or values[other] > values[length] for other, rivals in others):
        raise StoreError(
            f"It is not clear how many rows {source.name} has: {_listed(shapes)}. "
            "Pass keys= to choose arrays of one length."
        )
    return length


def _listed(shapes: Shapes) -> str:
    items = [f"{n!r} ({f'{s[0]} rows' if s else 'a scalar'})" for n, s in shapes.items()]
    return ", ".join(items[:30]) + (f" and {len(items) - 30} more" if len(items) > 30 else "")
