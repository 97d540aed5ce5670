"""LeRobotDataset's `meta`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastpipe.formats.lerobot.folder import library
from fastpipe.formats.lerobot.metadata import Catalogue, is_camera, is_channel_first, is_depth
from fastpipe.formats.lerobot.source import LeRobotSource
from fastpipe.formats.lerobot.statistics import StoredFigures, checked, stored_statistics
from fastpipe.support.arguments import list_choices
from fastpipe.support.cached import cached_property


class TaskTexts(dict[int, str]):
    """By task_index, as in LeRobot before v3.0 and in openpi."""

    @property
    def index(self) -> list[str]:
        """The texts, under the name that they have in LeRobot's data frame since v3.0."""
        return list(self.values())


class EpisodeTable:
    """The list of episodes. A name gives a column, and a position gives a row."""

    def __init__(self, catalogue: Catalogue) -> None:
        # The stored row numbers are often wrong, and must agree with the samples'.
        self._columns = {name: catalogue.column(name) for name in catalogue.columns} | {
            "tasks": catalogue.episode_tasks,
            "length": catalogue.lengths.tolist(),
            "dataset_from_index": catalogue.offsets[:-1].tolist(),
            "dataset_to_index": catalogue.offsets[1:].tolist(),
        }

    def __len__(self) -> int:
        return len(self._columns["length"])

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            return self._columns[key]
        return {name: values[key] for name, values in self._columns.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def to_pandas(self) -> Any:
        return library("pyarrow").table(self._columns).to_pandas()


class LeRobotMetadata:
    """The part of LeRobot's `dataset.meta` that trainers, policies and their processors read.

    `features` has only those that a sample holds, with cameras at the size that it holds them.
    """

    def __init__(
        self,
        repo_id: str,
        revision: str | None,
        source: LeRobotSource,
        names: Iterable[str],
        size: Any,
        trust_stats: bool | None,
        has_all_keys: bool,
    ) -> None:
        self.repo_id, self.revision, self._has_all_keys = repo_id, revision, has_all_keys
        self.root = Path(source.local_path) if source.local_path else source.name
        self._source, self._trust_stats, catalogue = source, trust_stats, source.catalogue
        self._checked: dict[str, StoredFigures] = {}
        self.info, self.fps = catalogue.info, catalogue.fps
        self.robot_type = self.info.get("robot_type")
        self.total_episodes, self.total_frames = len(catalogue.numbers), int(catalogue.offsets[-1])
        self.features = {n: dict(catalogue.features[n]) for n in names if n in catalogue.features}
        cameras = {n: feature for n, feature in self.features.items() if is_camera(feature)}
        self.camera_keys = list(cameras)
        self.video_keys = [n for n, feature in cameras.items() if feature["dtype"] == "video"]
        self.image_keys = [n for n, feature in cameras.items() if feature["dtype"] == "image"]
        self.depth_keys = [n for n, feature in cameras.items() if is_depth(feature)]
        for camera in cameras.values() if size is not None else ():
            shape = camera["shape"]
            camera["shape"] = (shape[0], *size) if is_channel_first(shape) else (*size, *shape[2:])

    @cached_property
    def episodes(self) -> EpisodeTable:
        """All that the dataset lists, whichever were chosen."""
        numbers = self._source.catalogue.numbers
        if numbers[-1] >= len(numbers):
            raise ValueError(
                f"{self._source.name} lists {len(numbers):,} episodes, numbered up to "
                f"{numbers[-1]:,}. Code that takes an episode's number for its place in "
                "meta.episodes would get another. Use the dataset's episode_numbers and "
                "episode_ends, or number the episodes from 0 without gaps."
            )
        return EpisodeTable(self._source.catalogue)

    @cached_property
    def tasks(self) -> TaskTexts:
        return TaskTexts(sorted(self._source.catalogue.tasks.items()))

    @property
    def total_tasks(self) -> int:
        return len(self.tasks)

    @property
    def has_language_columns(self) -> bool:
        """Never true of our samples. A trainer that asks would use them, so it is not misled."""
        declared = self._source.catalogue.features
        names = [name for name, feature in declared.items() if feature["dtype"] == "language"]
        if names and self._has_all_keys:
            raise ValueError(
                f"fastpipe does not read the annotations {names} of {self._source.name}. If the "
                "policy needs none, list the features that it does need as LeRobotDataset's keys=."
            )
        return False

    @cached_property
    def stats(self) -> dict[str, StoredFigures]:
        """Of `features`, in LeRobot's form: numpy arrays, with colours from 0 to 1."""
        return {name: self.stats_of(name) for name in self._stored if name in self.features}

    def stats_of(self, name: str) -> StoredFigures:
        if name not in self._stored:
            raise ValueError(
                f"{self._source.name} stores no statistics of {name!r}; stats() computes them. "
                + list_choices(name, self._stored)
            )
        if self._trust_stats:
            return self._stored[name]
        if name not in self._checked:
            array, distrusts = self._source.open_array(name), self._trust_stats is not None
            self._checked[name] = checked(self._stored[name], array, name == "action", distrusts)
        return self._checked[name]

    @cached_property
    def _stored(self) -> dict[str, StoredFigures]:
        return stored_statistics(self._source.catalogue, self._source.form.depth_unit)
