"""What the meta/ folder says: features, episodes, the paths of their files, tasks and splits."""

import math
import re
from collections.abc import Iterable, Mapping
from string import Formatter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.folder import DatasetFolder, inside
from fastpipe.plan import Integers, offsets_of
from fastpipe.stores.failures import brief
from fastpipe.support.cached import cached_property

INFO = "meta/info.json"
# Home-made writers leave these out. All follow from the list of episodes.
COUNTERS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
_MOST_ROWS = 2**31
_V2_EPISODES, _V3_EPISODES = "meta/episodes.jsonl", "meta/episodes"
_PLACEHOLDERS = ("episode_chunk", "episode_index", "chunk_index", "file_index", "video_key")


class Catalogue:
    """A dataset's metadata. In this folder, `episode` is an index into `numbers`."""

    def __init__(self, folder: DatasetFolder, info: dict[str, Any]) -> None:
        self.folder, self.info = folder, info
        with folder.reading(INFO):
            self.is_v3 = _major_version(info) == 3
            self.fps = _positive(info.get("fps"), "fps")
            self.features = _features(info.get("features"))
            self._chunk_size = int(_positive(info.get("chunks_size") or 1000, "chunks_size"))
        self._episodes_key = _V3_EPISODES if self.is_v3 else _V2_EPISODES
        self._tasks_key = "meta/tasks.parquet" if self.is_v3 else "meta/tasks.jsonl"
        self._list_files = folder.parquet_below(_V3_EPISODES) if self.is_v3 else []
        self.own_files = [INFO, self._episodes_key, self._tasks_key, *self._list_files]
        self.own_files += {key.rpartition("/")[0] for key in self._list_files}
        self._listed = self._v3_episodes() if self.is_v3 else self._v2_episodes()
        self._order = np.arange(len(self._listed.get("episode_index", ())))
        with folder.reading(self._episodes_key):
            if not len(self._order):
                raise StoreError("it lists no episodes. Is the recording or download unfinished?")
            numbers, lengths = self._whole("episode_index"), self._whole("length")
            self.numbers, self._order, again = np.unique(
                numbers, return_index=True, return_inverse=True
            )
            self.lengths = lengths[self._order]
            if len(differing := numbers[lengths != self.lengths[again]]):
                raise StoreError(f"it lists episode {differing[0]} twice, with two lengths")
            if self.lengths.sum() > _MOST_ROWS:
                raise StoreError(f"its lengths add up to more than the limit of {_MOST_ROWS:,}")
        self.offsets = offsets_of(self.lengths)
        self.shortfall = self._shortfall()  # whoever chooses episodes by number may clear it

    def set_lengths(self, episodes: Integers, lengths: list[int]) -> None:
        self.lengths[episodes] = lengths
        self.offsets = offsets_of(self.lengths)

    def column(self, name: str) -> list[Any]:
        """A value for each episode, or None, from the list of episodes."""
        values = self._listed.get(name)
        return [None if values is None else values[at] for at in self._order.tolist()]

    @property
    def columns(self) -> list[str]:
        """Those of the list of episodes, without its statistics."""
        return sorted(self._listed)

    def files(self, camera: str | None = None) -> list[str]:
        """The key of each episode's parquet file, or with `camera` of its video."""
        setting = "data_path" if camera is None else "video_path"
        chunks, files = self.numbers // self._chunk_size, self.numbers
        if self.is_v3:
            prefix = "data" if camera is None else f"videos/{camera}"
            with self.folder.reading(self._episodes_key):
                chunks, files = (self._whole(f"{prefix}/{n}_index") for n in ("chunk", "file"))
        with self.folder.reading(INFO):
            template = _template(self.info.get(setting), setting)
            # Some v2 datasets use v3's names for the same two numbers.
            pairs = list(zip(chunks.tolist(), files.tolist(), strict=True))
            keys = {}
            for chunk, file in set(pairs):
                values = zip(_PLACEHOLDERS, (chunk, file, chunk, file, camera), strict=True)
                keys[chunk, file] = inside(template.format_map(dict(values)), setting)
        return [keys[pair] for pair in pairs]

    def video_spans(self, camera: str) -> NDArray[np.float64]:
        """For each episode, the seconds from and to which it lies in its video. `to` may be NaN."""
        if not self.is_v3:
            return np.column_stack([np.zeros(len(self.lengths)), self.lengths / self.fps])
        names = [f"videos/{camera}/{end}_timestamp" for end in ("from", "to")]
        spans = np.array([self.column(name) for name in names], np.float64).T
        if not np.isfinite(spans[:, 0]).all():
            with self.folder.reading(self._episodes_key):
                raise StoreError(f"some episode has no {names[0]!r}")
        return spans

    @cached_property
    def tasks(self) -> dict[int, str]:
        """By task_index."""
        key = self._tasks_key
        if not self.is_v3:
            rows = self.folder.read_json(key)
        else:
            with self.folder.reading(key):
                rows = None
                if self.folder.read_bytes(key) is not None:
                    with self.folder.parquet(key) as file:
                        rows = file.read(use_threads=False).to_pylist()
        if not rows:  # a dataset with a single task needs no list of them
            met = dict.fromkeys(task for own in self.episode_tasks for task in own)
            return dict(enumerate(met)) if len(met) == 1 else {}
        tasks: dict[int, str] = {}
        with self.folder.reading(key):
            for row in map(_mapping, rows):
                number, text = row.get("task_index"), row.get("task", row.get("__index_level_0__"))
                if not _is_whole(number) or not isinstance(text, str):
                    raise StoreError(f"{brief(row)} needs a whole task_index and the task's text")
                if tasks.setdefault(int(row["task_index"]), text) != text:
                    raise StoreError(f"it gives task_index {number} two texts")
        return tasks

    @cached_property
    def episode_tasks(self) -> list[list[str]]:
        listed = [own if isinstance(own, list) else [own] for own in self.column("tasks")]
        return [[task for task in own if isinstance(task, str)] for own in listed]

    def splits(self) -> dict[str, NDArray[np.bool_]]:
        splits, found = self.info.get("splits"), {}
        for name, text in splits.items() if isinstance(splits, dict) else ():
            if match := re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", str(text)):
                first, end = int(match[1] or 0), int(match[2] or self.numbers[-1] + 1)
                found[name] = (first <= self.numbers) & (self.numbers < end)
        return found

    def _shortfall(self) -> str:
        """An error message if the list lacks its end, or one of its files. Other gaps are edits."""
        total: Any = self.info.get("total_episodes")
        if not _is_whole(total) or total <= len(self.numbers):
            return ""
        places = [re.findall(r"\d+", key) for key in self._list_files]
        files = [int(at[0]) * self._chunk_size + int(at[1]) for at in places if len(at) == 2]
        if self.numbers[-1] + 1 >= total and files == list(range(len(files))):
            return ""
        return (
            f"{self.folder.name}/{self._episodes_key} lists {len(self.numbers):,} of the "
            f"{int(total):,} episodes that info.json counts. Finish the download, or correct "
            "total_episodes. To use only those listed, give their numbers as LeRobotDataset's "
            "episodes="
        )

    def _whole(self, name: str) -> Integers:
        values = self.column(name)
        for value in values:
            if not _is_whole(value):
                raise StoreError(f"each episode needs a whole {name!r}, and one has {brief(value)}")
        return np.array(values, np.int64)

    def _v2_episodes(self) -> dict[str, list[Any]]:
        rows = self.folder.read_json(_V2_EPISODES)
        with self.folder.reading(_V2_EPISODES):
            if rows is None:
                raise StoreError("the file is missing")
            return _by_column(map(_mapping, rows), ("episode_index", "length", "tasks"))

    def _v3_episodes(self) -> dict[str, list[Any]]:
        rows: list[dict[str, Any]] = []
        for key in self._list_files:
            with self.folder.reading(key), self.folder.parquet(key) as file:
                names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                rows += file.read(names, use_threads=False).to_pylist()
        return _by_column(rows, {name for row in rows for name in row})


