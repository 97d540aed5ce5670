"""The tensors in a batch: making them from arrays, finding them, and moving them plainly."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from fastpipe.batches.nested import leaves, map_leaves, moves_itself

# Signed and unsigned integers, floats and complex numbers that torch has a dtype for.
_NUMERIC_CODES = frozenset("?bBhHiIlLqQefdFD")
_BY_ITEMSIZE = {
    t.itemsize: t for t in (torch.int8, torch.short, torch.int, torch.long, torch.cdouble)
}
_WITHOUT_DOUBLES = {"mps"}
_SINGLES = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_LARGEST_EXACT_SINGLE = 2**24


def as_tensor(leaf: Any) -> Any:
    """A numeric array as a tensor, sharing its memory where torch can. Anything else as it is."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.char not in _NUMERIC_CODES:
        return leaf
    awkward = any(stride < 0 or stride % leaf.itemsize for stride in leaf.strides)
    if awkward or not (leaf.dtype.isnative and leaf.flags.writeable):
        leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
    # By kind and size, since torch does not know every C name for the same integer.
    return torch.from_numpy(leaf.view(f"{leaf.dtype.kind}{leaf.itemsize}"))


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a type that numpy and every kernel know, to move values unchanged."""
    return tensor.detach().resolve_conj().resolve_neg().view(_BY_ITEMSIZE[tensor.dtype.itemsize])


def copy_on_this_thread(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Fill and return `target`. Torch's own copy would wake an OpenMP thread on every core."""
    np.copyto(as_bits(target).numpy(), as_bits(source).numpy())
    return target


def move_leaf(leaf: Any, device: torch.device) -> Any:
    """One leaf on `device`, by a blocking copy if it is not there already."""
    if type(leaf) is torch.Tensor and leaf.device == device:
        return leaf  # even a `.to` that does nothing would give up the GIL
    leaf = as_tensor(leaf)
    if not moves_itself(leaf):
        return leaf
    if device.type in _WITHOUT_DOUBLES and isinstance(leaf, torch.Tensor):
        leaf = _single_precision(leaf, device)
    moved = leaf.to(device)
    return leaf if moved is None else moved  # some objects move in place


def _single_precision(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    if values.dtype not in _SINGLES:
        return values
    if (values.isfinite() & (values.abs() > _LARGEST_EXACT_SINGLE)).any():
        raise ValueError(
            f"{device.type} has no float64, and float32 would round values as large as this "
            "batch's by several units. Make such values, times for instance, int64; or make them "
            'float32 yourself; or pass device="cpu".'
        )
    return values.to(_SINGLES[values.dtype])


def move_blocking(batch: Any, device: torch.device) -> Any:
    """The batch on `device`, by blocking copies."""
    return map_leaves(lambda leaf: move_leaf(leaf, device), batch)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """Every dense tensor that holds the batch's data, also inside objects with their own `.to`."""
    found: list[torch.Tensor] = []
    for leaf in leaves(batch):
        if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
            found.append(leaf)
        elif moves_itself(leaf):
            found.extend(_search(leaf, {}))
    return found


def _search(value: Any, seen: dict[int, Any]) -> Iterator[torch.Tensor]:
    if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
        return
    seen[id(value)] = value  # held, so that its id is not given to another
    if isinstance(value, torch.Tensor):
        yield from _buffers(value)
        return
    inside = list(getattr(value, "__dict__", {}).values())
    for kind in type(value).__mro__:
        slots = vars(kind).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            inside.append(getattr(value, name, None))
    if isinstance(value, dict):
        inside.extend(value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        inside.extend(value)
    for item in inside:
        yield from _search(item, seen)


def _buffers(tensor: Any) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that wraps others, as jagged ones do
        return tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]
