"""The root attribute of a store written by `to_zarr`.

Version 1 is `{"version": 1, "complete": bool, "keys": tree}`. A tree is an array's path,
`{"tuple": [tree, ...]}` or `{"dict": [[name, tree], ...]}`: JSON has no tuples, and zarr 2 sorts
the names of an object.

Version 2 is written only for a selection of windows, which a reader of version 1 would overlook.
The array `meta/selection` then has each sample's anchor row, and the nearest row of its episode.
"""

from collections.abc import Mapping
from typing import Any

from fastpipe.errors import StoreError
from fastpipe.support.versioned import VersionedFormat

ATTRIBUTE = "fastpipe"
SELECTION = "meta/selection"
_FORMAT = VersionedFormat(
    name=None,
    version=2,
    description="what to_zarr writes",
    advice="Write the store again with to_zarr, or delete that attribute to open its arrays.",
    error=StoreError,
)


def store_attributes(keys: Any, *, complete: bool, selects: bool = False) -> dict[str, Any]:
    """The root attributes of a store whose samples mirror `keys`."""
    record = {"version": 1, "complete": complete, "keys": _encode(keys)}
    return {ATTRIBUTE: record | {"version": 2, "selects": True} if selects else record}


def stored_keys(attributes: Mapping[str, Any], where: str) -> Any:
    """What `keys=None` means for this store, or None if `to_zarr` did not write it."""
    if ATTRIBUTE not in attributes:
        return None
    record, name = attributes[ATTRIBUTE], f"The {ATTRIBUTE!r} attribute of {where}"
    _FORMAT.check(record, name)
    if record.get("complete") is not True:
        raise StoreError(
            f"{where} is unfinished: the to_zarr call that writes it failed or is still running. "
            "Run that call again."
        )
    with _FORMAT.parsing(name):
        return _decode(record["keys"])


def _encode(keys: Any) -> Any:
    if isinstance(keys, Mapping):
        return {"dict": [[name, _encode(child)] for name, child in keys.items()]}
    if isinstance(keys, tuple):
        return {"tuple": [_encode(child) for child in keys]}
    return keys


def _decode(tree: Any) -> Any:
    match tree:
        case str():
            return tree
        case {"tuple": list(children)}:
            return tuple(_decode(child) for child in children)
        case {"dict": list(pairs)}:
            return {name: _decode(child) for name, child in pairs}
    raise ValueError(f"not a tree of array paths: {tree!r}")
