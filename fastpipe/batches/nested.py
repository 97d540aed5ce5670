"""Walks nested batches. torch's pytree skips dataclasses and breaks `PackedSequence`.

Mappings, lists, tuples and dataclasses are containers, and keep their types. Everything else is a
leaf. So is any object with its own `.to`, and a batch of text: a list of str or of bytes, or,
inside a container, a list of such lists.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import chain
from typing import Any

import torch

from fastpipe.support.files import FileBytes

Path = tuple[Any, ...]  # keys, positions and field names, from the outside in
Transform = Callable[[Any], Any]  # a batch to a batch
TEXT_TYPES = {str, bytes, FileBytes}
_ROWS = {list, tuple}


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A new batch of the same structure, holding `function(leaf)` for each leaf."""
    if _is_flat_dict(batch):
        return {key: function(leaf) for key, leaf in batch.items()}
    return _map(lambda _, leaf: function(leaf), batch, ())


def map_with_paths(function: Callable[[Path, Any], Any], batch: Any) -> Any:
    """A new batch of the same structure, holding `function(path, leaf)` for each leaf."""
    return _map(function, batch, ())


def map_children(function: Callable[[Any], Any], node: Any) -> Any:
    """One level of `map_leaves`, for a caller that says itself what a leaf is. A leaf is kept."""
    children = _children(node, ("",))
    return node if children is None else _rebuild(node, {k: function(v) for k, v in children})


def leaves_with_paths(batch: Any) -> list[tuple[Path, Any]]:
    """Every leaf with its path, in the order in which the maps visit them."""
    found: list[tuple[Path, Any]] = []
    _collect(batch, (), found)
    return found


def leaves(batch: Any) -> list[Any]:
    """Every leaf, in the order in which the maps visit them."""
    if _is_flat_dict(batch):
        return list(batch.values())
    return [leaf for _, leaf in leaves_with_paths(batch)]


def replace_leaves(template: Any, values: Iterable[Any]) -> Any:
    """The structure of `template` around other leaves: the inverse of `leaves`."""
    remaining = iter(values)
    return _map(lambda _, __: next(remaining), template, ())


def path_name(path: Path, root: str = "batch") -> str:
    """A path for messages, such as `batch['obs'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def moves_itself(value: Any) -> bool:
    """Whether its class has a `.to` method. A dict with `__getattr__` would only seem to."""
    return callable(getattr(type(value), "to", None))


def _is_flat_dict(batch: Any) -> bool:
    """The commonest batch needs no walk."""
    return type(batch) is dict and set(map(type, batch.values())) == {torch.Tensor}


def _map(function: Callable[[Path, Any], Any], node: Any, path: Path) -> Any:
    children = _children(node, path)
    if children is None:
        return function(path, node)
    return _rebuild(node, {key: _map(function, child, (*path, key)) for key, child in children})


def _collect(node: Any, path: Path, found: list[tuple[Path, Any]]) -> None:
    children = _children(node, path)
    if children is None:
        found.append((path, node))
    else:
        for key, child in children:
            _collect(child, (*path, key), found)


def _children(node: Any, path: Path) -> Iterable[tuple[Any, Any]] | None:
    kind = type(node)
    if kind is torch.Tensor:
        return None
    if kind in _ROWS:
        return None if _is_text(node, nested=bool(path)) else enumerate(node)
    if kind is not dict and (moves_itself(node) or kind is torch.Size):
        return None
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return enumerate(node)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__array__"):  # zarr's Array is one
        names = (field.name for field in dataclasses.fields(node))
        return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def _is_text(rows: Any, *, nested: bool) -> bool:
    kinds = set(map(type, rows))
    if nested and kinds <= _ROWS:
        kinds = set(map(type, chain.from_iterable(rows)))
    return bool(kinds) and kinds <= TEXT_TYPES


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    kind: Any = type(node)
    if kind is dict:
        return children
    if kind in _ROWS:
        return kind(children.values())
    if isinstance(node, tuple):
        return getattr(kind, "_make", kind)(list(children.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        try:
            return kind(children)
        except TypeError:  # its constructor takes something else
            return children
    # A copy keeps what a constructor would lose or recompute, such as a default factory.
    clone = copy.copy(node)
    if isinstance(node, MutableMapping | list):
        _unshare(clone)
        for key, child in children.items():
            clone[key] = child
    else:
        for name, child in children.items():
            object.__setattr__(clone, name, child)  # frozen dataclasses too
    return clone


def _unshare(clone: Any) -> None:
    """A shallow copy of a hand-written mapping would still write into the original's dict."""
    attributes = getattr(clone, "__dict__", {})
    if not isinstance(clone, dict | list):
        for name, value in list(attributes.items()):
            if isinstance(value, dict | list):
                attributes[name] = copy.copy(value)
