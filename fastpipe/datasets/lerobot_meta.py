"""LeRobotDataset's `meta`."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from fastpipe.formats.lerobot.metadata import is_camera, is_channel_first, is_depth
from fastpipe.formats.lerobot.source import LeRobotSource
from fastpipe.formats.lerobot.statistics import StoredFigures, checked, stored_statistics
from fastpipe.support.arguments import list_choices


class LeRobotMetadata:
    """The part of LeRobot's `dataset.meta` that makes a policy and its processors.

    `features` has only those that a sample holds, with cameras at the size that it holds them.
    """

    def __init__(
        self, source: LeRobotSource, names: Iterable[str], size: Any, trust_stats: bool | None
    ) -> None:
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
        return stored_statistics(self._source.catalogue)
