"""LeRobotDataset: the samples of LeRobot's class of that name, without LeRobot."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fastpipe.batches.nested import Transform
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.datasets.indexing import read_rows
from fastpipe.datasets.lerobot_meta import EpisodeTable, LeRobotMetadata
from fastpipe.formats import open_sources
from fastpipe.formats.lerobot.downloads import find_download, how_to_download
from fastpipe.formats.lerobot.metadata import INFO, is_camera
from fastpipe.formats.lerobot.source import LeRobotSource
from fastpipe.plan.windows import FARTHEST_OFFSET, Window
from fastpipe.stores.base import join
from fastpipe.support.arguments import list_choices, one_of
from fastpipe.support.cached import cached_property

_VIDEO_BACKENDS = ("torchcodec", "pyav", "video_reader")


class LeRobotDataset(ChunkDataset):
    """A LeRobot dataset of v2.0, v2.1 or v3.0, with the samples that LeRobot gives.

    Args:
        repo_id: Without `root`, the dataset is looked for where LeRobot keeps this.
        root: The folder that holds meta/, data/ and videos/.
        episodes: The numbers of the episodes to use, or the name of a split.
        episode_filter: Keeps those of them for whose row of `meta.episodes` it is true.
        image_transforms: Is given each colour camera of each sample, and returns its new frames.
        delta_timestamps: For some features, the seconds from the sample's frame to read.
        tolerance_s: How far those may lie from a frame.
        revision: Without `root`, the branch, tag or commit whose download is read.
        video_backend: As in LeRobot, only "torchcodec" or None turns a video that is so marked.
        return_uint8: Videos give uint8, not float32 from 0 to 1. As in LeRobot, images do not.
        depth_output_unit: "mm" or "m".
        storage_options: For the file system of a `root` that is a URL.
        subfolder: Where the dataset lies below `root` or in its repository.
        keys: The features to read. The rest cost nothing.
        resize: Scale each camera to (height, width) as it is decoded.
        fit: How a frame meets `resize`: "stretch", "cover" or "contain".
        trust_stats: By default the stored statistics are checked, and measured where they are
            false. True takes them as they are, and False always measures them.

    LeRobot's other arguments for reading are accepted too. Nothing is downloaded, so those that
    demand a download are refused, and the rest have no effect.
    """

    def __init__(
        self,
        repo_id: str,
        root: str | os.PathLike[str] | None = None,
        episodes: Any = None,
        *,
        episode_filter: Callable[[dict[str, Any]], bool] | None = None,
        image_transforms: Callable[[torch.Tensor], Any] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        tolerance_s: float = 1e-4,
        revision: str | None = None,
        force_cache_sync: bool = False,
        download_videos: bool = True,
        video_backend: str | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        repo_type: str = "dataset",
        token: str | bool | None = None,
        video_decoder_cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        subfolder: str | None = None,
        keys: Any = None,
        resize: tuple[int, int] | None = None,
        fit: str = "stretch",
        trust_stats: bool | None = None,
    ) -> None:
        if image_transforms is not None and not callable(image_transforms):
            raise TypeError(f"image_transforms must be a function; got {image_transforms!r:.80}")
        if force_cache_sync or (repo_type != "dataset" and root is None):
            wish = "force_cache_sync=True" if force_cache_sync else f"repo_type={repo_type!r}"
            raise ValueError(
                f"{wish} needs a download, and fastpipe downloads nothing. Leave it out, fetch "
                "the dataset with `hf`, and pass its folder as root=."
            )
        self.repo_id, self.delta_timestamps = repo_id, delta_timestamps
        self.image_transforms = image_transforms
        backend = one_of(video_backend or "torchcodec", "video_backend", _VIDEO_BACKENDS)
        source = _open(repo_id, root, revision, subfolder or "", storage_options).with_form(
            is_upright=backend == "torchcodec",
            depth_unit=one_of(depth_output_unit, "depth_output_unit", ("mm", "m")),
        )
        self._stored_features, self._return_uint8 = source.catalogue.features, return_uint8
        if episodes is not None and not isinstance(episodes, str):
            source.catalogue.shortfall = ""  # those that the list lacks are not wanted
        windows = _windows(delta_timestamps, source, tolerance_s)
        if isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys):
            keys = list(keys)  # a sample is always a dict
            windows = {name: offsets for name, offsets in windows.items() if name in keys}
        elif keys is not None:
            raise TypeError(f'keys must list features, as in ["action", "task"]; got {keys!r}')
        super().__init__(source, keys, windows=windows, pad=True, resize=resize, fit=fit)
        self.meta = LeRobotMetadata(
            repo_id, revision, source, self.table.columns, resize, trust_stats, keys is None
        )
        self.root = self.meta.root if root is None or subfolder else root
        self.fps, self.features = self.meta.fps, self.meta.features
        self._given_episodes = [] if episodes is None else np.ravel(episodes).tolist()
        if episodes is not None:
            vars(self).update(vars(self.select_episodes(episodes)))
        if episode_filter is not None:
            rows, chosen = EpisodeTable(source.catalogue), set(self.episode_numbers.tolist())
            kept = [bool(episode_filter(row)) for row in rows if row["episode_index"] in chosen]
            if not any(kept):
                raise ValueError(f"episode_filter keeps none of the {len(kept):,} episodes")
            vars(self).update(vars(self.select_episodes(kept)), _given_episodes=[])

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be given other samples, so it finds these afresh."""
        derived = "absolute_to_relative_idx", "hf_dataset"
        return {name: value for name, value in vars(self).items() if name not in derived}

    @property
    def episodes(self) -> list[int] | None:
        """Their numbers, or None for all. lerobot-train holds out the last in the given order."""
        numbers: list[int] = self.episode_numbers.tolist()
        if sorted(self._given_episodes) == numbers:
            return list(map(int, self._given_episodes))
        return None if numbers == list(range(self.meta.total_episodes)) else numbers

    @cached_property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        """The sample at each row of the whole dataset, or None if they have the same numbers."""
        if self.index.chosen is None and len(self) == self.meta.total_frames:
            return None
        return {row: sample for sample, row in enumerate(self.index.anchors().rows.tolist())}

    @cached_property
    def hf_dataset(self) -> Any:
        """Each sample's row of the tables, without cameras. It needs Hugging Face's `datasets`."""
        table_of, rows = import_module("datasets").Dataset.from_dict, self.index.anchors().rows
        names = [name for name in self.features if name not in self.meta.camera_keys]
        columns = {name: read_rows(self.table.columns[name], rows) for name in names}
        return table_of(columns).with_format("torch")

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
        return len(self.episode_numbers)

    def stored_stats(self, names: str | Iterable[str]) -> dict[str, dict[str, torch.Tensor]]:
        """The dataset's own statistics of these features, in a sample's units, for `Normalize`.

        They are of all its episodes. `stats` computes those of the chosen.
        """
        result = {}
        for name in [names] if isinstance(names, str) else names:
            is_uint8 = name in self.meta.video_keys and name not in self.meta.depth_keys
            scale = 255 if is_uint8 and self._return_uint8 else 1
            result[name] = {
                figure: torch.from_numpy(np.array(values * scale, np.float32))
                for figure, values in self.meta.stats_of(name).items()
                if figure != "count"
            }
        return result

    def stats(
        self,
        names: str | Iterable[str],
        *,
        last_axes: int | None = None,
        transform: Transform | None = None,
    ) -> dict[str, dict[str, torch.Tensor]]:
        result = super().stats(names, last_axes=last_axes, transform=transform)
        fractions = {f.name for f in self.fields if f.as_fraction and transform is None}
        for name in fractions & set(result):  # rows are cached as uint8
            result[name] = {figure: value / 255 for figure, value in result[name].items()}
        return result

    def build_batch(self, values: Sequence[Any]) -> Any:
        batch = super().build_batch(values)
        if self.image_transforms is None:
            return batch
        names = self._colour_cameras()
        rows = zip(*(batch[name] for name in names), strict=True)
        samples = self._transformed([dict(zip(names, row, strict=True)) for row in rows])
        for name, new in default_collate(samples).items() if names else ():
            old = batch[name]  # may be pinned
            batch[name] = (
                old.copy_(new) if (old.shape, old.dtype) == (new.shape, new.dtype) else new
            )
        return batch

    def _read(self, samples: Sequence[int]) -> list[Any]:
        return self._transformed(super()._read(samples))

    def _transformed(self, samples: list[Any]) -> list[Any]:
        """Sample by sample and camera by camera, so that a seed gives LeRobot's own draws."""
        if (transform := self.image_transforms) is not None:
            for sample, name in product(samples, self._colour_cameras()):
                try:
                    sample[name] = transform(sample[name])
                except StopIteration as error:  # it must not look like the epoch's end
                    raise RuntimeError("image_transforms raised StopIteration") from error
        return samples

    def _colour_cameras(self) -> list[str]:
        return [name for name in self.meta.camera_keys if name not in self.meta.depth_keys]

    def _adapt(self, field: Field) -> Field:
        feature = self._stored_features.get(field.name)
        if field.kind != "value" or feature is None or not is_camera(feature):
            return field
        is_video, offsets = feature["dtype"] == "video", field.window.offsets
        if is_video and offsets is not None and len(offsets) == 1:
            field = field._replace(window=Window(shift=offsets[0]))  # its mask keeps the axis
        is_uint8 = field.column is not None and field.column.dtype == np.uint8
        return field._replace(as_fraction=is_uint8 and not (is_video and self._return_uint8))


