"""The shape of a sample: `keys`, `windows` and `pad_mode`, checked and resolved."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from fastpipe.batches.nested import Path
from fastpipe.datasets.fields import Column, Field
from fastpipe.plan.windows import FARTHEST_OFFSET, LONGEST_WINDOW, PAD_MODES, Window
from fastpipe.support.arguments import list_choices, one_of, whole_number

MASK_SUFFIX = "_is_pad"
INDEX_FIELDS = {"episode_index": "episode", "row_index": "row"}


class Leaf(NamedTuple):
    """One value that `keys` asks for."""

    array: str
    name: str  # its key in a dict; elsewhere the array's name
    path: str  # the names from the top of the sample, joined by "/"
    short_name: str = ""  # the name without "data/", which `windows` may use too


def parse_keys(
    keys: Any, shorten: Callable[[str], str], name: str | None = None, above: str = ""
) -> Any:
    """Nested dicts and tuples of `Leaf`."""
    if isinstance(keys, str):
        name = keys if name is None else name
        return Leaf(keys, name, above + name, shorten(name))
    above = above if name is None else f"{above}{name}/"
    if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
        keys = {key: key for key in keys}
    if isinstance(keys, Mapping) and keys:
        return {key: parse_keys(inner, shorten, str(key), above) for key, inner in keys.items()}
    if isinstance(keys, tuple) and keys:
        return tuple(parse_keys(inner, shorten, None, above) for inner in keys)
    raise TypeError(
        "keys must be an array's name, a list of names, or a tuple or dict of those, and none of "
        f"them empty; got {keys!r}"
    )


def leaves_by_place(tree: Any, place: Path = ()) -> dict[Path, Any]:
    """Each leaf of a tree or a structure, under the keys and positions that lead to it."""
    if type(tree) not in (dict, tuple):
        return {place: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    found = (leaves_by_place(branch, (*place, key)) for key, branch in branches)
    return {place: leaf for leaves in found for place, leaf in leaves.items()}


def leaves_of(tree: Any) -> list[Leaf]:
    return list(leaves_by_place(tree).values())


def parse_pad(pad: Any) -> bool | tuple[int, int]:
    if isinstance(pad, bool):
        return pad
    if not isinstance(pad, (tuple, list)) or len(pad) != 2:
        raise TypeError(f"pad must be False, True or (before, after); got {pad!r}")
    before, after = whole_number(pad[0], "pad's before"), whole_number(pad[1], "pad's after")
    if max(before, after) > LONGEST_WINDOW:
        raise ValueError(f"pad={pad!r} is past the limit of {LONGEST_WINDOW} rows")
    return before, after


def parse_windows(windows: Any) -> dict[str, tuple[int, ...]]:
    if windows is not None and not isinstance(windows, Mapping):
        raise TypeError(f'windows must be a dict such as {{"action": range(50)}}; got {windows!r}')
    return {str(name): _offsets(name, offsets) for name, offsets in (windows or {}).items()}


def resolve_windows(
    leaves: Sequence[Leaf], windows: Mapping[str, tuple[int, ...]], pad_mode: Any
) -> dict[Leaf, Window]:
    offsets = _by_leaf(leaves, windows, "windows")
    modes = pad_mode if isinstance(pad_mode, Mapping) else {"*": pad_mode}
    for mode in modes.values():
        one_of(mode, "pad_mode", PAD_MODES)
    modes = _by_leaf(leaves, modes, "pad_mode")
    return {leaf: Window(offsets.get(leaf), modes.get(leaf, "edge")) for leaf in leaves}


def matching(leaves: Sequence[Leaf], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings whose name or glob matches a leaf."""
    return {name: value for name, value in settings.items() if _matched_by(name, leaves)}


