"""Reads a few samples, to learn which advice would leave them as they are."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple, cast

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fastpipe.datasets.bulk.workers import WorkerProcesses, private_copy, read_samples
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.lerobot import LeRobotDataset
from fastpipe.diagnosis.measure.experiments import brief
from fastpipe.diagnosis.measure.loaders import (
    LoaderFacts,
    follows_epochs,
    layers_of_dataset,
    worker_options,
)
from fastpipe.diagnosis.measure.measurements import SampleFacts
from fastpipe.diagnosis.measure.replay import contents, describe
from fastpipe.formats.cache import DEFAULT_BYTES
from fastpipe.loaders.per_sample.generators import Generators
from fastpipe.loaders.per_sample.probe import (
    ArrayUse,
    RawRead,
    places_to_probe,
    probe,
    watching_raw_reads,
)
from fastpipe.loaders.preloaded.loader import PreloadedLoader

_MOST_PARTS = 32  # of a ConcatDataset, that are read


class _Reading(NamedTuple):
    sample: Any
    seconds: float
    drew: bool  # from a random generator: an augmentation may be too rare to show


def study_samples(loader: LoaderFacts, seconds: float, notes: list[str]) -> SampleFacts | None:
    """None where the loader has no numbered samples, or they cannot be read one by one."""
    source = loader.source
    if not loader.settings.get("samples") or isinstance(source, PreloadedLoader):
        return None
    study: Callable[[Any, float], SampleFacts]
    study = partial(_study, batch_size=getattr(source, "batch_size", None) or 1)
    try:
        if not loader.workers:
            return study(source.dataset, seconds)
        # The dataset may need worker_init_fn, or open a file that its workers must not inherit.
        (found,) = WorkerProcesses(study, source.dataset, 1, **worker_options(source)).run(
            [seconds]
        )
        return cast(SampleFacts, found)
    except Exception as error:  # the loader has just worked, so this is no fault of the user's
        notes.append(
            "No advice on decoding or storing the samples is given. Reading them one by one "
            f"raised {brief(error)}"
        )
        return None


def decoded_per_used(loader: LoaderFacts, samples: SampleFacts | None) -> float | None:
    """Our readers keep recent chunks, so they waste work only under torch's shuffle."""
    if samples is None:
        return None
    sampler = str(loader.settings.get("sampler", "Sequential"))
    in_order = sampler.startswith(("Sequential", "unshuffled"))
    return None if in_order and samples.reader not in ("zarr", "h5py") else samples.decoded_per_used


def _study(dataset: Any, seconds: float, batch_size: int) -> SampleFacts:
    dataset, end = private_copy(dataset), perf_counter() + seconds
    generators, indices = Generators(dataset), list[int]()
    raw, callers = list[RawRead](), set[str]()
    cold, warm, varies = list[_Reading](), list[float](), follows_epochs(dataset)
    layouts = set[str]()

    def note(read: RawRead) -> None:
        raw.append(read)
        callers.add(_installed_caller(read.library))

    def read(index: int, seed: int) -> _Reading:
        generators.seed(seed)
        before, began = contents(generators.states()), perf_counter()
        (sample,) = read_samples(dataset, [index])
        took = perf_counter() - began
        layouts.add(_layout(sample))
        return _Reading(sample, took, contents(generators.states()) != before)

    with generators.put_back():
        for index in _places(dataset):
            if indices and perf_counter() > end:
                # However slow, every place is read once: only one part may be augmented.
                varies = varies or read(index, index).drew
                continue
            with watching_raw_reads(note):
                cold.append(first := read(index, index))
            values = contents(first.sample)  # now, since a dataset may reuse its buffers
            warm.append(read(index, index).seconds)  # the same chunks, from any cache
            varies |= first.drew or contents(read(index, -1 - index).sample) != values
            indices.append(index)
    times, inner = [reading.seconds for reading in cold], _beneath_subsets(dataset)
    facts = partial(SampleFacts, varies=varies, alike=len(layouts) == 1)
    if (arguments := _lerobot_arguments(dataset, indices[0], cold[0].sample)) is not None:
        return facts(reader="lerobot", lerobot_arguments=arguments)
    if raw:
        return facts(
            reader=raw[0].library,
            through=max(callers - _packages_of(dataset), default=""),
            decoded_per_used=sum(map(_bytes_decoded, raw)) / max(1, sum(map(_bytes_used, raw))),
            decoding_share=sum(it.seconds for it in raw) / sum(times),
        )
    samples = probe(dataset, indices).samples
    uses = [use for sample in samples for use in sample]
    if not uses:
        return facts()
    is_plain = isinstance(inner, ChunkDataset) and all(
        getattr(type(inner), method) is getattr(ChunkDataset, method)
        for method in ("__getitem__", "__getitems__", "__len__")
    )
    total = _bytes_stored(samples, len(dataset))
    decoded = sum(map(_bytes_touched, uses)) / len(samples)
    used = sum(use.item_bytes * math.prod(use.extent) for use in uses) / len(samples)
    missed = max(0.0, 1 - (DEFAULT_BYTES + 2 * decoded) / total)  # recent chunks are kept
    decoding = max(0.0, median(times) - median(warm))
    return facts(
        reader="ChunkDataset" if is_plain else "open_arrays",
        decoded_per_used=missed * min(decoded, total / batch_size) / used,
        decoding_share=1.0 if is_plain else decoding / median(times),
        decoded_bytes=int(total),
        seconds_per_byte=decoding / decoded,
    )


