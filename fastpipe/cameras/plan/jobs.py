"""Everything that a backend needs to know about one camera in one batch."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.colour import colour_map, to_rgb
from fastpipe.cameras.plan.draws import central, draw, draw_pose
from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.settings import FrameSize, Settings

_MOST_SHRINKING = 2  # beyond this, bilinear sampling would skip pixels


class Normalised(NamedTuple):
    """The colour map and the normalisation in one, so that clipping can come last.

    A pixel becomes `matrix @ pixel + pivot @ sum_of_pixels + black`.
    """

    matrix: NDArray[np.float32]  # (N, channels, stored channels)
    pivot: NDArray[np.float32] | None  # likewise; None without contrast jitter
    black: NDArray[np.float32]  # (channels, 1)
    white: NDArray[np.float32]


@dataclass
class CameraJob:
    """Resize, apply the geometry, map the colours, clip if jittered, and normalise."""

    frames: Frames
    settings: Settings
    geometry: Geometry
    channels: int
    jittered: bool
    matrix: NDArray[np.float32]  # to levels from 0 to 255; see `colour_map`
    pivot: NDArray[np.float32]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return (*self.frames.lead, self.channels, *self.geometry.crop)

    @property
    def mean(self) -> NDArray[np.float32]:
        """For each channel, in levels."""
        return np.resize(255 * np.array(self.settings.mean), self.channels).astype(np.float32)

    @property
    def std(self) -> NDArray[np.float32]:
        """For each channel, in levels."""
        return np.resize(255 * np.array(self.settings.std), self.channels).astype(np.float32)

    @cached_property
    def normalised(self) -> Normalised:
        mean, std = self.mean[:, None], self.std[:, None]
        pivot = self.pivot[:, None] / std / np.float32(math.prod(self.geometry.crop))
        return Normalised(
            self.matrix / std, pivot if pivot.any() else None, -mean / std, (255 - mean) / std
        )


class Backend(Protocol):
    """Serves one pass, from that pass's thread."""

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        """Fill each job's output, a (B, T, C, H, W) view whose samples need not be adjacent."""


def plan_job(frames: Frames, settings: Settings, seed: int | None) -> CameraJob:
    """Check `settings` against the frames, and draw. With no seed, nothing is random."""
    size = settings.resize or _common_size(frames)
    crop = settings.crop or size
    if settings.resized_crop and not settings.padding:
        size = _size_before_resized_crop(size, crop, settings.resized_crop[1])
    padded = size[0] + 2 * settings.padding, size[1] + 2 * settings.padding
    slack = padded[0] - crop[0], padded[1] - crop[1]
    if min(slack) < 0 and not settings.resized_crop:
        raise ValueError(
            f"crop={crop} does not fit camera {frames.camera!r}, whose frames are {padded} at "
            "that point. Sizes are (height, width); use a smaller crop, or resize or padding."
        )
    if settings.rot90 and crop[0] != crop[1]:
        raise ValueError(
            f"rot90 needs square results, but those of camera {frames.camera!r} are {crop}. Give "
            "crop or resize one number; or use flip and vflip, which together make a half turn."
        )
    channels = settings.channels or frames.channels
    if max(len(settings.mean), len(settings.std)) > channels:
        raise ValueError(
            f"Camera {frames.camera!r} is grey, but its mean or std has three values. Give it "
            "one of each, with a dict by camera, or make it RGB with channels=3."
        )

    count = len(frames.sizes)
    draws = central(count, slack) if seed is None else draw(frames, settings, slack, seed)
    draws.brightness[frames.blank] = 0
    stored_to_rgb = to_rgb(frames.channels, settings.bgr) * (255 / white_of(frames, settings))
    matrix, pivot = colour_map(draws, stored_to_rgb, channels)
    jittered = seed is not None and settings.jitter is not None
    pose = draw_pose(frames, settings, seed)
    geometry = Geometry(settings, size, crop, draws.corner, draws.flip, pose)
    return CameraJob(frames, settings, geometry, channels, jittered, matrix, pivot)


def _size_before_resized_crop(size: FrameSize, crop: FrameSize, most_area: float) -> FrameSize:
    """The size to resize to, with antialiasing, before regions of it are scaled to `crop`."""
    scale = _MOST_SHRINKING * math.sqrt(math.prod(crop) / (most_area * math.prod(size)))
    return size if scale >= 1 else (math.ceil(size[0] * scale), math.ceil(size[1] * scale))


def _common_size(frames: Frames) -> FrameSize:
    if len(frames.blank) == len(frames.sizes):
        raise ValueError(
            f"Camera {frames.camera!r} holds only padding in batch {frames.mark.batch}, which "
            "shows no size. Set resize, if need be to the size that its frames have."
        )
    first = frames.sizes[0]
    if frames.sizes.count(first) < len(frames.sizes):
        index = next(index for index, size in enumerate(frames.sizes) if size != first)
        raise ValueError(
            f"The size of {frames.locate(index)} is {frames.sizes[index]}, but the batch's first "
            f"frame is {first}. Set resize to bring them to one size."
        )
    return first


def white_of(frames: Frames, settings: Settings) -> float:
    dtype = frames.dtype
    if dtype == torch.uint8:
        return 255
    if dtype.is_complex or not (dtype.is_floating_point or settings.max_value):
        raise TypeError(
            f"Camera {frames.camera!r} is {dtype}, not uint8 or float. For other integers, "
            "give the value of white, such as max_value=65535."
        )
    return settings.max_value or frames.white
