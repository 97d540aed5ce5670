"""Rows to a batch's values: from the caches, or where they lack them, from the source."""

import threading
from collections.abc import Sequence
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
from fastpipe.engine.requests import FieldRows, Request
from fastpipe.formats.reading import Load, carry_out
from fastpipe.native.calls import LEFT_ROW, Take
from fastpipe.plan import Integers

_FLOAT = np.dtype(np.float32)
_CLEARED_ROW = LEFT_ROW - 1


class Gatherer:
    def __init__(
        self, fields: Sequence[Field], readers: Readers, pool: BufferPool, allocate: Allocate | None
    ) -> None:
        self._fields, self.readers, self._pool, self._allocate = fields, readers, pool, allocate
        self._allocating = threading.Lock()

    def field_rows(
        self, batches: Batches, caches: Sequence[Cache], placements: Sequence[Placement]
    ) -> list[FieldRows]:
        located, found = batches.located, {}
        for cache, placement in zip(caches, placements, strict=True):
            at, has_left = 0, placement.rows.min() == LEFT_ROW
            for window in cache.group.windows:
                steps = at if window.offsets is None else slice(at, at + len(window.steps))
                at += len(window.steps)
                stored, is_pad = located.windows[window]
                stored, is_pad = stored[batches.samples], is_pad[batches.samples]
                rows = cleared = np.ascontiguousarray(placement.rows[:, steps])
                if window.pad_mode == "zeros":
                    cleared = np.where(is_pad, _CLEARED_ROW, rows)
                for column, arena in zip(cache.group.columns, cache.arenas, strict=True):
                    own = rows if column.holds_strings else cleared
                    found[column, window] = FieldRows(arena, own, stored if has_left else None)
        own_rows = np.arange(batches.cuts[0], batches.cuts[-1])
        return [
            FieldRows(located.derived(f), own_rows)
            if f.column is None
            else found[f.column, f.window]
            for f in self._fields
        ]

    def gather(self, request: Request, share: int, stop: bytearray) -> None:
        """One share of the samples, with all their fields in one release of the GIL."""
        shares, samples = request.shares or 1, request.samples
        with self._allocating:
            if request.outs is None:
                self._make_room(request, stop)
        assert request.outs is not None
        low, high = len(samples) * share // shares, len(samples) * (share + 1) // shares
        own = slice(samples.start + low, samples.start + high)
        takes, loads, fractions = [], list[Load](), []
        runs: dict[int, Integers] = {}
        for field, found, out in zip(self._fields, request.fields, request.outs, strict=True):
            if not out.size:
                continue
            part = out if shares == 1 else out[low:high]
            if part.dtype != found.arena.dtype:
                fractions.append((self._pool.empty_array(part.shape, found.arena.dtype), part))
                part = fractions[-1][0]
            takes.append(Take(found.arena, found.rows[own], part))
            if found.stored_rows is not None:
                loads += self._uncached(field, found, own, part, runs)
        carry_out(takes, loads, stop)
        for levels, part in fractions:
            np.divide(levels, np.float32(255), out=part)

    def _uncached(
        self,
        field: Field,
        found: FieldRows,
        own: slice,
        out: NDArray[Any],
        runs: dict[int, Integers],
    ) -> list[Load]:
        """The load of the rows that no cache holds. Fields with the same rows share `runs`."""
        assert field.column is not None and found.stored_rows is not None
        if id(found.rows) not in runs:
            if not len(targets := np.flatnonzero(found.rows[own] == LEFT_ROW)):
                return []
            rows = found.stored_rows[own].ravel()[targets]
            runs[id(found.rows)] = field.column.grid.runs_of_rows(rows, targets)
        flat = out.reshape(-1, *field.column.row_shape)
        return [Load(self.readers[field.column], runs[id(found.rows)], flat)]

    def _make_room(self, request: Request, stop: bytearray) -> None:
        """Text is gathered here too, since it needs the GIL anyway."""
        values, outs = [], []
        for field, found in zip(self._fields, request.fields, strict=True):
            arena = found.arena
            shape = (len(request.samples), *found.rows.shape[1:], *arena.shape[1:])
            if arena.dtype.kind in "OSU":
                values.append(self._text(request, field, found, np.empty(shape, arena.dtype), stop))
                outs.append(arena[:0])
                continue
            tensor, out = self._new(shape, _FLOAT if field.as_fraction else arena.dtype)
            values.append(tensor)
            outs.append(out)
        request.values, request.outs = values, outs

    def _text(
        self, request: Request, field: Field, found: FieldRows, out: NDArray[Any], stop: bytearray
    ) -> Any:
        own = slice(request.samples.start, request.samples.stop)
        rows = found.rows[own]
        out[rows >= 0] = found.arena[rows[rows >= 0]]
        if found.stored_rows is not None and out.size:
            carry_out((), self._uncached(field, found, own, out, {}), stop)
        if field.column is not None and not stop[0]:
            field.blank(out, request.batch.located.windows[field.window][1][request.batch.samples])
        return out.tolist()

    def _new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, NDArray[Any]]:
        if self._allocate is None:
            out = self._pool.empty_array(shape, dtype)
            return torch.from_numpy(out), out
        tensor = self._allocate(shape, torch.from_numpy(np.empty(0, dtype)).dtype)
        return tensor, tensor.numpy()
