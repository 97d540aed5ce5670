"""Runs reads of a user's dataset, in order: in torch's worker processes, or in threads."""

import copy
import ctypes
import multiprocessing
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, get_worker_info

from fastpipe.support.parallel import map_ahead

Read = Callable[[Any, Any], Any]  # (dataset, task) -> result


def can_fork() -> bool:
    """Only forks serve: spawn cannot import a notebook's classes, and reruns a bare script."""
    return (
        sys.platform == "linux"
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
        and not multiprocessing.current_process().daemon
    )


class WorkerProcesses:
    """DataLoader's own workers, so that the dataset meets the seeding and threading it expects.

    They take tasks in turn. `options` are DataLoader's.
    """

    def __init__(self, read: Read, dataset: Any, count: int, **options: Any) -> None:
        self._feed = _TaskFeed()
        start = partial(_start_worker, options.pop("worker_init_fn", None))
        self._loader: Any = DataLoader(
            _Tasks(read, dataset),
            batch_size=None,
            sampler=self._feed,
            num_workers=count,
            collate_fn=_as_it_is,
            worker_init_fn=start,
            **options,
        )

    @property
    def is_usable(self) -> bool:
        return self._loader is not None

    def run(self, tasks: Iterable[Any]) -> Generator[Any, None, None]:
        """The workers start now, on the caller's thread. After an error they are gone for good."""
        self._feed.tasks = iter(tasks)
        return self._results(iter(self._loader))

    def _results(self, results: Iterator[Any]) -> Generator[Any, None, None]:
        # torch stops its workers when their iterator dies, so no traceback may keep that alive.
        try:
            yield from results
        except GeneratorExit:
            raise
        except BaseException as error:
            self._loader = None
            link: BaseException | None = error
            while link is not None:
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            raise
        finally:
            del results


def in_processes(
    read: Read, dataset: Any, tasks: Iterable[Any], count: int
) -> Generator[Any, None, None]:
    return WorkerProcesses(read, dataset, count, multiprocessing_context="fork").run(tasks)


def in_threads(
    read: Read,
    dataset: Any,
    tasks: Iterable[Any],
    count: int,
    *,
    ahead: int = 1,
    timeout: float | None = None,
) -> Generator[Any, None, None]:
    """Each thread reads its own shallow copy, so that a file opened on first use is not shared."""
    own = threading.local()

    def run(task: Any) -> Any:
        if not hasattr(own, "dataset"):
            _keep_torch_on_this_thread()
            own.dataset = private_copy(dataset)
        return read(own.dataset, task)

    return map_ahead(run, tasks, count, ahead, timeout)


def _keep_torch_on_this_thread() -> None:
    """Limits this thread to one OpenMP thread, as torch does in a worker process.

    `torch.set_num_threads` would also change it for every thread that the user starts later.
    """
    torch.get_num_threads()  # a thread's first use of torch sets its count
    with suppress(OSError, AttributeError):  # torch was built without OpenMP
        # Windows does not find a function through the libraries that link to it.
        library = "libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__
        ctypes.CDLL(library).omp_set_num_threads(1)


def private_copy(dataset: Any) -> Any:
    """A shallow copy, also of the datasets inside a Subset or a ConcatDataset."""
    if type(dataset) in (list, tuple, dict):
        return dataset
    try:
        clone = copy.copy(dataset)
    except (TypeError, RecursionError):  # it refuses pickling, or forwards unknown attributes
        return dataset
    if isinstance(clone, Subset):
        clone.dataset = private_copy(clone.dataset)
    elif isinstance(clone, ConcatDataset):
        clone.datasets = [private_copy(part) for part in clone.datasets]
    return clone


class _Tasks(Dataset[Any]):
    def __init__(self, read: Read, dataset: Any) -> None:
        self._read, self.dataset = read, dataset

    def __getitem__(self, task: Any) -> Any:
        return self._read(self.dataset, task)


class _TaskFeed:
    """A sampler whose tasks can be replaced, so that the same workers serve another pass."""

    tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


def _start_worker(own: Callable[[int], Any] | None, number: int) -> None:
    # Users expect their own dataset in `get_worker_info().dataset`, which is read-only.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if own is not None:
        own(number)


def _as_it_is(result: Any) -> Any:
    return result
