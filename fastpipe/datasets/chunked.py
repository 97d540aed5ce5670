"""ZarrDataset: what a sample is."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from fastpipe.datasets import episodes as episode_choice
from fastpipe.datasets import keys as sample_keys
from fastpipe.datasets.describe import describe
from fastpipe.datasets.fields import Field
from fastpipe.datasets.indexing import read_values
from fastpipe.datasets.statistics import scan, summarize
from fastpipe.datasets.table import Table
from fastpipe.errors import warn
from fastpipe.formats import open_sources
from fastpipe.plan import Integers
from fastpipe.plan.samples import Episodes, SampleIndex, check_sample_numbers
from fastpipe.plan.windows import anchor_margins
from fastpipe.support.arguments import one_of, whole_number
from fastpipe.support.progress import progress_bar


class ZarrDataset(Dataset[Any]):
    """Samples from Zarr arrays whose first axis is the row: a frame, an image, a time step.

    Args:
        source: A path, URL, or zarr group, array or store; or a list or glob of those, joined.
        keys: The arrays to read; the sample mirrors it. None takes all with a row per frame.
        windows: Row offsets from the anchor row, by name or glob: ``{"action": range(50)}``.
        pad: Which anchors are samples: False, those whose windows fit their episode; True, every
            row; ``(before, after)``, those whose windows overhang by at most so many rows.
        episodes: "auto", the path of an array of exclusive ends, those ends, or None.
        pad_mode: "edge", "zeros" or "stride", or a dict of these by name.
        length_attribute: The attribute with a source's true row count, if arrays are padded.
        missing: An absent chunk reads as the "fill" value, or must "raise".
        storage_options: For a URL's file system.
        with_index: Add "episode_index" and "row_index" to each sample.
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
    ) -> None:
        one_of(missing, "missing", ("fill", "raise"))
        self.sampling: dict[str, Any] = {
            "windows": sample_keys.parse_windows(windows),
            "pad": sample_keys.parse_pad(pad),
            "pad_mode": pad_mode,
            "with_index": with_index,
        }
        sources = open_sources(source, storage_options)
        self.table = Table(sources, keys, episodes, length_attribute, missing)
        self._lay_out(self.table.episodes)
        self._report_short_episodes()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, sample: int) -> Any:
        return self._read([sample])[0]

    def __getitems__(self, samples: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not ZarrDataset.__getitem__:  # DataLoader would skip it
            return [self[sample] for sample in samples]
        return self._read(samples)

    def _read(self, samples: Sequence[int]) -> list[Any]:
        numbers = check_sample_numbers(samples, len(self))
        if not len(numbers):
            return []
        values = read_values(self.fields, self.index.locate(numbers))
        rows = [value if isinstance(value, list) else value.unbind() for value in values]
        return [sample_keys.fill(self._structure, row, tuple) for row in zip(*rows, strict=True)]

    def __repr__(self) -> str:
        return describe(self.table, self.fields, self.index)

    @property
    def episode_numbers(self) -> Integers:
        """This dataset's episodes, as numbered in the whole source."""
        return self.index.episodes.numbers.copy()

    @property
    def episode_ends(self) -> Integers:
        """Their exclusive ends, counted in this dataset's own rows."""
        return self.index.episodes.packed().ends

    def select_episodes(self, numbers: Iterable[int]) -> "ZarrDataset":
        """Only these episodes, numbered as in the whole source, in ascending order."""
        return self._derive(episode_choice.choose(self.index.episodes, numbers))

    def split(self, ratio: float, seed: int | None = None) -> tuple["ZarrDataset", "ZarrDataset"]:
        """Training and validation sets of whole episodes; without `seed`, the last are held out.

        A single episode is cut at a row, and no window crosses the cut.
        """
        train, validation = episode_choice.split(self.index.episodes, ratio, seed)
        return self._derive(train), self._derive(validation)

    def unwindowed(self) -> "ZarrDataset":
        """The same arrays and episodes, with one sample for each row."""
        return self._derive(self.index.episodes, windows={}, pad=False, pad_mode="edge")

    def stats(
        self, names: str | Iterable[str], *, last_axes: int | None = None
    ) -> dict[str, dict[str, torch.Tensor]]:
        """Mean, std, min, max, q01 and q99 of each named array, over this dataset's rows.

        Each has a row's shape. With `last_axes=1` it has that of the last axis: one figure per
        colour channel, say. A name is one in the sample, or else an array's.
        """
        if last_axes is not None:
            whole_number(last_axes, "last_axes")
        index, result = SampleIndex(self.index.episodes), {}
        for name in [names] if isinstance(names, str) else names:
            column = self.table.column(sample_keys.array_called(self.table.tree, name))
            if column.dtype.kind not in "biuf":
                raise TypeError(f"{name!r} holds {column.dtype}; statistics need real numbers")
            with progress_bar(len(index), f"Statistics of {name}", "rows") as bar:
                batches = _counted(scan(column, index), bar)
                result[name] = summarize(batches, len(index) * column.row_bytes, last_axes)
        return result

    def build_batch(self, values: Sequence[Any]) -> Any:
        """A batch from one value per field. Tuples become lists, as in `default_collate`."""
        return sample_keys.fill(self._structure, values, list)

    def _with_cache_dir(self, cache_dir: str | os.PathLike[str], limit: int) -> "ZarrDataset":
        dataset = copy.copy(self)
        dataset.table = self.table.with_cache_dir(cache_dir, limit)
        dataset._lay_out(self.index.episodes)
        return dataset

    def _derive(self, episodes: Episodes, **sampling: Any) -> "ZarrDataset":
        dataset = copy.copy(self)
        dataset.sampling = {**self.sampling, **sampling}
        dataset._lay_out(episodes)
        return dataset

    def _lay_out(self, episodes: Episodes) -> None:
        tree, pad = self.table.tree, self.sampling["pad"]
        windows = sample_keys.resolve_windows(
            sample_keys.leaves_of(tree), self.sampling["windows"], self.sampling["pad_mode"]
        )
        self.fields: list[Field]
        self.fields, self._structure = sample_keys.lay_out(
            tree,
            windows,
            self.table.columns,
            with_masks=pad is not False,
            with_index=self.sampling["with_index"],
        )
        self.index = SampleIndex(episodes, *anchor_margins(list(windows.values()), pad))
        if len(self.index) == 0:
            longest = int((episodes.ends - episodes.starts).max(initial=0))
            cause = "there are no rows"
            if longest:
                cause = (
                    f"a sample needs {self._rows_needed()} rows, and the longest episode has "
                    f"{longest}. Shorten the windows, or pass pad=True"
                )
            raise ValueError(f"{self.table.sources[0].name} gives no samples: {cause}.")

    def _rows_needed(self) -> int:
        return max(1, self.index.lead + self.index.trail + 1)

    def _report_short_episodes(self) -> None:
        short = int((self.index.counts == 0).sum())
        if short:
            warn(
                f"{short} of {len(self.index.counts)} episodes give no sample, being shorter than "
                f"the {self._rows_needed()} row(s) that one needs. pad=True uses every row."
            )


ChunkDataset = ZarrDataset  # it reads every format


def _counted(batches: Iterable[Any], bar: Any) -> Iterator[Any]:
    for batch in batches:
        bar.update(len(batch))
        yield batch
