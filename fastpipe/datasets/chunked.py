"""ChunkDataset: a map-style dataset over stored arrays, with windows and episodes."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fastpipe.batches.nested import Path, Transform
from fastpipe.datasets import episodes as episode_choice
from fastpipe.datasets import keys as sample_keys
from fastpipe.datasets import statistics
from fastpipe.datasets.describe import describe
from fastpipe.datasets.fields import Field
from fastpipe.datasets.indexing import read_rows, read_values
from fastpipe.datasets.stored_selection import within_stored_selections
from fastpipe.datasets.table import Table
from fastpipe.errors import warn
from fastpipe.formats import open_sources
from fastpipe.formats.lerobot import with_resized_cameras
from fastpipe.plan import Integers, offsets_of, segment_of
from fastpipe.plan.samples import Episodes, SampleIndex, check_sample_numbers
from fastpipe.plan.windows import Window, anchor_margins
from fastpipe.support.arguments import one_of, whole_number

_MASKED_AT_ONCE = 2**16  # so that `where` needs little more memory than what it keeps


class ChunkDataset(Dataset[Any]):
    """Samples from stored arrays whose first axis is the row: a frame, an image, a time step.

    Args:
        source: A path, URL, or zarr or h5py object; or a list or glob of those, joined.
        keys: The arrays to read; the sample mirrors it. None takes all with a row per frame.
        windows: Row offsets from the anchor row, by name or glob: ``{"action": range(50)}``.
        pad: Which anchors are samples: False, those whose windows fit their episode; True, every
            row; ``(before, after)``, those whose windows overhang by at most so many rows.
        episodes: "auto"; an array that changes with the episode, flags its last or first row, or
            lists exclusive ends; those ends; or None.
        pad_mode: "edge", "zeros" or "stride", or a dict of these by name.
        length_attribute: The attribute with a source's true row count, if arrays are padded.
        missing: An absent chunk reads as the "fill" value, or must "raise". One that a store of
            `to_zarr` has lost raises unless this is "ignore".
        storage_options: For a URL's file system.
        with_index: Add "episode_index" and "row_index" to each sample.
        length_of: The array that gives each source its row count. Longer ones are cut.
        episode_keys: Values to add for each episode, by name: the path of an array with a row for
            each, "@attribute", or a sequence.
        masks: False leaves out the "_is_pad" values.
        decode_cf: False leaves values as they are stored. Otherwise scale_factor, add_offset, fill
            values and time units are applied. True also refuses times that cannot be decoded.
        resize: Scale a LeRobot dataset's cameras to (height, width) as they are decoded.
        fit: How a frame meets `resize`: "stretch"; "cover", which cuts off what is left over; or
            "contain", which pads with black.
        may_differ: What joined sources need not agree on: the name of a coordinate, "units",
            "fps", "names" or "task_index"; a list of those; or "*".
    """

    def __init__(
        self,
        source: Any,
        keys: Any = None,
        *,
        windows: Mapping[str, Iterable[int]] | None = None,
        pad: bool | tuple[int, int] = False,
        episodes: Any = "auto",
        pad_mode: str | Mapping[str, str] = "edge",
        length_attribute: str | None = None,
        missing: str = "fill",
        storage_options: Mapping[str, Any] | None = None,
        with_index: bool = False,
        length_of: str | None = None,
        episode_keys: Mapping[str, Any] | None = None,
        masks: bool = True,
        decode_cf: bool | None = None,
        resize: tuple[int, int] | None = None,
        fit: str = "stretch",
        may_differ: str | Iterable[str] = (),
    ) -> None:
        one_of(missing, "missing", ("fill", "raise", "ignore"))
        self.sampling: dict[str, Any] = {
            "windows": sample_keys.parse_windows(windows),
            "pad": sample_keys.parse_pad(pad),
            "pad_mode": pad_mode,
            "masks": masks,
            "with_index": with_index,
        }
        sources = with_resized_cameras(open_sources(source, storage_options), resize, fit)
        self.table = Table(
            sources,
            keys,
            episodes,
            length_attribute=length_attribute,
            length_of=length_of,
            episode_keys=episode_keys,
            missing=missing,
            decode_cf=decode_cf,
            with_index=with_index,
            may_differ=may_differ,
            has_windows=any(map(any, self.sampling["windows"].values())),
        )
        self.default_adjustments = self.table.adjustments
        self._lay_out(self.table.episodes)
        self._report_short_episodes()
        self.index: SampleIndex = within_stored_selections(self.table, self.index)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, sample: int) -> Any:
        return self._read([sample])[0]

    def __getitems__(self, samples: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not ChunkDataset.__getitem__:  # DataLoader would skip it
            return [self[sample] for sample in samples]
        return self._read(samples)

    def _read(self, samples: Sequence[int]) -> list[Any]:
        numbers = check_sample_numbers(samples, len(self))
        if not len(numbers):
            return []
        values = read_values(self.fields, self.index.locate(numbers))
        rows = [value if isinstance(value, list) else value.unbind() for value in values]
        return [sample_keys.fill(self.structure, row, tuple) for row in zip(*rows, strict=True)]

    def __repr__(self) -> str:
        return describe(type(self).__name__, self.table, self.fields_by_place, self.index)

    @property
    def episode_numbers(self) -> Integers:
        """This dataset's episodes, as numbered in the whole source."""
        return self.index.episodes.numbers.copy()

    @property
    def episode_ends(self) -> Integers:
        """Their exclusive ends, counted in this dataset's own rows."""
        return self.index.episodes.packed().ends

    @property
    def fields_by_place(self) -> dict[Path, Field]:
        """The fields, under the keys and positions that lead to each in a sample."""
        return dict(zip(sample_keys.leaves_by_place(self.structure), self.fields, strict=True))

    @property
    def has_windows(self) -> bool:
        """Whether a sample is anything other than one row."""
        is_windowed = any(f.window.offsets is not None or f.window.shift for f in self.fields)
        return is_windowed or bool(self.index.lead or self.index.trail)

    def select(self, samples: Any) -> "ChunkDataset":
        """Only these samples, in ascending order: their numbers, or a bool for each sample."""
        wanted = np.asarray(samples if hasattr(samples, "shape") else list(samples))
        if wanted.dtype == np.bool_:
            wanted = np.flatnonzero(episode_choice.check_mask(wanted, "sample", len(self)))
        if not wanted.size:
            raise ValueError("select() was given no samples")
        return self.take(np.sort(check_sample_numbers(wanted, len(self))))

    def where(self, row_mask: Any) -> "ChunkDataset":
        """Only the samples anchored at these rows. Their windows still see the other rows.

        Give a bool for each row of the sources or of this dataset's own episodes, or the name of
        an array that is zero at the rows to leave out.
        """
        total = int(self.table.source_rows.sum())
        if isinstance(row_mask, str):
            column = self.table.column(sample_keys.array_called(self.table.tree, row_mask))
            if column.holds_strings or column.row_shape not in ((), (1,)):
                raise TypeError(f"{row_mask!r} must hold one bool or number for each row")
            row_mask = np.concatenate([read_rows(column, rows) != 0 for rows in _in_parts(total)])
        flags = episode_choice.check_mask(row_mask, "row", total, self.index.episodes.row_count)
        index = self.index if len(flags) == total else self.index.packed()
        parts = (part[flags[index.locate(part).inside()]] for part in _in_parts(len(index)))
        kept = np.concatenate([np.zeros(0, np.int64), *parts])
        if not len(kept):
            raise ValueError("The mask is False at every sample's anchor, which leaves no sample")
        return self.take(kept)

    def select_episodes(self, numbers: Any) -> "ChunkDataset":
        """Only these episodes, in ascending order.

        Give their numbers in the whole source, a bool for each of this dataset's, or the name of
        a subset that the source records, such as "train".
        """
        table, episodes = self.table, self.index.episodes
        if isinstance(numbers, str):
            numbers = episode_choice.in_subset(table.sources, table.source_rows, episodes, numbers)
        return self.in_episodes(episode_choice.choose(episodes, numbers))

    def split(self, ratio: float, seed: int | None = None) -> tuple["ChunkDataset", "ChunkDataset"]:
        """Training and validation sets of whole episodes; without `seed`, the last are held out.

        Each item in a list of sources gives its own share. Of a single episode, a seed holds out
        random samples; without one it is cut at a row, and no window crosses the cut. With a ratio
        of 0, the validation set is empty.
        """
        if not 0 <= ratio < 1:
            raise ValueError(
                f"The validation share must be 0, or lie between 0 and 1; got {ratio!r}"
            )
        episodes = self.index.episodes
        if self.index.chosen is not None:  # skip episodes with no selected sample
            episodes = episodes.select(np.flatnonzero(self.index.counts))
        held, groups = np.zeros(len(episodes.numbers), np.bool_), []
        if ratio and len(held) == 1:
            return self._split_one(episodes, ratio, seed)
        if ratio:
            items = np.array([source.item for source in self.table.sources])
            sources = segment_of(offsets_of(self.table.source_rows)[:-1], episodes.starts)
            groups = episode_choice.split_together(items[sources], ratio)
        for group in groups:
            held[group] = episode_choice.held_out(len(group), ratio, seed)
        train, validation = (
            self.in_episodes(episodes.select(np.flatnonzero(chosen))) for chosen in (~held, held)
        )
        for part in (train, validation) if len(groups) > 1 else ():
            part.default_adjustments |= {"split by item, which a nested list undoes"}
        return train, validation

    def _split_one(
        self, episode: Episodes, ratio: float, seed: int | None
    ) -> tuple["ChunkDataset", "ChunkDataset"]:
        if seed is None:
            train, validation = map(self.in_episodes, episode_choice.cut(episode, ratio))
            return train, validation
        if self.has_windows or len(self) < 2:
            raise ValueError(
                "This dataset is a single episode, whose samples share rows, so a seed cannot "
                "choose among them. Leave out seed= to hold out its last rows, or pass episodes= "
                "to ChunkDataset."
            )
        held = episode_choice.held_out(len(self), ratio, seed)
        train, validation = self.select(~held), self.select(held)
        for part in (train, validation):
            part.default_adjustments |= {"split at random, which seed=None undoes"}
        return train, validation

    def unwindowed(self) -> "ChunkDataset":
        """The same arrays and episodes, with a sample for each row, or each selected anchor."""
        rows = self.every_row()
        if self.index.chosen is not None:
            anchors = self.index.anchors()
            rows.index = rows.index.at_anchors(anchors.inside(), anchors.episodes)
        return rows

    def stats(
        self,
        names: str | Iterable[str],
        *,
        last_axes: int | None = None,
        transform: Transform | None = None,
    ) -> dict[str, dict[str, torch.Tensor]]:
        """Mean, std, min, max, q01 and q99 of each named array, over this dataset's rows.

        Each has a row's shape. With `last_axes=1` it has that of the last axis: one figure per
        colour channel, say. A name is one in the sample, or else an array's.

        With `transform`, which maps a batch of samples to a batch, they are of the values in its
        results. The steps of a value that keeps its name and its window count as rows.
        """
        if last_axes is not None:
            whole_number(last_axes, "last_axes")
        if not len(self):
            raise ValueError("This dataset has no samples, and so no statistics")
        names = [names] if isinstance(names, str) else list(names)
        if transform is not None:
            self.check_stored()
            return statistics.of_samples(
                names,
                self.fields_by_place,
                self.index,
                lambda values: transform(self.build_batch(values)),
                last_axes,
            )
        table, index = self.table, self.unwindowed().index
        columns = {name: table.column(sample_keys.array_called(table.tree, name)) for name in names}
        return {n: statistics.of_rows(n, column, index, last_axes) for n, column in columns.items()}

    def build_batch(self, values: Sequence[Any]) -> Any:
        """A batch from one value per field. Tuples become lists, as in `default_collate`."""
        return sample_keys.fill(self.structure, values, list)

    def check_stored(self) -> None:
        """Raise now for the episodes in use that their source knows to be unreadable."""
        table, used = self.table, self.index.episodes.select(np.flatnonzero(self.index.counts))
        episode_choice.check_stored(table.sources, table.source_rows, used, list(table.columns))

    def with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "ChunkDataset":
        """The same samples, with remote chunks kept on disk up to `limit` bytes."""
        dataset = copy.copy(self)
        dataset.table = self.table.with_cache_dir(cache_dir, limit)
        dataset._lay_out(self.index.episodes)
        dataset.index = self.index
        return dataset

    def take(self, samples: Integers) -> "ChunkDataset":
        """Only these samples, in this order. Unlike `select`, it checks nothing."""
        dataset = copy.copy(self)
        dataset.index = self.index.take(samples)
        return dataset

    def every_row(self) -> "ChunkDataset":
        """The same arrays and episodes, with no windows and no selection."""
        dataset = copy.copy(self)
        dataset.sampling = {**self.sampling, "windows": {}, "pad": False, "pad_mode": "edge"}
        dataset._lay_out(self.index.episodes)
        return dataset

    def in_episodes(self, episodes: Episodes) -> "ChunkDataset":
        """The samples that lie in these episodes."""
        dataset = copy.copy(self)
        dataset._lay_out(episodes)
        if self.index.chosen is not None:
            anchors = self.index.anchors()
            dataset.index = dataset.index.at_anchors(anchors.rows, anchors.episodes)
            if len(episodes.numbers) and not len(dataset):
                raise ValueError(
                    "None of the selected samples lies in that part of the dataset. Split it or "
                    "choose its episodes first, and select samples afterwards."
                )
        return dataset

    def _lay_out(self, episodes: Episodes) -> None:
        tree, pad = self.table.tree, self.sampling["pad"]
        windows = sample_keys.resolve_windows(
            sample_keys.leaves_of(tree), self.sampling["windows"], self.sampling["pad_mode"]
        )
        indexes = sample_keys.INDEX_FIELDS if self.sampling["with_index"] else {}
        extras = [Field(name, kind, Window()) for name, kind in indexes.items()]
        for name, values in self.table.episode_values.items():
            extras.append(Field(name, "episode value", Window(), by_episode=values))
        fields, self.structure = sample_keys.lay_out(
            tree,
            windows,
            self.table.columns,
            with_masks=self.sampling["masks"] and pad is not False,
            extras=extras,
        )
        self.fields = [self._adapt(field) if field.column else field for field in fields]
        self.index = SampleIndex(episodes, *anchor_margins(list(windows.values()), pad))
        is_meant_to_be_empty = not len(episodes.numbers) and len(self.table.episodes.numbers)
        if len(self.index) == 0 and not is_meant_to_be_empty:
            longest = int((episodes.ends - episodes.starts).max(initial=0))
            cause = "there are no rows"
            if longest:
                cause = (
                    f"a sample needs {self._rows_needed()} rows, and the longest episode has "
                    f"{longest}. Shorten the windows, or pass pad=True"
                )
            raise ValueError(f"{self.table.sources[0].name} gives no samples: {cause}.")

    def _adapt(self, field: Field) -> Field:
        """A subclass may change here how a stored value appears in its samples."""
        return field

    def _rows_needed(self) -> int:
        return max(1, self.index.lead + self.index.trail + 1)

    def _report_short_episodes(self) -> None:
        short = int((self.index.counts == 0).sum())
        if short:
            warn(
                f"{short} of {len(self.index.counts)} episodes give no sample, being shorter than "
                f"the {self._rows_needed()} row(s) that one needs. pad=True uses every row."
            )


def _in_parts(count: int) -> Iterator[Integers]:
    for start in range(0, count, _MASKED_AT_ONCE):
        yield np.arange(start, min(count, start + _MASKED_AT_ONCE), dtype=np.int64)


ZarrDataset = ChunkDataset