def _windows(
    delta_timestamps: Any, source: LeRobotSource, tolerance: float
) -> dict[str, list[int]]:
    if delta_timestamps is not None and not isinstance(delta_timestamps, Mapping):
        raise TypeError(f"delta_timestamps must be a dict of lists; got {delta_timestamps!r}")
    fps, windows = source.catalogue.fps, {}
    for name, given in (delta_timestamps or {}).items():
        if not source.has_array(name):
            choices = list_choices(name, source.array_shapes())
            raise ValueError(f"delta_timestamps names {name!r}, which is no feature. {choices}")
        frames = np.empty(0)
        with suppress(TypeError, ValueError):
            frames = np.array([float(seconds) * fps for seconds in given])
        if not len(frames) or not (np.abs(frames) <= FARTHEST_OFFSET).all():
            raise TypeError(f"delta_timestamps[{name!r}] must list seconds; got {given!r:.80}")
        if len(off := frames[np.abs(frames - frames.round()) > tolerance * fps]):
            raise ValueError(
                f"delta_timestamps[{name!r}] has {off[0] / fps:g} s, which falls between frames "
                f"at {fps:g} a second. Give multiples of 1 / {fps:g}."
            )
        windows[name] = frames.round().astype(np.int64).tolist()
    return windows


def _open(
    repo_id: str, root: Any, revision: str | None, subfolder: str, storage_options: Any
) -> LeRobotSource:
    folder = root = find_download(repo_id, revision, subfolder) if root is None else root
    if subfolder:
        folder = join(root, subfolder) if isinstance(root, str) else root / subfolder
    try:
        sources = open_sources(folder, storage_options)
    except FileNotFoundError as error:
        advice = how_to_download(repo_id, revision, root)
        raise FileNotFoundError(
            f"There is no LeRobot dataset ({INFO}) at {folder}. {advice}"
        ) from error
    if len(sources) != 1 or not isinstance(sources[0], LeRobotSource):
        raise ValueError(f"{folder} is not one LeRobot dataset. ChunkDataset opens other sources.")
    return sources[0].in_lerobot_style()
