"""ChunkLoader: batches from a ChunkDataset, with each chunk decoded about once an epoch."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from fastpipe.batches.nested import Transform
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import is_from_a_format
from fastpipe.datasets.fingerprint import fingerprint
from fastpipe.device import Allocate, pinned_allocator
from fastpipe.engine.budget import DEFAULT_MEMORY, memory_to_mix_well, mixes_poorly, plan_budget
from fastpipe.engine.reader import DEFAULT_REQUESTS, Engine, default_threads
from fastpipe.errors import warn
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.loaders.dropin import DATALOADER_ARGUMENTS, OrderSettings
from fastpipe.loaders.planned import PlannedLoader
from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.chunks import open_blocks
from fastpipe.plan.recipe import Population, Recipe
from fastpipe.plan.samples import check_sample_numbers
from fastpipe.plan.schedule import Span
from fastpipe.plan.weights import share_out
from fastpipe.support.arguments import list_choices, whole_number
from fastpipe.support.per_process import PerProcess
from fastpipe.support.sizes import format_size, parse_size, size_argument

DATASET_ARGUMENTS = tuple(inspect.signature(ChunkDataset.__init__).parameters)[2:]
_COSTLY_REREADS = 3


class ChunkLoader(PlannedLoader):
    """A DataLoader's stand-in for Zarr, HDF5, LeRobot and .npy data.

    Args:
        dataset: A ChunkDataset or a Subset of one; or any source, with a ChunkDataset's arguments.
        seed: With the epoch, fixes the order. None draws one from torch, and takes rank 0's.
        memory: The cap on decoded data held, in bytes or as text such as "512MiB". Data that fits
            is decoded once and shuffled exactly; other data is shuffled as widely as this allows.
        threads: For decoding. None suits the machine, and 0 uses none.
        transform: Maps a batch to a batch, on every pass.
        rank, world_size: By default, those of torch.distributed.
        even: False counts each sample once over all ranks, whose lengths may then differ. It is
            for validation.
        weights: The share of an epoch for each joined source, or for each item of their list.
        samples_per_epoch: The length of an epoch, over all ranks.
        cache_dir: Keeps remote chunks on disk, up to `cache_size`.
        decoded_dir: Keeps decoded bands on a local disk, up to `cache_size`, for later epochs,
            other ranks and later runs.
        requests: The most requests to a remote store in flight at once.

    DataLoader's other arguments are accepted too; `num_workers` has no effect.
    """

    dataset: ChunkDataset | Subset[Any]

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        memory: int | str = DEFAULT_MEMORY,
        threads: int | None = None,
        pin_memory: bool = False,
        transform: Transform | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        weights: Sequence[float] | None = None,
        samples_per_epoch: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        decoded_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str = "50GiB",
        requests: int = DEFAULT_REQUESTS,
        **dataset_arguments: Any,
    ) -> None:
        settings = OrderSettings(batch_size, shuffle, drop_last, seed, rank, world_size, even)
        self.memory, self.pin_memory = parse_size(memory, "memory"), bool(pin_memory)
        self._threads = None if threads is None else whole_number(threads, "threads")
        self._requests = whole_number(requests, "requests", least=1)
        copied = {
            n: dataset_arguments.pop(n) for n in DATALOADER_ARGUMENTS if n in dataset_arguments
        }
        samples, chosen = _as_dataset(dataset, dataset_arguments)
        super().__init__(samples if chosen is None else dataset, settings, transform, copied)
        self._engine: PerProcess[Engine] = PerProcess()
        access = "shuffled" if settings.shuffle else "sequential"
        if settings.batches is not None:
            if weights is not None or samples_per_epoch is not None:
                raise ValueError(
                    "A sampler chooses the samples: drop weights and samples_per_epoch"
                )
            access = "sampled"
        positions = None
        if chosen is not None:
            if settings.shuffle or weights is not None:  # our own orders go by rows
                positions = chosen.argsort(kind="stable")
                chosen = chosen[positions]
            elif (np.diff(chosen) < 0).any():
                access = "sampled"
            samples = samples.take(chosen)
        self._samples, self._access = samples, access
        if not len(samples):
            return
        samples.check_stored()
        index, self._fields = samples.index, samples.fields
        _check_apart(samples, cache_dir=cache_dir, decoded_dir=decoded_dir)
        self._decoded_dir = None
        if decoded_dir is not None:
            self._decoded_dir = DecodedDir(decoded_dir, parse_size(cache_size, "cache_size"))
        if cache_dir is not None:
            limit = parse_size(cache_size, "cache_size")
            self._fields = samples.with_cache_dir(cache_dir, limit).fields
        self._budget = plan_budget(self._fields, index, self.memory, self.batch_size, access)
        grids = {field.column.name: field.column.grid for field in self._fields if field.column}
        bounds = _weighted_bounds(samples, weights)
        population = Population(share_out(bounds, weights, samples_per_epoch), index, grids)
        facts = fingerprint(self._fields, index) | {
            "memory": self.memory,
            "samples_per_epoch": len(population),
            "weights": None if weights is None else [float(weight) for weight in weights],
        }
        self._describe_data(facts, population, self._budget.recipe, positions)
        self._watches_rereads = access == "sampled" and bool(self._budget.streamed)
        if mixes_poorly(self._budget):
            enough = size_argument(memory_to_mix_well(self._fields, index, self.batch_size))
            warn(
                f"With memory={format_size(self.memory)}, a batch draws on only "
                f"{self._recipe.lanes} chunk(s) at a time, too few to mix well if neighbouring "
                f'rows are alike. memory="{enough}" would be enough.'
            )

    def __repr__(self) -> str:
        if not len(self._samples):
            return f"ChunkLoader(no batches) over {self._samples!r}"
        order = "in order" if self._settings.batches is None else "in a sampler's order"
        if self._recipe.kind == "exact":
            order = "shuffled exactly"
        elif self._recipe.kind == "lanes":
            ranks = self._settings.world_size or self.world_size
            order = (
                f"shuffled over {open_blocks(self._population, self._recipe, ranks)} open chunks"
            )
        held = "streamed through" if self._budget.streamed else "kept within"
        return (
            f"ChunkLoader(batches of {self.batch_size}, {order}, {held} "
            f"{format_size(self.memory)}) over {self._samples!r}"
        )

    def close(self) -> None:
        """End every pass under way, and free the cache. A new pass may follow."""
        super().close()
        self._engine.clear()

    def _batches(self, spans: Iterator[Span], allocate: Allocate | None) -> Iterator[Any]:
        if allocate is None and self.pin_memory:
            allocate = pinned_allocator()
        engine = self._engine.get(self._make_engine)
        build = self._warning_of_rereads(engine) if self._watches_rereads else None
        return engine.open(spans, allocate, build or self._samples.build_batch)

    def _recipe_under(self, algorithm: int) -> Recipe:
        if not len(self._samples):
            return super()._recipe_under(algorithm)
        settings = self.memory, self.batch_size, self._access, algorithm
        return plan_budget(self._fields, self._samples.index, *settings).recipe

    def _make_engine(self) -> Engine:
        threads = self._threads
        if threads is None:
            threads = min(default_threads(), self._budget.most_threads)
        return Engine(
            self._fields,
            self._samples.index,
            self._budget,
            threads,
            self._requests,
            self._decoded_dir,
        )

    def _warning_of_rereads(self, engine: Engine) -> Callable[[list[Any]], Any]:
        decoded_before, used = engine.bytes_decoded, 0

        def build(values: list[Any]) -> Any:
            nonlocal used
            used += len(values[0]) * engine.sample_bytes
            decoded = engine.bytes_decoded - decoded_before
            if self._watches_rereads and decoded > self.memory + _COSTLY_REREADS * used:
                self._watches_rereads = False
                warn(
                    "This sampler or Subset jumps between more chunks than memory holds: "
                    f"{format_size(decoded)} decoded for {format_size(used)} of samples so far. "
                    "shuffle=True, weights= and dataset.select() decode each chunk about once; or "
                    "raise memory."
                )
            return self._samples.build_batch(values)

        return build


ZarrChunkLoader = ChunkLoader


def _check_apart(dataset: ChunkDataset, **folders: str | os.PathLike[str] | None) -> None:
    for argument, folder in folders.items():
        if folder is not None:
            path = Path(folder).expanduser().resolve()
            around = set(map(str, (path, *path.parents)))
            for source in dataset.table.sources:
                if source.local_path in around:
                    raise ValueError(
                        f"{argument}={os.fspath(folder)!r} lies inside {source.local_path}, and a "
                        "source is never written to. Choose a folder elsewhere."
                    )


def _weighted_bounds(dataset: ChunkDataset, weights: Sequence[float] | None) -> list[int]:
    """Where the samples of each source begin, or those of each item in the list of sources."""
    if weights is None:
        return [0, len(dataset)]
    sources, edges = dataset.table.sources, offsets_of(dataset.table.source_rows)
    items = np.array([source.item for source in sources])
    count = int(items[-1]) + 1
    if len(weights) == count:
        edges = edges[items.searchsorted(np.arange(count + 1))]
    elif len(weights) != len(sources) != count:
        raise ValueError(
            f"weights needs one entry for each item in the list of sources ({count}), or for each "
            f"joined source ({len(sources)}), not {len(weights)}"
        )
    return list(dataset.index.samples_before(edges).tolist())


def _as_dataset(dataset: Any, arguments: dict[str, Any]) -> tuple[ChunkDataset, Integers | None]:
    """The dataset to read, and the sample numbers that a Subset of it has chosen."""
    for name in arguments:
        if name not in DATASET_ARGUMENTS:
            own = list(inspect.signature(ChunkLoader.__init__).parameters)[2:-1]
            choices = list_choices(name, [*own, *DATASET_ARGUMENTS, *DATALOADER_ARGUMENTS])
            raise TypeError(f"ChunkLoader has no argument {name!r}. {choices}")
    if type(dataset) is Subset and isinstance(dataset.dataset, Dataset):
        whole, outer = _as_dataset(dataset.dataset, arguments)
        chosen = check_sample_numbers(dataset.indices, len(whole if outer is None else outer))
        return whole, chosen if outer is None else outer[chosen]
    if isinstance(dataset, ChunkDataset):
        for method in ("__getitem__", "__getitems__", "__len__"):
            if getattr(type(dataset), method) is not getattr(ChunkDataset, method):
                raise TypeError(
                    f"{type(dataset).__name__} overrides {method}, which this loader bypasses. "
                    "Give it to fastpipe.DataLoader, or move that work into transform=, which "
                    "maps a batch to a batch."
                )
        if arguments:
            raise TypeError(f"Give {', '.join(arguments)} to the ChunkDataset, not to its loader")
        return dataset, None
    if isinstance(dataset, Dataset) or _indexes_samples(dataset):
        raise TypeError(
            f"ChunkLoader reads the arrays itself, so it cannot take a {type(dataset).__name__}"
            ". To keep that class, open its data with fastpipe.open_arrays and give it to "
            "fastpipe.DataLoader. Or pass the data's path; or write the dataset out once with "
            "fastpipe.to_zarr; or, if it is small, use fastpipe.PreloadedLoader."
        )
    return ChunkDataset(dataset, **arguments), None


def _indexes_samples(value: Any) -> bool:
    """A map-style dataset need not inherit from Dataset."""
    is_source = (
        is_from_a_format(value) or isinstance(value, str | list | tuple) or hasattr(value, "keys")
    )
    return hasattr(value, "__getitem__") and not is_source
