"""Finding cameras in a nested batch by name, and putting the results back."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from fastpipe.batches.nested import Path
from fastpipe.datasets.keys import MASK_SUFFIX
from fastpipe.support.arguments import list_choices, whole_number


def name_of(path: Path) -> str:
    """Such as "obs/cam0", or "1" for a tuple's second item. A lone value is "0"."""
    return "/".join(map(str, path)) or "0"


def parse_cameras(cameras: Any) -> list[str]:
    """The `cameras` argument as a list of patterns."""
    is_list = isinstance(cameras, Iterable) and not isinstance(cameras, str | bytes)
    if isinstance(cameras, set | frozenset):
        cameras = sorted(cameras, key=str)  # every rank must stack them in one order
    patterns = [
        camera if isinstance(camera, str) else str(whole_number(camera, "a camera's position"))
        for camera in (cameras if is_list else [cameras])
    ]
    if not patterns:
        raise ValueError('cameras is empty: give names, globs such as "cam*", or tuple positions')
    return patterns


def parse_follow(follow: Any) -> dict[str, str]:
    """The `follow` argument, as patterns."""
    if follow is None:
        return {}
    if not isinstance(follow, Mapping) or not all(
        isinstance(name, str | int) for name in (*follow, *follow.values())
    ):
        raise TypeError(
            'follow must give each mask or depth map its camera, such as {"depth": "rgb"} or, '
            f"in a tuple, {{1: 0}}; got {follow!r}"
        )
    return {str(follower): str(camera) for follower, camera in follow.items()}


def best_match(name: str, patterns: Iterable[str]) -> str | None:
    """The pattern for a name: its whole path, else its last part, else the first glob to fit."""
    patterns = list(patterns)
    last = name.rpartition("/")[2]
    if name in patterns:
        return name
    if last in patterns and not last.isdecimal():  # a position means the outermost tuple
        return last
    globs = (pattern for pattern in patterns if not pattern.isdecimal())
    if name.endswith(MASK_SUFFIX):
        return None
    return next(
        (glob for glob in globs if fnmatchcase(name, glob) or fnmatchcase(last, glob)), None
    )


def select(patterns: Sequence[str], paths: Sequence[Path], argument: str = "cameras") -> list[Path]:
    """The cameras' paths: in the order of the patterns, then of the batch."""
    chosen: dict[Path, None] = {}
    for pattern in patterns:
        found = [path for path in paths if best_match(name_of(path), [pattern]) is not None]
        if not found:
            raise ValueError(
                f"{argument} names {pattern!r}, which matches nothing in the batch. "
                + list_choices(pattern, map(name_of, paths))
            )
        chosen.update(dict.fromkeys(found))
    return list(chosen)


def select_with_followers(
    patterns: Sequence[str], follow: Mapping[str, str], paths: Sequence[Path]
) -> tuple[list[Path], dict[Path, Path]]:
    """The cameras, and each follower's camera. A follower is no camera, even if a glob fits it."""
    followers = select(list(follow), paths, "follow")
    cameras = [path for path in select(patterns, paths) if path not in followers]
    leaders = {}
    for path in followers:
        wanted = follow[best_match(name_of(path), follow) or ""]
        found = [camera for camera in cameras if best_match(name_of(camera), [wanted])]
        if len(found) > 1:  # such as "left/rgb" and "right/rgb", for "left/depth"
            found = [camera for camera in found if camera[:-1] == path[:-1]]
        if len(found) != 1:
            raise ValueError(
                f"follow gives {name_of(path)!r} the camera {wanted!r}, which must be exactly one "
                "of cameras, and no follower itself. " + list_choices(wanted, map(name_of, cameras))
            )
        leaders[path] = found[0]
    return cameras, leaders


def mask_path(path: Path) -> Path | None:
    """Where a windowed value's padding mask would be."""
    return (*path[:-1], f"{path[-1]}{MASK_SUFFIX}") if path else None


def put_stack(batch: Any, cameras: Sequence[Path], name: str, stacked: Any) -> Any:
    """`batch` without its cameras, and with `stacked` in the outermost dict that held them all.

    Where no dict did, `stacked` takes the first camera's place.
    """
    if () in cameras:
        return stacked
    first = cameras[0][0]
    if isinstance(batch, Mapping):
        rest = _without(batch, cameras)
        if name in rest:
            raise ValueError(f"stack={name!r} is a key of the batch already; choose another name")
        return {**rest, name: stacked}
    items = _items(batch)
    if all(path[0] == first for path in cameras):
        items[first] = put_stack(items[first], _below(first, cameras), name, stacked)
        return _sequence_like(batch, items.values())
    kept: list[Any] = []
    for key, item in items.items():
        if key == first:
            kept.append(stacked)
        kept.extend(_without({key: item}, cameras).values())
    return _sequence_like(batch, kept)


def _without(node: Any, cameras: Sequence[Path]) -> Any:
    """Containers that held only cameras go too."""
    kept = {}
    for key, item in _items(node).items():
        below = _below(key, cameras)
        if not below:
            kept[key] = item
        elif () not in below and len(rest := _without(item, below)):
            kept[key] = rest
    return kept if isinstance(node, Mapping) else _sequence_like(node, kept.values())


def _below(key: Any, cameras: Sequence[Path]) -> list[Path]:
    return [path[1:] for path in cameras if path[0] == key]


def _items(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    raise TypeError(
        f"stack cannot take the cameras out of a {type(node).__name__}; use a dict or a tuple"
    )


def _sequence_like(node: Any, items: Iterable[Any]) -> Any:
    values = list(items)
    if hasattr(node, "_make") and len(values) == len(node):
        return node._make(values)
    return values if isinstance(node, list) else tuple(values)
