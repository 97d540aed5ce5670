"""Preloads a ChunkDataset as rows. Its windows are gathered later, batch by batch."""

import copy
from contextlib import closing
from functools import reduce
from operator import getitem
from typing import Any

import torch

from fastpipe.batches.nested import Path, Transform, replace_leaves
from fastpipe.datasets import keys
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.loaders.preloaded.filling import DeviceColumn, fill, rows_per_batch
from fastpipe.loaders.preloaded.table import DeviceTable
from fastpipe.loaders.rows import carry_windows, read_in_order, rows_to_copy, shifted_places

_READ_AHEAD_BYTES = 32 * 2**20


def preload_rows(
    dataset: ChunkDataset, device: torch.device, transform: Transform | None
) -> DeviceTable:
    dataset, rows = rows_to_copy(dataset)
    if not len(rows):
        return DeviceTable(device, None, [], [], dataset.index)
    if transform is None:  # keep frames as uint8, and divide by 255 only when gathering
        rows = copy.copy(rows)
        rows.fields = [field._replace(as_fraction=False) for field in rows.fields]
    step = rows_per_batch(sum(field.column.row_bytes for field in rows.fields if field.column))
    with closing(read_in_order(rows, range(len(rows)), step, _READ_AHEAD_BYTES)) as batches:
        if transform is None:
            # An array that the sample holds twice is stored once.
            places = {f.column: place for place, f in rows.fields_by_place.items() if f.column}
            distinct = (
                {at: reduce(getitem, place, batch) for at, place in enumerate(places.values())}
                for batch in batches
            )
            held = dict(
                zip(places, fill(distinct, len(rows), device, None)[1].values(), strict=True)
            )
            fields, structure = dataset.fields, dataset.structure
            values = [held[field.column] if field.column else None for field in fields]
        else:
            template, results = fill(batches, len(rows), device, transform)
            fields, structure, values = _with_windows(dataset, rows, template, results)
    # Without their columns, so that a pickle needs no source.
    fields = [field._replace(column=None) for field in fields]
    template = replace_leaves(structure, [None] * len(fields))
    packed = dataset.index.packed() if dataset.has_windows else None
    return DeviceTable(device, template, fields, values, dataset.index, packed)


def _with_windows(
    dataset: ChunkDataset, rows: ChunkDataset, template: Any, results: dict[Path, DeviceColumn]
) -> tuple[list[Field], Any, list[DeviceColumn | None]]:
    """The fields, the structure and the columns of a sample of a transform's results."""
    sampling, before = dataset.sampling, dataset.fields_by_place
    tree, windows, lost = carry_windows(dataset, template)
    if lost:
        raise ValueError(
            f"windows names {', '.join(map(repr, lost))}, and the transform's output has nothing "
            "of that name. Return a dict that has those keys."
        )
    with_masks = sampling["masks"] and sampling["pad"] is not False
    fields, structure = keys.lay_out(tree, windows, {}, with_masks=with_masks)
    places, shifted = list(keys.leaves_by_place(structure)), shifted_places(dataset)
    for at, place in enumerate(places):
        if place in before and place in results:
            if place in shifted:
                fields[at] = fields[at]._replace(window=before[place].window)
            if before[place].kind == "row" and _is_unchanged(results[place], rows):
                fields[at] = before[place]  # an anchor may lie outside the rows
    return fields, structure, [results.get(place) for place in places]


def _is_unchanged(row_index: DeviceColumn, rows: ChunkDataset) -> bool:
    is_alike = torch.is_tensor(row_index) and row_index.dtype == torch.int64
    return is_alike and row_index.tolist() == rows.index.anchors().rows.tolist()
