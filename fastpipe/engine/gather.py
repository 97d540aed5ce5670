"""Cached rows to a batch's values: the second and last touch of each byte."""

import threading
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.device.buffers import BufferPool
from fastpipe.engine.budget import Budget
from fastpipe.engine.cache import Admission
from fastpipe.engine.groups import Group
from fastpipe.engine.jobs import Caches, load_table, runs_of
from fastpipe.engine.located import Piece
from fastpipe.engine.requests import Request, Supply
from fastpipe.engine.whole_cache import FirstComeCache
from fastpipe.formats.reading import Load, carry_out
from fastpipe.native.calls import LEFT_ROW, Take
from fastpipe.plan import Integers
from fastpipe.plan.windows import Window

_FLOAT = np.dtype(np.float32)


def blanked(rows: Integers) -> Integers:
    """Marks rows to be cleared. Applied again, it gives them back."""
    return -3 - rows


def decodable_in_batch(fields: Sequence[Field], budget: Budget) -> list[Group]:
    """The streamed groups whose bands are single rows that the shuffle will not soon use again."""
    converted = {field.column for field in fields if field.as_fraction}
    return [
        group
        for group, _ in budget.streamed
        if budget.evict_newest
        and group.grid.longest_band == 1
        and (budget.recipe.kind == "exact" or sum(len(w.steps) for w in group.windows) == 1)
        and not any(c.is_remote or c.holds_strings or c in converted for c in group.columns)
    ]


class Gatherer:
    def __init__(
        self, fields: Sequence[Field], pool: BufferPool, allocate: Allocate | None
    ) -> None:
        self._fields, self._pool, self._allocate = fields, pool, allocate
        self._allocating = threading.Lock()

    def supplies(
        self, piece: Piece, caches: Caches, admissions: Sequence[Admission]
    ) -> list[Supply]:
        located, found = piece.located, {}
        for cache, admission in zip(caches.all, admissions, strict=True):
            at = 0
            for window in cache.group.windows:
                steps = at if window.offsets is None else slice(at, at + len(window.steps))
                at += len(window.steps)
                rows = np.ascontiguousarray(admission.rows[:, steps])
                if window.pad_mode == "zeros":
                    rows = np.where(located.windows[window][1][piece.samples], blanked(rows), rows)
                table = None
                if isinstance(cache, FirstComeCache):
                    table = _direct_table(piece, cache.group, window, rows)
                for column, arena in zip(cache.group.columns, cache.arenas, strict=True):
                    direct = None if table is None else Load(caches.readers[column], table, arena)
                    found[column, window] = Supply(arena, rows, direct)
        own_rows = np.arange(piece.cuts[0], piece.cuts[-1])
        return [
            Supply(located.derived(f), own_rows) if f.column is None else found[f.column, f.window]
            for f in self._fields
        ]

    def gather(self, request: Request, share: int, stop: bytearray) -> None:
        """One share of the samples, with all their fields in one release of the GIL."""
        shares, samples = request.shares or 1, request.samples
        if shares == 1:
            self._make_room(request)
        else:
            with self._allocating:
                if request.outs is None:
                    self._make_room(request)
        assert request.outs is not None
        low, high = len(samples) * share // shares, len(samples) * (share + 1) // shares
        first, end = samples.start + low, samples.start + high
        takes, loads, fractions = [], [], []
        for (arena, rows, direct), out in zip(request.supplies, request.outs, strict=True):
            if not out.size:
                continue
            part = out if shares == 1 else out[low:high]
            if part.dtype != arena.dtype:
                fractions.append((self._pool.empty_array(part.shape, arena.dtype), part))
                part = fractions[-1][0]
            takes.append(Take(arena, rows[first:end], part))
            if direct is not None:
                steps = rows.size // len(rows)
                table = runs_of(direct.runs[first * steps : end * steps], 1)
                loads.append(Load(direct.reader, table, out.reshape(-1, *arena.shape[1:])))
        carry_out(takes, loads, stop)
        for levels, part in fractions:
            np.divide(levels, np.float32(255), out=part)

    def join(self, parts: list[list[Any]]) -> list[Any]:
        """The values of a batch that was gathered in several parts."""
        values: list[Any] = []
        for same in zip(*parts, strict=True):
            if isinstance(same[0], list):
                values.append(list(chain.from_iterable(same)))
                continue
            arrays = [part.numpy() for part in same]
            shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
            tensor, out = self._new(shape, arrays[0].dtype, self._allocate)
            np.concatenate(arrays, out=out)
            values.append(tensor)
        return values

    def _make_room(self, request: Request) -> None:
        """Text is gathered here too, since it needs the GIL anyway."""
        allocate = None if request.piece.is_part else self._allocate
        samples, values, outs = request.samples, [], []
        for field, (arena, rows, _) in zip(self._fields, request.supplies, strict=True):
            if arena.dtype.kind in "OSU":
                values.append(_take_text(arena, rows[samples.start : samples.stop]))
                outs.append(arena[:0])
                continue
            shape = (len(samples), *rows.shape[1:], *arena.shape[1:])
            tensor, out = self._new(shape, _FLOAT if field.as_fraction else arena.dtype, allocate)
            values.append(tensor)
            outs.append(out)
        request.values, request.outs = values, outs

    def _new(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], allocate: Allocate | None
    ) -> tuple[Any, NDArray[Any]]:
        if allocate is None:
            out = self._pool.empty_array(shape, dtype)
            return torch.from_numpy(out), out
        tensor = allocate(shape, torch.from_numpy(np.empty(0, dtype)).dtype)
        return tensor, tensor.numpy()


def _direct_table(piece: Piece, group: Group, window: Window, rows: Integers) -> Integers:
    """An entry for every row of the window, whose page is its place in its own batch."""
    bands = group.grid.locate(piece.located.windows[window][0][piece.samples].ravel())[0]
    steps = len(window.steps)
    starts = (np.array(piece.cuts[:-1]) - piece.cuts[0]) * steps
    table = load_table(
        group, bands, np.arange(rows.size) - np.repeat(starts, np.diff(piece.cuts) * steps)
    )
    table[:, 2] = rows.ravel() == LEFT_ROW
    return table


def _take_text(arena: NDArray[Any], rows: Integers) -> Any:
    is_held = rows >= 0
    if is_held.all():
        return arena.take(rows, axis=0).tolist()
    strings = arena.take(np.where(is_held, rows, blanked(rows)), axis=0)
    if strings.size:
        strings[~is_held] = strings.flat[0][:0]  # text or bytes, as the stored rows are
    return strings.tolist()
