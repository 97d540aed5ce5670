"""ChunkLoader: batches from a ChunkDataset, with no Python for each sample."""

import inspect
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from fastpipe.batches.nested import Transform
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.discovery import is_from_a_format
from fastpipe.datasets.fingerprint import fingerprint
from fastpipe.device import Allocate, pinned_allocator
from fastpipe.engine import recipes
from fastpipe.engine.advice import MANY_DECODINGS, describe_decoding, ways_to_decode_less
from fastpipe.engine.budget import Demand, plan_with_spare_memory, refuse_if_too_small
from fastpipe.engine.groups import Group, one_group_per_column
from fastpipe.engine.reader import DEFAULT_REQUESTS, Engine
from fastpipe.errors import warn
from fastpipe.loaders.dropin import DATALOADER_ARGUMENTS, OrderSettings, Shuffle
from fastpipe.loaders.folders import with_folders
from fastpipe.loaders.planned import AnySchedule, PlannedLoader
from fastpipe.loaders.ranks import has_process_group
from fastpipe.plan import Integers, offsets_of
from fastpipe.plan.chunks import open_blocks
from fastpipe.plan.dealt import is_dealt
from fastpipe.plan.recipe import Population, Recipe
from fastpipe.plan.samples import check_sample_numbers
from fastpipe.plan.schedule import Schedule, Span
from fastpipe.plan.weights import share_out
from fastpipe.support.arguments import list_choices, whole_number
from fastpipe.support.per_process import PerProcess
from fastpipe.support.sizes import format_size, parse_size, size_argument
from fastpipe.support.spare_memory import DEFAULT_MEMORY

DATASET_ARGUMENTS = tuple(inspect.signature(ChunkDataset.__init__).parameters)[2:]


