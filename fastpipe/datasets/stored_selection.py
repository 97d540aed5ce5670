"""Applies the selection of samples that `to_zarr` recorded in a store."""

import numpy as np

from fastpipe.datasets.table import Table
from fastpipe.formats.protocol import ask_each
from fastpipe.plan import offsets_of, segment_of
from fastpipe.plan.samples import SampleIndex


def within_stored_selections(table: Table, index: SampleIndex) -> SampleIndex:
    """The index without the samples that a source's own selection leaves out."""
    stored = ask_each(table.sources, lambda source: source.selection())
    if all(selection is None for selection in stored):
        return index
    anchors, starts = index.anchors(), offsets_of(table.source_rows)
    every = np.c_[anchors.rows, anchors.inside()]
    by_source = np.split(every, every[:, 1].searchsorted(starts[1:-1]))
    parts = zip(stored, by_source, starts, strict=False)
    rows, inside = np.concatenate([own if s is None else s + at for s, own, at in parts]).T
    episodes = index.episodes
    index = index.at_anchors(rows, episodes.numbers[segment_of(episodes.starts, inside)])
    if not len(index):
        raise ValueError(
            f"{table.sources[0].name} was written for a selection of samples, and these windows "
            "fit at none of their anchors. Shorten the windows, or pass pad=True."
        )
    return index
