"""LeRobotDataset: the samples of LeRobot's class of that name, without LeRobot."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from fastpipe.batches.nested import Transform
from fastpipe.datasets.chunked import ChunkDataset
from fastpipe.datasets.fields import Field
from fastpipe.datasets.lerobot_meta import LeRobotMetadata
from fastpipe.formats import open_sources
from fastpipe.formats.lerobot.downloads import find_download, how_to_download
from fastpipe.formats.lerobot.metadata import INFO, is_camera
from fastpipe.formats.lerobot.source import LeRobotSource
from fastpipe.plan.windows import FARTHEST_OFFSET, Window
from fastpipe.support.arguments import list_choices

_TOLERANCE_SECONDS = 1e-4


class LeRobotDataset(ChunkDataset):
    """A LeRobot dataset of v2.0, v2.1 or v3.0, with the samples that LeRobot gives.

    Args:
        repo_id: Without `root`, the dataset is looked for where LeRobot keeps this.
        root: The folder that holds meta/, data/ and videos/.
        episodes: The numbers of the episodes to use, or the name of a split.
        delta_timestamps: For some features, the seconds from the sample's frame to read.
        return_uint8: Videos give uint8, not float32 from 0 to 1. As in LeRobot, images do not.
        keys: The features to read. The rest cost nothing.
        resize: Scale each camera to (height, width) as it is decoded.
        fit: How a frame meets `resize`: "stretch", "cover" or "contain".
        trust_stats: By default the stored statistics are checked, and measured where they are
            false. True takes them as they are, and False always measures them.
    """

    def __init__(
        self,
        repo_id: str,
        root: str | os.PathLike[str] | None = None,
        episodes: Any = None,
        *,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        return_uint8: bool = False,
        keys: Any = None,
        resize: tuple[int, int] | None = None,
        fit: str = "stretch",
        trust_stats: bool | None = None,
    ) -> None:
        self.repo_id, self.delta_timestamps = repo_id, delta_timestamps
        self.root = find_download(repo_id) if root is None else root
        source = _open(repo_id, self.root).in_lerobot_style()
        self._stored_features, self._return_uint8 = source.catalogue.features, return_uint8
        if episodes is not None and not isinstance(episodes, str):
            source.catalogue.shortfall = ""  # those that the list lacks are not wanted
        windows = _windows(delta_timestamps, source)
        if isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys):
            keys = list(keys)  # a sample is always a dict
            windows = {name: offsets for name, offsets in windows.items() if name in keys}
        elif keys is not None:
            raise TypeError(f'keys must list features, as in ["action", "task"]; got {keys!r}')
        super().__init__(source, keys, windows=windows, pad=True, resize=resize, fit=fit)
        self.meta = LeRobotMetadata(source, self.table.columns, resize, trust_stats)
        self.fps, self.features = self.meta.fps, self.meta.features
        if episodes is not None:
            vars(self).update(vars(self.select_episodes(episodes)))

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

    def _adapt(self, field: Field) -> Field:
        feature = self._stored_features.get(field.name)
        if field.kind != "value" or feature is None or not is_camera(feature):
            return field
        is_video, offsets = feature["dtype"] == "video", field.window.offsets
        if is_video and offsets is not None and len(offsets) == 1:
            field = field._replace(window=Window(shift=offsets[0]))  # its mask keeps the axis
        is_uint8 = field.column is not None and field.column.dtype == np.uint8
        return field._replace(as_fraction=is_uint8 and not (is_video and self._return_uint8))


def _windows(delta_timestamps: Any, source: LeRobotSource) -> dict[str, list[int]]:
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
        if len(off := frames[np.abs(frames - frames.round()) > _TOLERANCE_SECONDS * fps]):
            raise ValueError(
                f"delta_timestamps[{name!r}] has {off[0] / fps:g} s, which falls between frames "
                f"at {fps:g} a second. Give multiples of 1 / {fps:g}."
            )
        windows[name] = frames.round().astype(np.int64).tolist()
    return windows


def _open(repo_id: str, root: str | os.PathLike[str]) -> LeRobotSource:
    try:
        sources = open_sources(root)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"There is no LeRobot dataset ({INFO}) at {root}. {how_to_download(repo_id, root)}"
        ) from error
    if len(sources) != 1 or not isinstance(sources[0], LeRobotSource):
        raise ValueError(f"{root} is not one LeRobot dataset. ChunkDataset opens other sources.")
    return sources[0]
