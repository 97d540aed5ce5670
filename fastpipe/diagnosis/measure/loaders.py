"""A loader's settings, and how to read from it without moving its position."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from fastpipe.diagnosis.measure.image_paths import names_image_files
from fastpipe.diagnosis.measure.measurements import Setting
from fastpipe.loaders.per_sample import DataLoader as OurDataLoader
from fastpipe.loaders.stage import Stage
from fastpipe.loaders.wrappers.wrapper import Wrapper, layers_of

_ASSUMED_QUEUE = 4
_DATALOADER_SETTINGS = ("num_workers", "prefetch_factor", "persistent_workers")
_SETTINGS = ("batch_size", "shuffle", "drop_last", "threads", "memory", "depth", "pin_memory")


@dataclass(frozen=True)
class LoaderFacts:
    source: Any  # the innermost loader
    one_pass: bool
    batches: int | None
    workers: int
    queue: int  # about how many batches it makes ahead
    settings: dict[str, Setting]


def inspect_loader(loader: Any) -> LoaderFacts:
    chain = layers_of(loader)
    source = chain[-1]
    settings: dict[str, Setting] = {"kind": " around ".join(map(_kind, chain))}
    for stage in chain:
        settings |= _plain_attributes(stage, _SETTINGS)
        if isinstance(stage, Stage):
            settings |= _present(stage, "transform")
    settings |= _present(source, "_decoded_dir")
    workers, queue = 0, 0 if isinstance(source, list | tuple) else _ASSUMED_QUEUE
    if isinstance(source, DataLoader):
        settings |= _sampler_settings(source) | _present(source, "multiprocessing_context")
    if isinstance(source, DataLoader | OurDataLoader):
        collate = source.collate_fn
        settings["collate_fn"] = str(getattr(collate, "__name__", type(collate).__name__))
        settings |= _present(source, "worker_init_fn")
        if getattr(source, "threads", None) is None:
            settings |= _plain_attributes(source, _DATALOADER_SETTINGS)
            workers = source.num_workers
            queue = workers * (source.prefetch_factor or 0)
    if (dataset := getattr(source, "dataset", None)) is not None:
        settings["dataset"] = type(dataset).__name__
        if names_image_files(dataset):
            settings["image_files"] = True
        if not isinstance(dataset, IterableDataset):
            settings["samples"] = _length(dataset)
    settings["batches"] = batches = _length(loader)
    queue += _ASSUMED_QUEUE * (len(chain) - 1)
    return LoaderFacts(source, isinstance(source, Iterator), batches, workers, queue, settings)


@contextmanager
def left_as_found(loader: Any, facts: LoaderFacts) -> Iterator[None]:
    """Passes made inside leave the loader's position, and any pass under way, alone."""
    source = facts.source
    with Wrapper(loader).keeping_position():
        if not isinstance(source, DataLoader):
            yield
            return
        # With persistent workers, `iter()` would rewind the user's iterator, so set that aside.
        theirs, source._iterator = getattr(source, "_iterator", None), None
        try:
            yield
        finally:
            source._iterator = theirs


def end_workers(facts: LoaderFacts) -> None:
    """End the persistent workers that were started inside `left_as_found`, once the pass ends."""
    if isinstance(facts.source, DataLoader):
        facts.source._iterator = None


def _kind(layer: Any) -> str:
    """Its class name. Any DataLoader but torch's gets its package's name in front."""
    kind = type(layer)
    is_namesake = kind.__name__ == "DataLoader" and kind is not DataLoader
    return f"{kind.__module__.partition('.')[0]}.DataLoader" if is_namesake else kind.__name__


def _sampler_settings(loader: DataLoader[Any]) -> dict[str, Setting]:
    batches = loader.batch_sampler
    if type(batches) is BatchSampler:
        return _plain_attributes(batches, _SETTINGS) | {"sampler": type(batches.sampler).__name__}
    return {"sampler": type(loader.sampler if batches is None else batches).__name__}


def _present(holder: Any, name: str) -> dict[str, Setting]:
    return {} if getattr(holder, name, None) is None else {name.lstrip("_"): True}


def _plain_attributes(holder: Any, names: tuple[str, ...]) -> dict[str, Setting]:
    values = {name: getattr(holder, name, None) for name in names}
    return {name: value for name, value in values.items() if type(value) in (bool, int)}


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None
