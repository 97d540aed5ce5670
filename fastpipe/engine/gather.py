"""Rows to a batch's values: from the caches, or where they lack them, from the source."""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.device.buffers import BufferPool
from fastpipe.engine.cache import Cache, Placement
from fastpipe.engine.jobs import Readers
from fastpipe.engine.located import Batches
from fastpipe.engine.requests import FieldRows, Piece, Request
from fastpipe.formats.reading import Load, carry_out
from fastpipe.native.calls import LEFT_ROW, TO, Take
from fastpipe.plan import Integers, offsets_of, segment_of
from fastpipe.plan.grid import Grid

_FLOAT = np.dtype(np.float32)
_CLEARED_ROW = LEFT_ROW - 1


class Gatherer:
    def __init__(
        self, fields: Sequence[Field], readers: Readers, pool: BufferPool, allocate: Allocate | None
    ) -> None:
        self._fields, self.readers, self._pool, self._allocate = fields, readers, pool, allocate
        self._allocating = threading.Lock()

    def field_rows(
        self,
        batches: Batches,
        caches: Sequence[Cache],
        placements: Sequence[Placement],
        pieces: list[Piece],
    ) -> list[FieldRows]:
        located, samples, found = batches.located, batches.samples, {}
        for cache, placement in zip(caches, placements, strict=True):
            at, group = 0, cache.group
            for window in group.windows:
                steps = at if window.offsets is None else slice(at, at + len(window.steps))
                at += len(window.steps)
                stored, is_pad = located.windows[window]
                rows = cleared = np.ascontiguousarray(placement.rows[:, steps])
                if window.pad_mode == "zeros":
                    cleared = np.where(is_pad[samples], _CLEARED_ROW, rows)
                by_kind: dict[bool, list[Integers] | None] = {}
                for column, arena in zip(group.columns, cache.arenas, strict=True):
                    is_text = column.holds_strings  # it is read in full, and blanked afterwards
                    own = rows if is_text else cleared
                    if is_text not in by_kind:
                        by_kind[is_text] = _runs_by_piece(group.grid, stored[samples], own, pieces)
                    found[column, window] = FieldRows(arena, own, by_kind[is_text])
        own_rows = np.arange(samples.start, samples.stop)
        return [
            FieldRows(located.derived(f), own_rows)
            if f.column is None
            else found[f.column, f.window]
            for f in self._fields
        ]

    def gather(self, request: Request, share: int, stop: bytearray) -> None:
        """One share of the pieces, with all their fields in one release of the GIL."""
        with self._allocating:
            for number in range(len(request.outs), len(self._fields)):
                self._make_room(request, self._fields[number], request.fields[number], stop)
        shares, count = request.shares or 1, len(request.pieces)
        pieces = request.pieces[count * share // shares : count * (share + 1) // shares]
        takes, loads, fractions = list[Take](), list[Load](), []
        for field, found, outs in zip(self._fields, request.fields, request.outs, strict=True):
            arena, rows, runs = found
            for number, batch, planned, within in pieces if outs else ():
                part = outs[batch][within]
                if field.as_fraction:
                    fractions.append((self._pool.empty_array(part.shape, arena.dtype), part))
                    part = fractions[-1][0]
                takes.append((arena, rows[planned], part))
                if runs is not None:
                    loads.append(self._load(field, runs[number], part))
        carry_out(takes, loads, stop)
        for levels, part in fractions:
            np.divide(levels, np.float32(255), out=part)

    def _load(self, field: Field, runs: Integers, out: NDArray[Any]) -> Load:
        assert field.column is not None
        if field.window.offsets is not None:
            out = out.reshape(len(out) * out.shape[1], *out.shape[2:])
        return Load(self.readers[field.column], runs, out)

    def _make_room(self, request: Request, field: Field, found: FieldRows, stop: bytearray) -> None:
        """Text is gathered here too, since it needs the GIL anyway."""
        dtype = _FLOAT if field.as_fraction else found.arena.dtype
        sample = found.rows.shape[1:] + found.arena.shape[1:]
        shapes = [(end - start, *sample) for start, end in pairwise(request.batches.cuts)]
        values: list[Any]
        if dtype.kind in "OSU":
            texts, outs = [np.empty(shape, dtype) for shape in shapes], []
            for piece in request.pieces:
                self._text(field, found, piece, texts[piece.batch][piece.within], stop)
            if field.column is not None and not stop[0]:
                is_pad = request.batches.located.windows[field.window][1]
                for text, (start, end) in zip(texts, pairwise(request.batches.cuts), strict=True):
                    field.blank(text, is_pad[start:end])
            values = [text.tolist() for text in texts]
        elif self._allocate is None:
            outs = [self._pool.empty_array(shape, dtype) for shape in shapes]
            values = [*map(torch.from_numpy, outs)]
        else:
            kind = torch.from_numpy(np.empty(0, dtype)).dtype
            values = [self._allocate(shape, kind) for shape in shapes]
            outs = [tensor.numpy() for tensor in values]
        request.values.append(values)
        request.outs.append([] if 0 in sample else outs)

    def _text(
        self, field: Field, found: FieldRows, piece: Piece, out: NDArray[Any], stop: bytearray
    ) -> None:
        rows = found.rows[piece.planned]
        out[rows >= 0] = found.arena[rows[rows >= 0]]
        if found.runs is not None:
            carry_out((), [self._load(field, found.runs[piece.number], out)], stop)


def _runs_by_piece(
    grid: Grid, stored: Integers, rows: Integers, pieces: list[Piece]
) -> list[Integers] | None:
    """The runs that read the `stored` rows wherever `rows` has a LEFT_ROW, each into its piece."""
    if not len(left := (rows.ravel() == LEFT_ROW).nonzero()[0]):
        return None
    starts = np.array([piece.planned.start for piece in pieces]) * (stored.size // len(stored))
    # Each piece's targets lie far from the last's, so that no run goes on from one to the next.
    owners, spacing = segment_of(starts, left), stored.size + 1
    runs = grid.runs_of_rows(stored.ravel()[left], left - starts[owners] + owners * spacing)
    owners, runs[:, TO] = np.divmod(runs[:, TO], spacing)
    runs = runs[owners.argsort(kind="stable")]
    edges = offsets_of(np.bincount(owners, minlength=len(pieces))).tolist()
    return [runs[start:end] for start, end in pairwise(edges)]
