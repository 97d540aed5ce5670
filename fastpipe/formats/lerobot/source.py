"""A LeRobot folder as a source."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.lerobot.cameras import ImageFeature, VideoFeature
from fastpipe.formats.lerobot.decoders import FrameForm
from fastpipe.formats.lerobot.features import TASK, FeatureArray, TableFeature
from fastpipe.formats.lerobot.folder import DatasetFolder
from fastpipe.formats.lerobot.metadata import INFO, Catalogue, is_camera, is_channel_first
from fastpipe.formats.lerobot.tables import FrameTables
from fastpipe.formats.protocol import Format, Source, StoredEpisodes
from fastpipe.plan import Integers
from fastpipe.stores.base import Store, join
from fastpipe.stores.local.files import below
from fastpipe.stores.local.folder import FolderStore
from fastpipe.support.arguments import whole_number
from fastpipe.support.fitting import check_fit
from fastpipe.support.parallel import map_concurrently

_MOST_FILES_NAMED = 10
_LONGEST_SIDE = 16384


class LeRobotFormat(Format):
    def open_folder(self, store: Store, path: str) -> list[Source] | None:
        folder = DatasetFolder(store, path)
        try:
            values = folder.read_json(INFO)
        except (NotADirectoryError, IsADirectoryError, PermissionError):
            return None  # some servers forbid what is merely absent
        if values is None:
            return None
        if len(values) != 1 or not isinstance(values[0], dict):
            raise StoreError(f"{join(folder.name, INFO)} must hold one JSON object")
        if "codebase_version" not in values[0]:
            return None
        local_path = store.local_path
        if local_path is not None and isinstance(store, FolderStore):
            local_path = below(local_path, path)
        return [LeRobotSource(FrameTables(Catalogue(folder, values[0])), local_path, FrameForm())]

    def open_object(self, value: Any) -> list[Source] | None:
        return [value] if isinstance(value, LeRobotSource) else None


class LeRobotSource(Source):
    """Nothing but the metadata is read until a feature is opened."""

    def __init__(self, tables: FrameTables, local_path: str | None, form: FrameForm) -> None:
        self.catalogue, self.local_path = tables.catalogue, local_path
        self._tables, self.form = tables, form
        folder = self.catalogue.folder
        self.name, self.is_remote = folder.name, folder.store.is_remote
        self._arrays: dict[str, FeatureArray] = {}

    def with_form(self, **changes: Any) -> "LeRobotSource":
        """With other fields of `FrameForm`."""
        return LeRobotSource(self._tables, self.local_path, self.form._replace(**changes))

    def in_lerobot_style(self) -> "LeRobotSource":
        """With channel-first frames, and only float32 and int64 for other numbers."""
        return self.with_form(channels_first=True)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.catalogue.info

    def files_of(self, path: str) -> list[str]:
        found = map(self.catalogue.folder.path_of, self.catalogue.own_files)
        return [*super().files_of(path), *filter(None, found)]

    def array_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """As declared."""
        rows, shapes = int(self.catalogue.offsets[-1]), dict[str, tuple[int, ...] | None]()
        for name, feature in self.catalogue.features.items():
            shape = feature["shape"]
            if is_camera(feature) and len(shape) == 3:
                shape = self.form.row_shape(
                    *(*shape[1:], shape[0]) if is_channel_first(shape) else shape
                )
            if feature["dtype"] != "language":  # nested annotations, which no batch can hold
                shapes[name] = (rows,) if shape == (1,) else (rows, *shape)
        return {**shapes, TASK: (rows,)}

    def default_keys(self) -> list[str]:
        return [name for name in self.array_shapes() if name != TASK or self._has_tasks()]

    def open_array(self, path: str, missing: str = "fill") -> FeatureArray:
        if self.catalogue.shortfall:
            raise StoreError(self.catalogue.shortfall)
        if path not in self._arrays:
            if not self.has_array(path):
                raise FileNotFoundError(f"{self.name} has no feature {path!r}")
            dtype = self.catalogue.features.get(path, {}).get("dtype")
            if dtype in ("video", "image"):
                kind = VideoFeature if dtype == "video" else ImageFeature
                self._arrays[path] = kind(self._tables, path, self.form)
            else:
                self._arrays[path] = TableFeature(self._tables, path, self.form.channels_first)
        return self._arrays[path]

    def entry_names(self, path: str) -> list[str]:
        """The names along a feature's row, such as its joints. Some writers group them by kind."""
        names = self.catalogue.features.get(path, {}).get("names")
        groups = list(names.values()) if isinstance(names, dict) else [names]
        if isinstance(names, dict) and all(isinstance(place, int) for place in groups):
            return sorted(names, key=names.__getitem__)
        return [str(name) for group in groups if isinstance(group, list) for name in group]

    def episodes(self) -> StoredEpisodes:
        return StoredEpisodes(self.catalogue.offsets[1:], self.catalogue.numbers)

    def subsets(self) -> Mapping[str, NDArray[np.bool_]]:
        return self.catalogue.splits()

    def check_episodes(self, chosen: Integers, paths: Sequence[str]) -> None:
        # All features in the tables share their files, so one of them stands for all.
        arrays = {
            path if isinstance(array, VideoFeature) else "": array
            for path, array in zip(paths, map(self.open_array, paths), strict=True)
        }
        numbers, faults, lacking = self.catalogue.numbers, dict[str, str](), set[int]()

        def check(episode: int) -> None:
            for array in arrays.values():
                try:
                    array.check_present(episode)
                except StoreError as error:
                    faults.setdefault(array.key_of(episode), f"episode {numbers[episode]}: {error}")
                    lacking.add(episode)

        episodes = [episode for episode in chosen.tolist() if self.catalogue.lengths[episode]]
        map_concurrently(check, episodes, self.is_remote)
        if not faults:
            return
        lines = [f"\n  {key}, {fault}" for key, fault in list(faults.items())[:_MOST_FILES_NAMED]]
        if len(faults) > len(lines):
            lines.append(f"\n  and {len(faults) - len(lines):,} more files")
        whole = _listed([int(numbers[episode]) for episode in episodes if episode not in lacking])
        raise StoreError(
            f"{len(lacking):,} of the {len(episodes):,} chosen episodes of {self.name} cannot be "
            f"read:{''.join(lines)}\nFinish the download, or choose others with select_episodes() "
            f"or LeRobotDataset's episodes=. Of those chosen, these are present: {whole}"
        )

    def _has_tasks(self) -> bool:
        catalogue = self.catalogue
        return TASK in catalogue.features or bool(catalogue.tasks) or any(catalogue.episode_tasks)


def with_resized_cameras(sources: Sequence[Source], resize: Any, fit: Any) -> Sequence[Source]:
    """The same sources, with cameras that scale their frames to `resize` as they decode them."""
    check_fit(fit, resize)
    if resize is None:
        return sources
    if not isinstance(resize, tuple | list) or len(resize) != 2:
        raise TypeError(f"resize must be (height, width); got {resize!r}")
    height, width = (whole_number(side, "each side in resize", least=1) for side in resize)
    if max(height, width) > _LONGEST_SIDE:
        raise ValueError(f"resize={resize!r} is past the limit of {_LONGEST_SIDE:,} pixels a side")
    if not any(isinstance(source, LeRobotSource) for source in sources):
        raise ValueError(
            f"resize= scales the cameras of a LeRobot dataset, and {sources[0].name} is not one. "
            "MultiCameraPipeline resizes the frames of any batch."
        )
    form = {"size": (height, width), "fit": fit}
    return [s.with_form(**form) if isinstance(s, LeRobotSource) else s for s in sources]


def _listed(numbers: list[int], most: int = 50) -> str:
    more = f" and {len(numbers) - most:,} more" if len(numbers) > most else ""
    return f"{numbers[:most]}{more}" if numbers else "none"
