"""Takes samples from a map-style dataset, through `__getitems__` where it has one."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import Subset

from fastpipe.errors import add_note


def read_samples(dataset: Any, indices: Sequence[int]) -> Iterator[Any]:
    samples = read_at_once(dataset, indices) if reads_at_once(dataset) else None
    is_each = isinstance(samples, list) and len(samples) == len(indices)
    yield from samples if is_each and samples else read_each(dataset, indices)


def reads_at_once(dataset: Any) -> bool:
    # Asked of the type: a wrapper that forwards attributes would skip its own `__getitem__`.
    offers = bool(getattr(type(dataset), "__getitems__", None))
    if offers and type(dataset).__getitems__ is Subset.__getitems__:
        return reads_at_once(dataset.dataset)
    return offers


def read_each(dataset: Any, indices: Sequence[int]) -> Iterator[Any]:
    """An error says which sample it is about."""
    for index in indices:
        try:
            sample = dataset[index]
        except Exception as error:
            add_note(error, f"while reading dataset[{index}]")
            raise
        yield sample


def read_at_once(dataset: Any, indices: Sequence[int]) -> Any:
    try:
        return dataset.__getitems__(list(indices))
    except Exception as error:
        add_note(error, f"while reading the samples {list(indices)}")
        raise
