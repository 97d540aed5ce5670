"""Cached rows to a batch's values: the second and last touch of each byte."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.device.buffers import BufferPool
from fastpipe.engine.groups import Group
from fastpipe.engine.pieces import Piece, distinct_windows
from fastpipe.plan import Integers


class _Source(NamedTuple):
    """Where one value comes from."""

    arena: NDArray[Any]
    cache: int
    pick: int | slice | None  # its part of the rows of its group's windows
    torch_dtype: torch.dtype | None  # None for strings


class Gatherer:
    def __init__(
        self, fields: Sequence[Field], caches: Sequence[tuple[Group, list[NDArray[Any]]]]
    ) -> None:
        sources = {}
        for number, (group, arenas) in enumerate(caches):
            at = 0
            for window in group.windows:
                pick = at if window.offsets is None else slice(at, at + len(window.steps))
                at += len(window.steps)
                for column, arena in zip(group.columns, arenas, strict=True):
                    dtype = None if column.holds_strings else torch.from_numpy(arena[:0]).dtype
                    alone = len(group.windows) == 1
                    sources[column, window] = _Source(arena, number, None if alone else pick, dtype)
        windows = distinct_windows(fields)
        self._fields = [
            (f, windows.index(f.window), sources[f.column, f.window] if f.column else None)
            for f in fields
        ]
        self._pool = BufferPool(most_idle=4 * len(fields) + 8)

    def __call__(self, piece: Piece, rows: list[Integers], allocate: Allocate | None) -> list[Any]:
        """`rows` has each cache's arena rows for this piece."""
        located, part = piece.located, slice(piece.start, piece.stop)
        values = []
        for field, window, source in self._fields:
            is_pad = located.windows[window][1]
            if source is not None:
                wanted = rows[source.cache]
                if source.pick is not None:
                    wanted = wanted[:, source.pick]
                blank = is_pad[part] if field.window.pad_mode == "zeros" else None
                values.append(self._take(source, wanted, blank, allocate))
                continue
            numbers = field.derive(located.anchors, is_pad)[part]
            if numbers.dtype.kind in "OSU":
                values.append(numbers.tolist())
                continue
            tensor = torch.from_numpy(numbers.copy())
            values.append(tensor if allocate is None else _moved(tensor, allocate))
        return values

    def _take(
        self,
        source: _Source,
        rows: Integers,
        blank: NDArray[np.bool_] | None,
        allocate: Allocate | None,
    ) -> Any:
        arena = source.arena
        if source.torch_dtype is None:
            strings = arena.take(rows, axis=0)
            if blank is not None and strings.size:
                strings[blank] = strings.flat[0][:0]
            return strings.tolist()
        shape = rows.shape + arena.shape[1:]
        if allocate is None:
            out = self._pool.empty_array(shape, arena.dtype)
            tensor = torch.from_numpy(out)
        else:
            tensor = allocate(shape, source.torch_dtype)
            out = tensor.numpy()
        arena.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice
        if blank is not None:
            out[blank] = 0
        return tensor


def join_parts(parts: list[list[Any]], allocate: Allocate | None) -> list[Any]:
    """The values of a batch that was gathered in several pieces."""
    values: list[Any] = []
    for same in zip(*parts, strict=True):
        if isinstance(same[0], list):
            values.append(list(chain.from_iterable(same)))
        else:
            tensor = torch.from_numpy(np.concatenate([part.numpy() for part in same]))
            values.append(tensor if allocate is None else _moved(tensor, allocate))
    return values


def _moved(tensor: torch.Tensor, allocate: Allocate) -> torch.Tensor:
    target = allocate(tuple(tensor.shape), tensor.dtype)
    target.numpy()[...] = tensor.numpy()
    return target
