"""Copying a ChunkDataset, to a device or a store.

The copy holds single rows, which a transform may change. Its windows are cut when it is read.
"""

import os
from collections.abc import Generator, Mapping
from contextlib import suppress
from glob import glob
from typing import Any, NamedTuple

import numpy as np

from fastpipe.batches.nested import Path, Transform
from fastpipe.datasets import keys
from fastpipe.datasets.bulk.arrays import Arrays
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import is_from_a_format
from fastpipe.engine.groups import memory_for_whole_bands
from fastpipe.formats import open_sources
from fastpipe.loaders.chunked import ChunkLoader
from fastpipe.plan.windows import Window
from fastpipe.support.files import local_path


class CarriedWindows(NamedTuple):
    tree: Any  # the structure of the copy's rows, with a `keys.Leaf` for each value
    windows: dict[keys.Leaf, Window]
    lost: list[str]  # the entries of the dataset's `windows` that match nothing in the copy


def is_source(value: Any, transform: Transform | None) -> bool:
    """Whether it names stored data, rather than holding samples or columns itself."""
    if isinstance(value, list):  # a transform may be what loads each file
        if transform is not None or not value or not all(map(_matches_a_path, value)):
            return False
        # The caller opens them all, so one match of a glob will do here.
        return any(map(_source_count, (glob(os.fsdecode(value[0]))[:1], value[:1])))
    if not is_from_a_format(value):
        return isinstance(value, str | os.PathLike)
    try:
        if _source_count(value) > 1 or Arrays.find(value) is None:  # which opens every array
            return True
    except (TypeError, ValueError):  # it has arrays of other lengths, such as episode ends
        return True
    with suppress(TypeError, ValueError):  # as plain columns, packed values would stay raw
        return isinstance(value, Mapping) and bool(ChunkDataset(value).default_adjustments)
    return False


def _matches_a_path(item: Any) -> bool:
    text = local_path(item) if isinstance(item, str | os.PathLike) else None
    return text is not None and "\0" not in text and (os.path.exists(text) or bool(glob(text)))


def _source_count(value: Any) -> int:
    try:
        return len(open_sources(value))
    except (OSError, TypeError, ValueError):
        return 0


def has_plain_samples(dataset: Any) -> bool:
    """A dataset with its own __getitem__ or `image_transforms` has samples that only it makes."""
    is_chunked = getattr(type(dataset), "__getitem__", None) is ChunkDataset.__getitem__
    return is_chunked and getattr(dataset, "image_transforms", None) is None


def rows_to_copy(dataset: ChunkDataset) -> tuple[ChunkDataset, ChunkDataset]:
    """The dataset without any episode that gives no sample, and a dataset of the rows it needs."""
    if not dataset.has_windows:
        return dataset, dataset
    if dataset.index.chosen is not None:
        dataset = dataset.in_episodes(
            dataset.index.episodes.select(np.flatnonzero(dataset.index.counts))
        )
    return dataset, dataset.every_row()


def carry_windows(dataset: ChunkDataset, template: Any) -> CarriedWindows:
    """The windows of a copy whose rows have the structure of `template`.

    A value that kept its place keeps its window. A new one gets a window by its name or a glob.
    """
    tree = _as_tree(template, (), dataset.table.tree)
    leaves, before = keys.leaves_by_place(tree), dataset.fields_by_place
    # Such values as "row_index" follow from the anchor, and not even "*" gives them a window.
    read = [leaf for at, leaf in leaves.items() if at not in before or before[at].kind == "value"]
    offsets, pad_mode = dataset.sampling["windows"], dataset.sampling["pad_mode"]
    kept = keys.matching(read, offsets)
    kept_modes = keys.matching(read, pad_mode) if isinstance(pad_mode, Mapping) else pad_mode
    windows = dict.fromkeys(leaves.values(), Window())
    windows |= keys.resolve_windows(read, kept, kept_modes)
    windows |= keys.resolve_windows(keys.leaves_of(dataset.table.tree), offsets, pad_mode)
    return CarriedWindows(tree, windows, [name for name in offsets if name not in kept])


def shifted_places(dataset: ChunkDataset) -> set[Path]:
    """The values that `windows` names and that have no time axis: LeRobot's videos of one step."""
    tree, fields = dataset.table.tree, dataset.fields_by_place
    asked = keys.resolve_windows(keys.leaves_of(tree), dataset.sampling["windows"], "edge")
    leaves = keys.leaves_by_place(tree).items()
    return {at for at, leaf in leaves if asked[leaf].offsets and not fields[at].window.offsets}


def _as_tree(node: Any, place: Path, before: Any) -> Any:
    """`before` is the part of the dataset's own tree at this place, or None."""
    if node is None or isinstance(node, str):
        new = keys.Leaf("", str(place[-1]) if place else "", "/".join(map(str, place)))
        return before if isinstance(before, keys.Leaf) else new
    if isinstance(node, Mapping):
        known = before if isinstance(before, dict) else {}
        return {key: _as_tree(child, (*place, key), known.get(key)) for key, child in node.items()}
    if isinstance(node, list | tuple):
        # In a tuple that has grown or shrunk, a position no longer says which value it holds.
        is_same = type(before) is tuple and len(before) == len(node)
        known = dict(enumerate(before)) if is_same else {}
        return tuple(_as_tree(child, (*place, at), known.get(at)) for at, child in enumerate(node))
    raise TypeError(
        f"a transform of a ChunkDataset must return dicts and tuples; got a {type(node).__name__}"
    )


def read_in_order(
    rows: ChunkDataset, wanted: range, batch_size: int, read_ahead: int
) -> Generator[Any, None, None]:
    """Batches of the `wanted` rows, not sharded by rank, with `read_ahead` bytes of buffer."""
    memory = read_ahead + 2 * memory_for_whole_bands(rows.fields, rows.index)
    part = rows if len(wanted) == len(rows) else rows.take(np.arange(wanted.start, wanted.stop))
    with ChunkLoader(part, batch_size, seed=0, memory=memory, world_size=1) as loader:
        yield from loader