def camera_settings(feature: Mapping[str, Any]) -> dict[str, Any]:
    """A camera's "info", which older datasets call "video_info"."""
    parts = [feature.get(name) for name in ("video_info", "info")]
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def is_camera(feature: Mapping[str, Any]) -> bool:
    return feature["dtype"] in ("video", "image")


def is_depth(feature: Mapping[str, Any]) -> bool:
    settings = camera_settings(feature)
    return bool(settings.get("is_depth_map") or settings.get("video.is_depth_map"))


def depth_scale(feature: Mapping[str, Any], unit: str) -> float:
    """The factor from a depth camera's recorded unit to `unit`, or 1 if it records none."""
    recorded = camera_settings(feature).get("depth_unit") if is_depth(feature) else None
    return 1 if recorded == unit else 1000 if recorded == "m" else 0.001 if recorded == "mm" else 1


def is_channel_first(shape: tuple[int, ...]) -> bool:
    """Of a camera's declared shape."""
    return len(shape) == 3 and shape[0] <= 4 < shape[2]


def _major_version(info: Mapping[str, Any]) -> int:
    version = info["codebase_version"]
    match = re.match(r"v?([23])(\.|$)", str(version).strip().lower())
    if match is None:
        raise StoreError(
            f"its codebase_version is {brief(version)}, and fastpipe reads v2.0, v2.1 and v3.0"
        )
    if info.get("storage_format") == "lance":
        raise StoreError("its frames are stored in Lance, and fastpipe reads parquet and mp4")
    return int(match[1])