def lay_out(
    tree: Any,
    windows: Mapping[Leaf, Window],
    columns: Mapping[str, Column],
    *,
    with_masks: bool,
    extras: Sequence[Field] = (),
) -> tuple[list[Field], Any]:
    """The fields to read, and the sample's structure with a field's number at each leaf.

    `extras`, such as "row_index", need no stored array. They go into the outermost dict.
    """
    fields: list[Field] = []

    def add(field: Field) -> int:
        fields.append(field)
        return len(fields) - 1

    def add_extra(sample: dict[Any, Any], taken: Iterable[Any], field: Field) -> None:
        if field.name in taken:
            raise ValueError(
                f"The sample needs the name {field.name!r} for its {field.kind}, and keys uses it "
                f'too. Give that array another name: keys={{"other": "{field.name}", ...}}'
            )
        sample[field.name] = add(field)

    def visit(branch: Any) -> Any:
        if isinstance(branch, Leaf):
            return add(Field(branch.name, "value", windows[branch], columns.get(branch.array)))
        if isinstance(branch, tuple):
            return tuple(map(visit, branch))
        sample: dict[Any, Any] = {}
        for name, inner in branch.items():
            sample[name] = visit(inner)
            if with_masks and isinstance(inner, Leaf) and windows[inner].offsets is not None:
                add_extra(sample, branch, Field(inner.name + MASK_SUFFIX, "mask", windows[inner]))
        return sample

    structure = visit(tree)
    for field in extras:
        if not isinstance(structure, dict):
            argument = "episode_keys" if field.by_episode else "with_index=True"
            raise ValueError(f"{argument} needs a dict sample: give keys as a list or a dict")
        add_extra(structure, structure, field)
    return fields, structure


def fill(structure: Any, values: Sequence[Any], sequence: Callable[[Any], Any]) -> Any:
    """Replaces field numbers by their values, and each tuple by a `sequence`: list or tuple."""
    if isinstance(structure, int):
        return values[structure]
    if isinstance(structure, dict):
        return {
            name: values[inner] if isinstance(inner, int) else fill(inner, values, sequence)
            for name, inner in structure.items()
        }
    return sequence([fill(inner, values, sequence) for inner in structure])


def _offsets(name: object, offsets: Any) -> tuple[int, ...]:
    try:
        steps = tuple(map(operator.index, islice(offsets, LONGEST_WINDOW + 1)))
    except TypeError:
        raise TypeError(
            f"windows[{name!r}] must list whole row offsets, such as range(50) or [-1, 0]; "
            f"got {offsets!r}"
        ) from None
    if not 0 < len(steps) <= LONGEST_WINDOW or max(map(abs, steps)) > FARTHEST_OFFSET:
        raise ValueError(
            f"windows[{name!r}] must have 1 to {LONGEST_WINDOW} offsets, none farther than "
            f"{FARTHEST_OFFSET} rows"
        )
    return steps


def _by_leaf(leaves: Sequence[Leaf], settings: Mapping[str, Any], argument: str) -> dict[Leaf, Any]:
    """Each leaf's setting. A match of its path beats one of its name, which beats a glob."""
    found: dict[Leaf, list[tuple[int, str]]] = {}
    for pattern in settings:
        if not (closeness := _matched_by(pattern, leaves)):
            names = dict.fromkeys(leaf.name for leaf in leaves)
            raise ValueError(
                f"{argument} names {pattern!r}, which matches nothing in the sample. "
                + list_choices(pattern, names)
            )
        for leaf, close in closeness.items():
            found.setdefault(leaf, []).append((close, pattern))
    chosen = {}
    for leaf, matches in found.items():
        best, pattern = max(matches)
        for close, other in matches:
            if close == best and settings[other] != settings[pattern]:
                raise ValueError(
                    f"In {argument}, both {other!r} and {pattern!r} match {leaf.name!r}. "
                    f"Add {leaf.name!r} by name to settle it."
                )
        chosen[leaf] = settings[pattern]
    return chosen


def _matched_by(pattern: str, leaves: Sequence[Leaf]) -> dict[Leaf, int]:
    """The leaves that it names, each with the closeness of the match."""
    found = {leaf: close for leaf in leaves if (close := _closeness(leaf, pattern))}
    # Failing that, it may be an array's name, as in `keys`.
    return found or {leaf: 1 for leaf in leaves if f"/{leaf.array}".endswith(f"/{pattern}")}


def _closeness(leaf: Leaf, pattern: str) -> int:
    if pattern == leaf.path:
        return 3
    names = {leaf.name, leaf.short_name or leaf.name}
    if pattern in names:
        return 2
    if "/" in pattern:
        names.add(leaf.path)
    return int(any(fnmatchcase(name, pattern) for name in names))


def array_called(tree: Any, name: str) -> str:
    """The array behind a name or path in the sample; any other name is taken as an array's."""
    leaves = leaves_of(tree)
    arrays = {leaf.array for leaf in leaves if leaf.path == name}
    arrays = arrays or {leaf.array for leaf in leaves if leaf.name == name}
    if len(arrays) > 1:
        paths = [leaf.path for leaf in leaves if leaf.name == name]
        raise ValueError(f"The sample has {name!r} more than once. {list_choices(name, paths)}")
    return arrays.pop() if arrays else name
