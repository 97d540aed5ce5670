"""Runs reads of a dataset in order: here, in forked processes, or in threads."""

import copy
import multiprocessing
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

Read = Callable[[Any, Any], Any]  # (dataset, task) -> result


def can_fork() -> bool:
    """A spawned worker cannot import a notebook's classes, and runs an unguarded script again."""
    return (
        sys.platform == "linux"
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
        and not multiprocessing.current_process().daemon
    )


def in_processes(
    read: Read, dataset: Any, tasks: Sequence[Any], count: int
) -> Generator[Any, None, None]:
    """DataLoader's own workers, so that the dataset meets the seeding and threading it expects."""
    loader = DataLoader(
        _Tasks(read, dataset, tasks),
        batch_size=None,
        num_workers=count,
        collate_fn=lambda result: result,
        multiprocessing_context="fork",
    )
    results: Any = iter(loader)
    try:
        yield from results
    finally:
        # After an error they would live on until a garbage collection, and stall it for seconds.
        results._shutdown_workers()


def in_threads(
    read: Read, dataset: Any, tasks: Sequence[Any], count: int
) -> Generator[Any, None, None]:
    """Each thread reads its own shallow copy, so that a file opened on first use is not shared."""
    own = threading.local()

    def run(task: Any) -> Any:
        if not hasattr(own, "dataset"):
            own.dataset = _private_copy(dataset)
        return read(own.dataset, task)

    pool = ThreadPoolExecutor(count, thread_name_prefix="fastpipe-read")
    pending: deque[Future[Any]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(run, task))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _private_copy(dataset: Any) -> Any:
    try:
        clone = copy.copy(dataset)
    except (TypeError, RecursionError):  # it refuses pickling, or forwards unknown attributes
        return dataset
    if isinstance(clone, Subset):
        clone.dataset = _private_copy(clone.dataset)
    elif isinstance(clone, ConcatDataset):
        clone.datasets = [_private_copy(part) for part in clone.datasets]
    return clone


class _Tasks(Dataset[Any]):
    def __init__(self, read: Read, dataset: Any, tasks: Sequence[Any]) -> None:
        self._read, self._dataset, self._tasks = read, dataset, tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> Any:
        return self._read(self._dataset, self._tasks[index])
