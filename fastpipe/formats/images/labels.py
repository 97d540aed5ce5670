"""Pairs the user's labels with image files. Where the pairing is in doubt, it refuses."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.formats.images.listing import FoundImages
from fastpipe.stores.globs import natural_order
from fastpipe.support.extras import is_from

_NO_DIGITS = str.maketrans("", "", "0123456789")
_SAFE_WAYS = "Give a list of paths in the labels' order, or a dict of labels by file name."


def pair_labels(listing: FoundImages, labels: Any) -> NDArray[Any] | None:
    """A row for each of the listing's files."""
    if labels is None:
        sizes = list((listing.class_sizes or {}).values())
        return np.arange(len(sizes), dtype=np.int64).repeat(sizes) if sizes else None
    if is_from(type(labels), "pandas") and hasattr(labels, "iloc") and listing.listed is None:
        if labels.index.inferred_type != "string":
            raise ValueError(
                "labels is a pandas table whose index has no file names, so it is not clear which "
                f"file in {listing.name} each row is for. Index it by the column of file names, "
                'as in table.set_index("file")["label"], with .to_dict() after that if the names '
                "are numbers. Or give a list of paths in the table's order."
            )
        return _as_array(labels)[_places_by_name(listing, list(labels.index))]
    if isinstance(labels, Mapping):
        return _as_array(list(labels.values()))[_places_by_name(listing, list(labels))]
    values, count = _as_array(labels), len(listing.listed or listing.names)
    if len(values) != count:
        advice = "" if listing.listed else f" in {listing.name}. {_SAFE_WAYS}"
        raise ValueError(f"There are {len(values):,} labels for {count:,} image files{advice}")
    if listing.listed:
        return values.compress(listing.listed, axis=0)
    _refuse_unpadded_numbers(listing.names)
    return values


def _as_array(labels: Any) -> NDArray[Any]:
    """A copy. Python's numbers get the types that torch's DataLoader gives them."""
    if is_from(type(labels), "torch"):
        labels = labels.detach().cpu().numpy()
    if isinstance(labels, str | bytes) or not (isinstance(labels, Sequence) or np.ndim(labels)):
        raise TypeError(
            "labels must be a list, an array, a tensor, or a dict by file name; got "
            f"{labels!r:.80}. Read a table of them with its own library."
        )
    try:
        values = np.array(labels)
        if values.dtype.kind in "OSUT":  # numpy would turn a number or a NaN among text into text
            values = np.array(labels, object)
            if all(isinstance(label, str) for label in values.flat):
                return values
            values = np.array(labels := values.tolist())
    except ValueError:
        raise ValueError("labels must all have one shape") from None
    if values.dtype.kind not in "biuf":
        raise TypeError("labels must be all numbers or all text, with none missing")
    is_plain = isinstance(labels, Sequence) and values.size and type(labels[0]) is int
    wide = np.int64 if is_plain and values.dtype.kind == "i" else values.dtype.newbyteorder("=")
    return values.astype(wide, copy=False)


def _places_by_name(listing: FoundImages, keys: Sequence[Any]) -> list[int]:
    """Keys are paths, file names, or names without the suffix, and all of the same kind."""
    places = {os.path.normpath(str(key)): at for at, key in enumerate(keys)}
    if len(places) < len(keys):
        raise ValueError("labels names a file more than once")
    base, lacking = listing.folder or listing.root, list(listing.names)
    for spell in (
        os.path.normpath,
        os.path.basename,
        lambda name: os.path.splitext(os.path.basename(name))[0],
        lambda name: os.path.abspath(os.path.join(base, name)),
    ):
        names = list(map(spell, listing.names))
        absent = [own for own, name in zip(listing.names, names, strict=True) if name not in places]
        if not absent:
            if len(set(names)) < len(set(listing.names)):
                raise ValueError("Several files have one name, so give labels by their paths")
            return [places[name] for name in names]
        lacking = min(lacking, absent, key=len)
    raise ValueError(f"labels has no entry for {len(lacking):,} file(s), such as {lacking[0]}")


def _refuse_unpadded_numbers(names: Sequence[str]) -> None:
    for one, other in pairwise(names):
        if len(one) <= len(other) or one.translate(_NO_DIGITS) != other.translate(_NO_DIGITS):
            continue
        if natural_order(one) > natural_order(other):
            raise ValueError(
                f"{one} comes before {other} by name, but after it by number, so it is not clear "
                f"which order the labels are in. {_SAFE_WAYS}"
            )