def _features(declared: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(declared, dict) or not declared:
        raise StoreError("it has no features")
    features = {}
    for name, feature in declared.items():
        shape = feature.get("shape") or [1] if isinstance(feature, dict) else None
        if not isinstance(shape, list) or not isinstance(feature.get("dtype"), str):
            raise StoreError(f"the feature {brief(name)} needs a dtype and a shape")
        # An unknown side becomes 0. The true shape is read from the data in any case.
        features[name] = {**feature, "shape": tuple(int(n) if _is_whole(n) else 0 for n in shape)}
    for name, dtype in COUNTERS.items():
        features.setdefault(name, {"dtype": dtype, "shape": (1,), "names": None})
    return features


def _template(text: Any, setting: str) -> str:
    """Checks a path template, since `str.format` could read attributes or allocate gigabytes."""
    try:
        parts = [part[1:] for part in Formatter().parse(text) if part[1] is not None]
    except (ValueError, TypeError):
        raise StoreError(f"{setting} is {brief(text)}, which is not a path template") from None
    for name, form, conversion in parts:
        allowed = "s?" if name == "video_key" else r"(0\d{1,2})?d?"
        is_known = name in _PLACEHOLDERS and (name, setting) != ("video_key", "data_path")
        if not is_known or conversion or not re.fullmatch(allowed, form or ""):
            raise StoreError(
                f"{setting} is {brief(text)}, whose placeholder {brief(name)} is not one of "
                f"{', '.join(_PLACEHOLDERS)}, plain or padded with zeros"
            )
    if not any(name in ("episode_index", "file_index") for name, _, _ in parts):
        raise StoreError(f"{setting} is {brief(text)}, which has no place for the file's number")
    return str(text)


def _positive(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not 1e-6 < value < 1e18:
        raise StoreError(f"{name} must be a number above 0, and is {brief(value)}")
    return value  # type: ignore[no-any-return]


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**40 and value == math.floor(value)


def _mapping(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise StoreError(f"each line must be a JSON object, and one is {brief(row)}")
    return row


def _by_column(rows: Iterable[dict[str, Any]], names: Iterable[str]) -> dict[str, list[Any]]:
    rows = list(rows)
    return {name: [row.get(name) for row in rows] for name in names}