class ChunkLoader(PlannedLoader):
    """A DataLoader's stand-in for Zarr, HDF5, LeRobot and .npy data.

    Args:
        dataset: A ChunkDataset or a Subset of one; or any source, with a ChunkDataset's arguments.
        shuffle: True is exact, as torch's is. "chunks" decodes each chunk about once an epoch,
            and mixes only among the chunks that `memory` holds.
        seed: With the epoch, fixes the order. None draws one from torch, and takes rank 0's.
        memory: The cap on decoded data held, in bytes or as text such as "512MiB". With less than
            the data, chunks are decoded again. None is 2 GiB, and more where that spares decoding.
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
        draw_ahead: Whether a sampler may be run far ahead of the training. None allows it for
            those that choose an epoch as it starts.

    DataLoader's other arguments are accepted too; `num_workers` has no effect.
    """

    dataset: ChunkDataset | Subset[Any]

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: Shuffle = False,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        memory: int | str | None = None,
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
        self.memory = None if memory is None else parse_size(memory, "memory")
        self.pin_memory = bool(pin_memory)
        self._threads = None if threads is None else whole_number(threads, "threads")
        self._requests = whole_number(requests, "requests", least=1)
        copied = {
            n: dataset_arguments.pop(n) for n in DATALOADER_ARGUMENTS if n in dataset_arguments
        }
        samples, chosen = _as_dataset(dataset, dataset_arguments)
        super().__init__(samples if chosen is None else dataset, settings, transform, copied)
        self._engine: PerProcess[Engine] = PerProcess()
        is_sampled = settings.batches is not None
        if is_sampled and (weights is not None or samples_per_epoch is not None):
            raise ValueError("A sampler chooses the samples: drop weights and samples_per_epoch")
        positions = None
        if chosen is not None:
            if settings.shuffle or weights is not None:  # our own orders go by rows
                positions = chosen.argsort(kind="stable")
                chosen = chosen[positions]
            is_sampled |= bool((np.diff(chosen) < 0).any())
            samples = samples.take(chosen)
        self._samples = samples
        if not len(samples):
            return
        samples.check_stored()
        self._fields, self._decoded_dir = with_folders(samples, cache_dir, decoded_dir, cache_size)
        self._groups = groups = one_group_per_column(self._fields, samples.index)
        grids = recipes.grids_of([group.columns[0] for group in groups])
        sources = share_out(_weighted_bounds(samples, weights), weights, samples_per_epoch)
        population = Population(sources, samples.index, grids)
        facts = fingerprint(self._fields, samples.index) | {
            "samples_per_epoch": len(population),
            "weights": None if weights is None else [float(weight) for weight in weights],
        }
        self._layout, recipe, planned = None, self._recipe, self.memory or DEFAULT_MEMORY
        if settings.by_chunks:
            self._layout = recipes.chunks_layout(groups, planned, self.batch_size)
            recipe = self._layout.recipe
        elif settings.shuffle:
            is_one_lap = weights is None and len(population) == len(samples)
            recipe = recipes.exact_recipe(groups, grids, is_one_lap)
        elif not is_sampled:
            self._layout = recipes.sequential_layout(groups, planned)
        self._describe_data(facts, population, recipe, positions)
        self._check_memory(is_sampled)

    def __repr__(self) -> str:
        if not len(self._samples):
            return f"ChunkLoader(no batches) over {self._samples!r}"
        order = "in order" if self._settings.batches is None else "in a sampler's order"
        if self._settings.shuffle:
            order = "shuffled exactly"
        if self._recipe.kind == "chunks":
            ranks = self._settings.world_size or self.world_size
            order = (
                f"shuffled over {open_blocks(self._population, self._recipe, ranks)} open chunks"
            )
        return (
            f"ChunkLoader(batches of {self.batch_size}, {order}, {describe_decoding(self._budget)}"
            f", within {format_size(self._budget.memory)}) over {self._samples!r}"
        )

    def close(self) -> None:
        """End every pass under way, and free the cache. A new pass may follow."""
        super().close()
        self._engine.clear()

    def _check_memory(self, is_sampled: bool) -> None:
        demand = self._demand(self._layout)
        self._budget = budget = plan_with_spare_memory(demand, self.memory)[0]
        if self.memory is not None:
            refuse_if_too_small(demand, self.memory)
        # A sampler may keep to a few chunks at a time, which only running it can show.
        self._watches_rereads = is_sampled and budget.decodings > MANY_DECODINGS
        if self._settings.by_chunks and recipes.mixes_poorly(self._recipe):
            enough = size_argument(recipes.memory_to_mix_well(self._groups, self.batch_size))
            warn(
                f'With shuffle="chunks", a batch draws on only {self._recipe.lanes} chunk(s) at a '
                f'time, too few to mix well if neighbouring rows are alike. memory="{enough}" '
                "would be enough, and shuffle=True is exact in any memory."
            )
        elif self._settings.shuffle and not self._layout and budget.decodings > MANY_DECODINGS:
            warn(ways_to_decode_less(demand, budget))

    def _demand(self, layout: recipes.Layout | None) -> Demand:
        ranks = self._settings.world_size or (self.world_size if has_process_group() else 1)
        shares = ranks if is_dealt(self._population, self._recipe._replace(shares=ranks)) else 1
        settings = self.batch_size, layout, self._threads, self._decoded_dir
        return Demand(self._groups, *settings, shares, self._settings.draws_ahead)

    def _chunks_recipe(self, memory: int, kind: type[Group]) -> Recipe:
        if not len(self._samples):
            return self._recipe
        groups = one_group_per_column(self._fields, self._samples.index, kind)
        return recipes.chunks_layout(groups, memory, self.batch_size).recipe

    def _batches(self, schedule: AnySchedule, allocate: Allocate | None) -> Iterator[Any]:
        if allocate is None and self.pin_memory:
            allocate = pinned_allocator()
        layout = self._layout
        if isinstance(schedule, Schedule) and schedule.recipe[:4] != self._recipe[:4]:
            layout = None  # a loaded state finishes its epoch in another order
        make = partial(Engine, self._fields, self._demand(layout), self.memory, self._requests)
        if self._engine.get(make).demand.layout is not layout:
            self._engine.clear()
        engine = self._engine.get(make)
        self._budget = engine.budget
        spans = schedule.spans()
        if self._watches_rereads:
            spans = self._warning_of_jumps(spans, engine)
        later = self._later_spans(schedule.start) if self._settings.draws_ahead else None
        return engine.open(spans, later, allocate, self._samples.build_batch)

    def _warning_of_jumps(self, spans: Iterator[Span], engine: Engine) -> Iterator[Span]:
        lead = max(self._groups, key=lambda group: group.row_bytes)
        for span in islice(spans, 1):
            self._watches_rereads = False
            bands = lead.grid.locate(lead.index.locate(span.samples).inside())[0]
            fitting = min(engine.memory // lead.band_bytes, len(bands) // 2)
            if len(np.unique(bands)) > fitting and 2 * np.count_nonzero(np.diff(bands)) > len(
                bands
            ):
                warn(ways_to_decode_less(engine.demand, engine.budget))
            yield span
        yield from spans


ZarrChunkLoader = ChunkLoader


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
