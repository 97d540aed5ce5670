"""Cameras as arrays of frames: from videos, or from images in the tables."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.abilities import Storage
from fastpipe.formats.codecs.images import load_image
from fastpipe.formats.lerobot.decoders import (
    FrameForm,
    LostFramesError,
    check_depth_format,
    copy_plane,
    decode_frames,
    depth_values,
)
from fastpipe.formats.lerobot.features import FeatureArray
from fastpipe.formats.lerobot.folder import library
from fastpipe.formats.lerobot.image_bytes import ImageBytes
from fastpipe.formats.lerobot.metadata import camera_settings, depth_scale, is_depth
from fastpipe.formats.lerobot.packets import (
    Orientation,
    PacketIndex,
    VideoKind,
    count_frames,
    index_episode,
    index_packets,
    orientation_of,
    place_episodes,
)
from fastpipe.formats.lerobot.tables import FrameTables
from fastpipe.plan import Integers
from fastpipe.stores.failures import locating
from fastpipe.support.cached import cached_property
from fastpipe.support.per_process import PerProcess

# These four set the length of bands, on which shuffle orders depend. Each band has a fixed cost, so
# one of small frames holds several.
_BAND_PIXELS, _ENOUGH_FRAMES = 400_000, 8
# An image can only be reached by reading its row group up to it, so their bands are longer.
_IMAGE_BAND_PIXELS, _LEAST_IMAGES = 2**22, 32
_EPISODES_ALONE = 6
_MOST_LEAD_IN = 5


class _IndexedVideo(NamedTuple):
    packets: PacketIndex
    firsts: dict[int, int | str]  # by episode: its first frame, or an error message


class VideoFeature(FeatureArray):
    _noun = "camera"

    def __init__(self, tables: FrameTables, feature: str, form: FrameForm) -> None:
        super().__init__(tables, feature)
        self._form, self._keys = form, self._catalogue.files(feature)
        self._spans = self._catalogue.video_spans(feature)
        self._episodes: dict[str, list[int]] = {}  # by file, in order of time
        for episode in self._spans[:, 0].argsort(kind="stable").tolist():
            if self._catalogue.lengths[episode]:
                self._episodes.setdefault(self._keys[episode], []).append(episode)
        self._videos: dict[str, _IndexedVideo] = {}
        self._early: dict[str, dict[int, PacketIndex | None]] = {}
        self._locks: PerProcess[dict[str, threading.Lock]] = PerProcess()
        self._identities: dict[str, str] = {}
        self._orientations: dict[str, Orientation] = {}
        self._lead_ins: dict[str, int] = {}
        self._add_up: bool | None = None
        self._depths: NDArray[np.float32] | None = None
        declared = self._catalogue.features[feature]
        key, self._kind = self._probe(lambda episode: self._look_at(episode, declared))
        self.dtype = np.dtype(np.uint8 if self._depths is None else np.float32)
        height, width = form.size or (self._kind.height, self._kind.width)
        least = min(_ENOUGH_FRAMES, -(-_BAND_PIXELS // (height * width)))
        channels = 3 if self._depths is None else 1
        self._coded_shape = form.row_shape(height, width, channels)
        row_shape = form.row_shape(*self._orientation(key).upright(height, width), channels)
        self._keyframe_interval = self._common_interval(key)
        self._lay_bands(self._band_firsts(least), row_shape)

    @cached_property
    def keyframe_edges(self) -> Integers:
        """The first row of each group of pictures, then the row count. It includes `band_edges`."""
        if self._keyframe_interval:
            return np.append(self._every(self._keyframe_interval), self.shape[0])
        found, offsets = self._keyframes(self._episodes), self._catalogue.offsets
        firsts = (offsets[episode] + own for episode, own in found.items())
        return np.unique(np.concatenate([self.band_edges, *firsts]))

    @property
    def as_recorded(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        return self.dtype, self._coded_shape

    def key_of(self, episode: int) -> str:
        return self._keys[episode]

    def check_present(self, episode: int) -> None:
        self._folder.find(self._keys[episode])

    def identity(self, band: int) -> str | None:
        episode, skip = self._place_of(band)
        key = self._keys[episode]
        if key not in self._identities:
            if (file := self._folder.identity(key)) is None:
                return None
            # Where one episode begins depends on all those of its file.
            own = self._episodes[key]
            parts = self._catalogue.lengths[own], self._spans[own], self._depths
            digest = blake2b(b"".join(part.tobytes() for part in parts if part is not None))
            self._identities[key] = (
                f"{file} {digest.hexdigest()[:32]} {self._catalogue.fps} {self._form} "
                f"{self.shape[1:]} PyAV {library('av').__version__}"
            )
        rows = self.band_edges[band + 1] - self.band_edges[band]
        return f"{self._identities[key]} {self._spans[episode, 0]} {episode} {skip} {rows}"

    def storage(self) -> Storage:
        return Storage(f"{self._kind.codec} {self._kind.pixel_format}")

    def stored_bytes(self, band: int) -> int:
        index, first = self._find(*self._place_of(band))
        return int(index.sizes[index.packets[first:][: len(self.rows_of(band))]].sum())

    def _fill(self, episode: int, rows: Integers, out: NDArray[Any], targets: Integers) -> None:
        (index, first), key = self._find(episode, 0), self._keys[episode]
        file, orientation = self._folder.find(key), self._orientation(key)
        wanted = {
            frame: self._form.planes(out[target])
            for frame, target in zip((first + rows).tolist(), targets, strict=True)
        }
        # Under H.264's intra refresh a keyframe only begins to renew the picture, so decoding must
        # start at an earlier one. Nothing in the index says so.
        for lead_in in count(self._lead_ins.get(key, 0)):
            try:
                decode_frames(file, index, wanted, self._form, orientation, self._depths, lead_in)
            except LostFramesError:
                if index.kind.codec != "h264" or lead_in == _MOST_LEAD_IN:
                    raise
            else:
                self._lead_ins[key] = lead_in
                return

    def _orientation(self, key: str) -> Orientation:
        if not self._form.is_upright:
            return Orientation()
        if key not in self._orientations:
            self._orientations[key] = orientation_of(self._folder.find(key))
        return self._orientations[key]

    def _find(self, episode: int, skip: int) -> tuple[PacketIndex, int]:
        try:
            if (early := self._index_alone(episode)) is not None:
                return early, skip
            index, firsts = self._video(self._keys[episode])
        except StoreError as error:
            rows = self._catalogue.lengths[episode]
            raise type(error)(f"{error}, so 0 frames can be read for its {rows:,} rows") from error
        first = firsts[episode]
        if isinstance(first, str):
            raise StoreError(f"{first}. Mend the dataset, or choose other episodes")
        return index, first + skip

    def _index_alone(self, episode: int) -> PacketIndex | None:
        """Indexes one episode of a long video, so that the first batch need not index them all.

        None once a few episodes of that video have been read, or if it is short.
        """
        key, lengths = self._keys[episode], self._catalogue.lengths
        own = self._episodes[key]
        if key in self._videos or len(own) <= _EPISODES_ALONE or own != sorted(own):
            return None
        early = self._early.setdefault(key, {})
        if episode not in early and len(early) < _EPISODES_ALONE:
            first = int(lengths[own[: own.index(episode)]].sum())
            frames, rows = range(first, first + lengths[episode]), int(lengths[own].sum())
            file, fps = self._folder.find(key), self._catalogue.fps
            early[episode] = index_episode(file, frames, rows, self._spans[episode], fps)
        return early.get(episode)

    def _video(self, key: str) -> _IndexedVideo:
        if key not in self._videos:
            with self._locks.get(dict).setdefault(key, threading.Lock()):
                if key not in self._videos:
                    self._videos[key] = self._index(key)
        return self._videos[key]

    def _index(self, key: str) -> _IndexedVideo:
        (index, times), own = index_packets(self._folder.find(key)), self._episodes[key]
        lengths = self._catalogue.lengths[own]

        def row_times(at: int) -> NDArray[np.float64]:
            with suppress(StoreError):
                return self._tables.times(own[at])
            return np.full(lengths[at], np.nan)

        fps = self._catalogue.fps
        firsts = place_episodes(
            index, times, own, lengths, self._spans[own], fps, row_times, self._videos_add_up
        )
        return _IndexedVideo(index, dict(zip(own, firsts, strict=True)))

    def _videos_add_up(self) -> bool:
        """Whether each readable video has a frame for each row of the episodes that name it."""

        def adds_up(key: str) -> bool:
            with suppress(StoreError):
                rows = self._catalogue.lengths[self._episodes[key]].sum()
                return count_frames(self._folder.find(key)) in (rows, 0)
            return True

        if self._add_up is None:
            self._add_up = all(map(adds_up, self._episodes))
        return self._add_up

    def _look_at(self, episode: int, declared: dict[str, Any]) -> tuple[str, VideoKind]:
        kind = self._video(self._keys[episode]).packets.kind
        if not kind.width * kind.height:
            raise StoreError("it is damaged: its frames have no size")
        if is_depth(declared):
            check_depth_format(kind.pixel_format)
            self._depths = depth_values(camera_settings(declared), self._form.depth_unit)
        self._orientation(self._keys[episode])
        return self._keys[episode], kind

    def _common_interval(self, probed: str) -> int:
        """The keyframe interval on which a few files agree, or 0.

        The others are assumed to have it too, and stay unopened. A file that differs is still read
        correctly, from the keyframe before the band.
        """
        keys, lengths = list(self._episodes), self._catalogue.lengths
        sampled = self._keyframes({probed, keys[len(keys) // 2], keys[-1]})
        step = max((int(own[1]) for own in sampled.values() if len(own) > 2), default=0)
        agree = (np.array_equal(own, np.arange(0, lengths[e], step)) for e, own in sampled.items())
        return step if step and all(agree) else 0

    def _band_firsts(self, least: int) -> Integers:
        """Each band's first row. A band is whole groups of pictures, of about `least` frames."""
        if step := self._keyframe_interval:
            return self._every(-(-least // step) * step)
        lengths, offsets = self._catalogue.lengths, self._catalogue.offsets
        found = self._keyframes(self._episodes)
        firsts = [offsets[:-1][lengths > 0]]
        for episode, own in found.items():
            firsts.append(offsets[episode] + own[np.unique(own // least, return_index=True)[1]])
        # An episode that cannot be read must not make the longest band, which sizes the caches.
        for episode in set(range(len(lengths))) - set(found):
            firsts.append(np.arange(offsets[episode], offsets[episode + 1], _ENOUGH_FRAMES))
        return np.unique(np.concatenate(firsts))

    def _keyframes(self, keys: Iterable[str]) -> dict[int, Integers]:
        """The keyframes of each readable episode in these files, counted from its start."""
        found = {}
        for key in keys:
            with suppress(StoreError):
                index, firsts = self._video(key)
                keyframes = np.unique(index.key_frames).astype(np.int64)
                for episode, first in firsts.items():
                    if isinstance(first, int):
                        end = first + self._catalogue.lengths[episode]
                        found[episode] = (
                            keyframes[slice(*keyframes.searchsorted([first, end]))] - first
                        )
        return found


class ImageFeature(FeatureArray):
    _noun = "camera"

    def __init__(self, tables: FrameTables, feature: str, form: FrameForm) -> None:
        super().__init__(tables, feature)
        self._form, declared = form, self._catalogue.features[feature]
        self._stored, first = ImageBytes(tables, feature), np.zeros(1, np.int64)
        image = self._probe(lambda at: _image_of(next(self._stored.read_in_place(at, first)), 0))
        # As in LeRobot, wide pixels are measurements, and grey or alpha is kept.
        is_wide = image.mode[0] in "IF"
        self._mode = "F" if is_wide else image.mode if image.mode in ("L", "RGBA") else "RGB"
        self._scale = depth_scale(declared, form.depth_unit)
        self.dtype = np.dtype(np.float32 if is_wide else np.uint8)
        step = max(_LEAST_IMAGES, _IMAGE_BAND_PIXELS // (image.height * image.width))
        self._lay_bands(
            self._every(step), form.row_shape(image.height, image.width, len(self._mode))
        )

    def identity(self, band: int) -> str | None:
        episode, skip = self._place_of(band)
        with suppress(StoreError):
            run = self._tables.locate(episode)
            if file := self._folder.identity(run.key):
                return (
                    f"{file} {self._feature!r} {run.first + skip} {len(self.rows_of(band))} "
                    f"{self._form} {self.shape[1:]} {self._mode} {self._scale} "
                    f"Pillow {library('PIL').__version__}"
                )
        return None

    def storage(self) -> Storage:
        return Storage("images in parquet")

    def stored_bytes(self, band: int) -> int:
        return self._share_of_table(band, self._feature)

    def _fill(self, episode: int, rows: Integers, out: NDArray[Any], targets: Integers) -> None:
        images = map(_image_of, self._stored.read(episode, rows, self.band_rows), rows.tolist())
        for image, target in zip(images, targets, strict=True):
            loses_colour = self._mode == "L" and image.mode not in ("1", "L", "LA")
            if loses_colour or (image.mode[0] in "IF") != (self._mode == "F"):
                raise StoreError(
                    f"an image has mode {image.mode}, and the dataset's first is read in mode "
                    f"{self._mode}. Save them alike, or choose other episodes"
                )
            with self._form.fitting(image.size[::-1], self._form.planes(out[target])) as planes:
                self._scale_into(planes, image)

    def _scale_into(self, planes: NDArray[Any], image: Any) -> None:
        if self._mode == "F":
            copy_plane(np.asarray(image, np.float64) * self._scale, planes[0])
            return
        image = image if image.mode == self._mode else image.convert(self._mode)
        if image.size != planes.shape[:0:-1]:
            image = image.resize(planes.shape[:0:-1], library("PIL.Image").Resampling.BILINEAR)
        planes[...] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _image_of(data: bytes | memoryview, frame: int) -> Any:
    if not data:
        raise StoreError(f"the image of frame {frame:,} is not embedded in the table")
    with locating(f"the image of frame {frame:,} does not decode"):
        image = load_image(data)
    library("PIL.ImageOps").exif_transpose(image, in_place=True)
    return image