def _places(dataset: Any) -> list[int]:
    """A few samples from all over, and one from each part, which may have its own transform."""
    places = places_to_probe(len(dataset))[::2].tolist() or [0]
    if isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        places += [end - 1 for end in ends[:: -math.ceil(len(ends) / _MOST_PARTS)] if end]
    return list(dict.fromkeys(places))


def _installed_caller(library: str) -> str:
    """The installed package that is now indexing an array of `library`, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("fastpipe", "numpy", "torch", library):
            return package if f"-packages{os.sep}" in frame.f_code.co_filename else ""
        frame = frame.f_back
    return ""


def _packages_of(dataset: Any) -> set[str]:
    kinds = {type(layer) for layer in layers_of_dataset(dataset)}
    return {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}


def _layout(sample: Any) -> str:
    return str(sorted((leaf.name, leaf.shape, leaf.dtype) for leaf in describe(sample)))


def _beneath_subsets(dataset: Any) -> Any:
    return _beneath_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def _lerobot_arguments(dataset: Any, index: int, sample: Any) -> str | None:
    """For LeRobot's own class: what makes ours give such samples, as text. None if nothing does."""
    kind = type(dataset)
    if (kind.__module__.partition(".")[0], kind.__name__) != ("lerobot", "LeRobotDataset"):
        return None
    for as_bytes in (False, True):
        with suppress(Exception):  # a version that we cannot read, or a missing extra
            given = dataset.repo_id, dataset.root, dataset.episodes
            ours = LeRobotDataset(
                *given, delta_timestamps=dataset.delta_timestamps, return_uint8=as_bytes
            )
            own = ours[index]
            if dataset.image_transforms is not None:
                own |= {key: dataset.image_transforms(own[key]) for key in ours.meta.camera_keys}
            is_same_row = int(own["index"]) == int(sample["index"])
            if is_same_row and (len(ours), _layout(own)) == (len(dataset), _layout(sample)):
                return ", return_uint8=True" * as_bytes
    return None


def _bytes_used(read: RawRead) -> int:
    return int(np.size(read.values) * read.array.dtype.itemsize)


def _bytes_decoded(read: RawRead) -> int:
    array = read.array
    parts = list(read.selection) if isinstance(read.selection, tuple) else [read.selection]
    gap = next((axis for axis, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    parts = before + [slice(None)] * (len(array.shape) - len(before) - len(after)) + after
    size = array.dtype.itemsize
    for part, length, chunk in zip(parts, array.shape, array.chunks, strict=True):
        rows = np.arange(*part.indices(length)) if isinstance(part, slice) else np.asarray(part)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows % max(1, length)
        size *= len(np.unique(rows // chunk)) * chunk
    return int(size)


def _bytes_touched(use: ArrayUse) -> int:
    """On average, over the places where such a read may start."""
    axes = zip(use.shape, use.chunk, use.extent, use.jumps, strict=True)
    sides = (min(length, chunk * (1 + jumps) + count - 1) for length, chunk, count, jumps in axes)
    return use.item_bytes * math.prod(sides)


def _bytes_stored(samples: Sequence[Sequence[ArrayUse]], length: int) -> float:
    """Where samples read different arrays, there are more unseen: say, a row for each sample."""
    uses = [use for sample in samples for use in sample]
    seen = {use.name: use.item_bytes * math.prod(use.shape) for use in uses}
    if len(uses) == len(seen) * len(samples):
        return sum(seen.values())
    rows = sum(use.item_bytes * math.prod(use.shape[1:]) for use in uses) / len(samples)
    return max(sum(seen.values()), rows * length)
