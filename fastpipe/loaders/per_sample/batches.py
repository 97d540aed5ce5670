"""Making one batch, wherever that runs, and whether it can run in another process."""

import io
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.batches.nested import map_leaves
from fastpipe.datasets.bulk.workers import add_note, read_at_once, read_each, reads_at_once
from fastpipe.errors import warn
from fastpipe.formats.cache import CACHE
from fastpipe.loaders.generators import Generators

_MOST_COPIED_BYTES = 128 * 1024


class BatchTask(NamedTuple):
    indices: list[int]
    seed: int
    pass_number: int


class BatchMaker:
    """Gives a batch, then the bytes decoded here in this pass: all, and those decoded before."""

    def __init__(self, collate: Callable[[Any], Any], is_batched: bool, pins: bool = False) -> None:
        self._collate, self._is_batched, self._pins = collate, is_batched, pins

    def __call__(self, dataset: Any, task: BatchTask) -> tuple[Any, int, int]:
        try:
            batch = self._make(dataset, task.indices)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error
        if self._pins:
            batch = map_leaves(_pinned, batch)
        return batch, CACHE.decoded_bytes, CACHE.repeated_bytes

    def _make(self, dataset: Any, indices: list[int]) -> Any:
        if not self._is_batched:
            (samples,) = read_each(dataset, indices)
        elif reads_at_once(dataset):  # what that returns is between it and collate_fn
            samples = read_at_once(dataset, indices)
        else:
            samples = list(read_each(dataset, indices))
        try:
            return self._collate(samples)
        except Exception as error:
            add_note(error, f"while collating the samples {indices}")
            raise


class WorkerBatchMaker(BatchMaker):
    """A worker's generators and cache are its own, so it may seed the one and limit the other."""

    def __init__(self, collate: Callable[[Any], Any], is_batched: bool, memory: int) -> None:
        super().__init__(collate, is_batched)
        self._memory, self._pass_number = memory, -1

    def __call__(self, dataset: Any, task: BatchTask) -> Any:
        if task.pass_number != self._pass_number:
            self._pass_number = task.pass_number
            self._generators = Generators((dataset, self._collate))
            CACHE.set_limit_for_good(self._memory)
            CACHE.count_afresh()
        self._generators.seed(task.seed)
        return _Pickled(super().__call__(dataset, task))


class _Pickled:
    """Arrives as the value itself. Pickled at once, since a queue would only print an error."""

    def __init__(self, value: Any) -> None:
        self._data = bytes(_BatchPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _BatchPickler(ForkingPickler):
    """Handing a tensor over in shared memory takes a connection; a small one is better copied."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            with suppress(TypeError, RuntimeError):  # numpy lacks its type, or it is on a GPU
                if 0 < value.nbytes <= _MOST_COPIED_BYTES:
                    return _tensor_of, (value.numpy(),)
        return NotImplemented


def _tensor_of(values: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(values).clone()  # so that it owns its memory, and can be resized


def _pinned(value: Any) -> Any:
    return value.pin_memory() if hasattr(type(value), "pin_memory") else value


def processes_can_serve(context: Any, needed: Any) -> bool:
    """Whether workers can be started, and given the objects in `needed`."""
    if multiprocessing.current_process().daemon:
        return False
    if context is None:  # asking for the default context would fix it for the whole program
        context = multiprocessing.get_start_method(allow_none=True)
        context = context or multiprocessing.get_all_start_methods()[0]
    if (context if isinstance(context, str) else context.get_start_method()) == "fork":
        return True
    trial = _TrialPickler(io.BytesIO())
    try:
        trial.dump(needed)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        warn(
            f"Worker processes cannot be sent this dataset or its functions ({error}), so threads "
            "read it instead. Pass threads= in place of num_workers= to say that this is meant."
        )
        return False
    except RuntimeError:  # multiprocessing's locks and queues are pickled only as a worker starts
        pass
    main = getattr(sys.modules["__main__"], "__file__", None)
    return not trial.needs_main or (main is not None and os.path.exists(main))


class _TrialPickler(pickle.Pickler):
    needs_main = False  # a notebook's classes and functions cannot be imported

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type | FunctionType):
            self.needs_main |= value.__module__ == "__main__"
        return "skipped" if isinstance(value, torch.Tensor | np.ndarray) else None
