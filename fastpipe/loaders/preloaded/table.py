"""Columns on a device, and the gathering of batches from them."""

import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch

from fastpipe.batches.nested import leaves_with_paths, replace_leaves
from fastpipe.batches.tensors import as_bits, move_leaf
from fastpipe.datasets.fields import Field
from fastpipe.device import Allocate
from fastpipe.device import streams as seam
from fastpipe.device.buffers import BufferPool
from fastpipe.loaders.preloaded.filling import DeviceColumn
from fastpipe.plan import Integers
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.windows import Window
from fastpipe.support.cached import cached_property

# Many kernels lack uint16 and float8, so those are gathered as integers of the same size.
_GATHERED_AS_THEY_ARE = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64}
_GATHERED_AS_THEY_ARE |= {torch.float16, torch.float32, torch.float64}
# Row numbers go to the device for many batches at once, but never more than about this many.
_MOST_ROWS_PLANNED = 2**20
# On the host, fresh pages for a value this large cost more than gathering it does.
_SMALLEST_POOLED = 4 * 2**20


@dataclass(frozen=True)
class DeviceTable:
    """A preloaded dataset. `template` is a sample's structure, with a field for each leaf."""

    device: torch.device
    template: Any
    fields: list[Field]
    values: list[DeviceColumn | None]  # each field's rows; None for masks and indexes
    index: SampleIndex | None = None  # the samples, in the source's row numbers
    packed: SampleIndex | None = None  # the same in our rows; None where sample i is row i
    chosen: Integers | None = None  # a subset's sample numbers

    def __len__(self) -> int:
        return len(next(n for n in (self.chosen, self.index, *self.values) if n is not None))

    @property
    def columns(self) -> list[DeviceColumn]:
        """The columns without repeats, since two fields may share one."""
        return list({id(held): held for held in self.values if held is not None}.values())

    def gather(
        self, samples: Integers, cuts: list[int], allocate: Allocate | None = None
    ) -> Generator[list[Any], None, None]:
        """For each batch `samples[cuts[i] : cuts[i + 1]]`, its leaves, in new memory."""
        if self.chosen is not None:
            samples = self.chosen[samples]
        if allocate is None and cuts[1] - cuts[0] < self._most_plain_rows:
            arrays = [cast(torch.Tensor, column).numpy() for column in self.values]
            for start, end in pairwise(cuts):
                yield [torch.from_numpy(array.take(samples[start:end], 0)) for array in arrays]
            return
        rows_per_batch = max(1, cuts[1] - cuts[0]) * sum(len(w.steps) for w in self._windows)
        step = max(1, _MOST_ROWS_PLANNED // rows_per_batch)
        for first in range(0, len(cuts) - 1, step):
            part = cuts[first : first + step + 1]
            own, bounds = samples[part[0] : part[-1]], [cut - part[0] for cut in part]
            plans = {window: self._plan(window, own, bounds) for window in self._windows}
            takers = [
                self._taker(field, held, plans[field.window], allocate)
                if field.kind == "value" and held is not None
                else self._deriver(field, own, plans[field.window])
                for field, held in zip(self.fields, self.values, strict=True)
            ]
            for batch in range(len(part) - 1):
                yield [take(batch) for take in takers]

    def fingerprint(self) -> dict[str, str]:
        """What a saved state must agree on. The values themselves are not compared."""
        columns = [(list(c.shape), str(c.dtype)) for c in self.columns]
        for field, held in zip(self.fields, self.values, strict=True):
            if held is None and field.kind in ("episode", "row"):  # as in stored states
                columns.append(([len(self.columns[0])], "torch.int64"))
        windows = [(field.window.offsets, field.window.pad_mode) for field in self.fields]
        names = [path for path, _ in leaves_with_paths(self.template)]
        samples = [
            self.chosen,
            *(() if self.index is None else (self.index.offsets, self.index.chosen)),
        ]
        return {
            "keys, shapes and dtypes": _digest(repr((names, columns)).encode()),
            "windows": _digest(repr(windows).encode()),
            "episodes or subset": _digest(
                b"".join(part.astype("<i8").tobytes() for part in samples if part is not None)
            ),
        }

    @cached_property
    def build_batch(self) -> Callable[[list[Any]], Any]:
        """Puts leaves into the structure. Tuples become lists, as `default_collate` makes them."""
        template = _tuples_as_lists(self.template)
        if type(template) is list and all(value is None for value in template):
            return list
        if type(template) is dict and all(value is None for value in template.values()):
            return partial(_as_dict, list(template))
        return partial(replace_leaves, template)

    @cached_property
    def _most_plain_rows(self) -> int:
        """A smaller batch is just rows of host tensors, which take less time than a plan would."""
        columns = [
            it
            for it, field in zip(self.values, self.fields, strict=True)
            if isinstance(it, torch.Tensor) and it.is_cpu and it.is_contiguous()
            if it.dtype in _GATHERED_AS_THEY_ARE and field.kind == "value" and not field.as_fraction
        ]
        if self.packed is not None or len(columns) < len(self.values):
            return 0
        return _SMALLEST_POOLED // max(1, *(column[:1].nbytes for column in columns))

    @cached_property
    def _pool(self) -> BufferPool:
        return BufferPool(most_idle=4 * len(self.fields))

    @cached_property
    def _windows(self) -> list[Window]:
        return list(dict.fromkeys(field.window for field in self.fields))

    def _plan(self, window: Window, samples: Integers, bounds: list[int]) -> "_WindowRows":
        if self.packed is None:
            return _WindowRows(samples, None, bounds, self.device)
        return _WindowRows(*window.rows(self.packed.locate(samples)), bounds, self.device)

    def _deriver(
        self, field: Field, samples: Integers, plan: "_WindowRows"
    ) -> Callable[[int], Any]:
        assert self.index is not None
        values = field.derive(self.index.locate(samples), plan.is_pad)
        if values.dtype.kind in "OSU":
            return lambda batch: values[plan.part(batch)].tolist()
        parts = plan.upload(values).split(plan.sizes)
        return lambda batch: parts[batch].clone()

    def _taker(
        self, field: Field, column: DeviceColumn, plan: "_WindowRows", allocate: Allocate | None
    ) -> Callable[[int], Any]:
        blanks = field.window.pad_mode == "zeros" and plan.has_padding
        if not isinstance(column, torch.Tensor):
            return lambda batch: plan.take_text(column, batch, blanks)
        dtype, row_shape, steps = column.dtype, column.shape[1:], plan.steps
        plain = dtype in _GATHERED_AS_THEY_ARE
        bits = column if plain else as_bits(column)
        select = self._selector(bits, plan, allocate)
        if plain and not (steps or blanks or field.as_fraction):
            return select

        def take(batch: int) -> torch.Tensor:
            values = select(batch)
            if blanks:
                values.masked_fill_(plan.masks[batch].view(-1, *[1] * len(row_shape)), 0)
            values = values.view(dtype).view(plan.sizes[batch], *steps, *row_shape)
            return values.float().div_(255) if field.as_fraction else values

        return take

    def _selector(
        self, column: torch.Tensor, plan: "_WindowRows", allocate: Allocate | None
    ) -> Callable[[int], torch.Tensor]:
        """A function from a batch's number to its rows of the column, in one flat run."""
        if not (column.is_cpu and column.is_contiguous()):  # numpy would copy all of it first
            indices = plan.indices
            return lambda batch: torch.index_select(column, 0, indices[batch])
        # Through numpy: on a wrapper's thread, torch would start a second OpenMP thread pool, which
        # slows a step on the CPU by a fifth.
        array, rows = column.numpy(), plan.host_indices
        if allocate is None and array[0].nbytes * len(rows[0]) >= _SMALLEST_POOLED:
            allocate = self._pool.empty
        if allocate is None:
            return lambda batch: torch.from_numpy(array.take(rows[batch], 0))

        def select(batch: int) -> torch.Tensor:
            values = allocate((len(rows[batch]), *array.shape[1:]), column.dtype)
            array.take(rows[batch], 0, values.numpy(), "clip")  # the default mode copies twice
            return values

        return select


class _WindowRows:
    """The row numbers and padding masks of one window for some batches, uploaded when needed."""

    def __init__(self, rows: Integers, is_pad: Any, bounds: list[int], device: torch.device):
        self._rows, self.is_pad, self._bounds, self._device = rows, is_pad, bounds, device
        self.sizes = [end - start for start, end in pairwise(bounds)]
        self.steps: tuple[int, ...] = rows.shape[1:]
        self.has_padding = is_pad is not None and bool(is_pad.any())

    @cached_property
    def indices(self) -> tuple[torch.Tensor, ...]:
        width = self.steps[0] if self.steps else 1
        return tuple(self.upload(self._rows.reshape(-1)).split([n * width for n in self.sizes]))

    @cached_property
    def host_indices(self) -> list[Integers]:
        return [self._rows[start:end].ravel() for start, end in pairwise(self._bounds)]

    @cached_property
    def masks(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.upload(self.is_pad).split(self.sizes))

    def part(self, batch: int) -> slice:
        return slice(self._bounds[batch], self._bounds[batch + 1])

    def take_text(self, column: Any, batch: int, blanks: bool) -> Any:
        part = self.part(batch)
        values = column[self._rows[part]]
        if blanks:
            values[self.is_pad[part]] = column[0][:0]
        if not isinstance(column[0], str | bytes):  # a list per row, which the user may change
            values = np.frompyfunc(list, 1, 1)(values)
        return values.tolist()

    def upload(self, array: Any) -> torch.Tensor:
        """Copy to the device, without waiting for the steps that are queued there."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self._device.type == "cpu":
            return tensor
        streams = seam.streams_for(self._device)
        return (
            move_leaf(tensor, self._device)
            if streams is None
            else streams.copy_async(streams.pin(tensor))
        )


def _as_dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _digest(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def _tuples_as_lists(node: Any) -> Any:
    if type(node) in (tuple, list):
        return [_tuples_as_lists(child) for child in node]
    if type(node) is dict:
        return {key: _tuples_as_lists(child) for key, child in node.items()}
    return node
