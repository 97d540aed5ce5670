"""Preloads a ZarrDataset as rows. Its windows are gathered later, batch by batch."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch

from fastpipe.datasets import keys
from fastpipe.datasets.chunked import ZarrDataset
from fastpipe.device import Path, Transform, leaves_with_paths, replace_leaves
from fastpipe.engine.budget import least_memory
from fastpipe.loaders.chunked import ZarrChunkLoader
from fastpipe.loaders.preloaded.filling import fill, rows_per_batch
from fastpipe.loaders.preloaded.table import Output, Table
from fastpipe.plan.windows import Window

_READ_AHEAD_BYTES = 32 * 2**20


def table_from_zarr(
    dataset: ZarrDataset, device: torch.device, transform: Transform | None
) -> Table:
    rows = dataset.unwindowed()
    # An array that the sample holds twice is stored once.
    arrays = [field.column or field.kind for field in rows.fields]
    stored = list(dict.fromkeys(arrays))
    shape = rows.build_batch([None] * len(arrays))
    paths = [path for path, _ in leaves_with_paths(shape)]
    with ZarrChunkLoader(
        rows,
        rows_per_batch(sum(field.column.row_bytes for field in rows.fields if field.column)),
        memory=_READ_AHEAD_BYTES + 2 * least_memory(rows.fields, rows.index),
        rank=0,
        world_size=1,
    ) as loader:
        batches: Any = loader
        if transform is None:
            batches = (
                _distinct([reduce(getitem, p, batch) for p in paths], arrays) for batch in loader
            )
        template, columns = fill(batches, len(rows), device, transform)
    numbers = list(range(len(columns)))
    if transform is None:
        template = shape
        numbers = [stored.index(array) for array in arrays]
    template, outputs = _with_windows(dataset, template, numbers)
    return Table(device, list(columns.values()), template, outputs, dataset.index.packed())


def _distinct(values: list[Any], arrays: list[Any]) -> dict[int, Any]:
    return {arrays.index(array): value for array, value in zip(arrays, values, strict=True)}


def _with_windows(
    dataset: ZarrDataset, template: Any, columns: list[int]
) -> tuple[Any, list[Output]]:
    """Give the rows' values their windows and masks by name, as ZarrDataset does."""
    sampling = dataset.sampling
    known = dict(_named_leaves(dataset.table.tree, ()))
    named = {}
    for number, (path, _) in enumerate(leaves_with_paths(template)):
        new = keys.Leaf("", str(path[-1]) if path else "", "/".join(map(str, path)))
        named[path] = known.get(path, new)._replace(array=str(number))
    extras = [(name,) for name in keys.INDEX_FIELDS] if sampling["with_index"] else []
    windows = keys.resolve_windows(
        [leaf for path, leaf in named.items() if path not in extras],
        sampling["windows"],
        sampling["pad_mode"],
    )
    column_of: dict[str, Any] = {str(number): column for number, column in enumerate(columns)}
    fields, structure = keys.lay_out(
        _as_tree(template, (), named),
        {leaf: windows.get(leaf, Window()) for leaf in named.values()},
        column_of,
        with_masks=sampling["pad"] is not False,
    )
    outputs = [Output(field.column, field.window) for field in fields]  # type: ignore[arg-type]
    return replace_leaves(structure, [None] * len(outputs)), outputs


def _named_leaves(tree: Any, path: Path) -> Iterator[tuple[Path, keys.Leaf]]:
    if isinstance(tree, keys.Leaf):
        yield path, tree
    else:
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _named_leaves(branch, (*path, key))


def _as_tree(node: Any, path: Path, named: dict[Path, keys.Leaf]) -> Any:
    if node is None:
        return named[path]
    if isinstance(node, Mapping):
        return {key: _as_tree(child, (*path, key), named) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return tuple(_as_tree(child, (*path, at), named) for at, child in enumerate(node))
    raise TypeError(
        f"a transform of a ZarrDataset must return dicts and tuples; got a {type(node).__name__}"
    )
