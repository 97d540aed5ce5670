"""Everything that a backend needs to know about one camera in one batch."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.colour import colour_map, to_rgb
from fastpipe.cameras.plan.draws import Draws, central, draw, draw_pose
from fastpipe.cameras.plan.geometry import Geometry
from fastpipe.cameras.plan.regions import fitted_regions, resized_crops
from fastpipe.cameras.plan.settings import FrameSize, Settings

_MOST_SHRINKING = 2  # beyond this, bilinear sampling would skip pixels
_MOST_PLANNED = 1024  # frames at once


class Mixing(NamedTuple):
    """The colour map and the normalisation in one, so that clipping can come last.

    A pixel becomes `matrix @ pixel + pivot @ sum_of_pixels + black`.
    """

    matrix: NDArray[np.float32]  # (N, channels, stored channels)
    pivot: NDArray[np.float32] | None  # likewise; None without contrast jitter

    def part(self, frames: slice) -> "Mixing":
        return Mixing(self.matrix[frames], None if self.pivot is None else self.pivot[frames])


@dataclass
class CameraJob:
    """Resize, apply the geometry, map the colours, clip if jittered, and normalise."""

    frames: Frames
    settings: Settings
    geometry: Geometry
    channels: int
    jittered: bool
    scale: NDArray[np.float32]  # (3, channels, 1): the result for black, for white, and the gain
    mixing: Mixing | None  # None: each channel of the result is `black + gain * stored`

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return (*self.frames.lead, self.channels, *self.geometry.crop)

    @property
    def pixels(self) -> int:
        """A measure of the work: the frames' pixels, at the step where they have the most."""
        sizes = self.frames.sizes
        stored = (
            sum(map(math.prod, sizes)) if self.frames.encoded else len(sizes) * math.prod(sizes[0])
        )
        later = max(math.prod(self.geometry.size), math.prod(self.geometry.crop))
        return max(stored, len(sizes) * later)


def _mixing(
    frames: Frames, settings: Settings, draws: Draws, gain: NDArray[np.float32], crop: FrameSize
) -> Mixing:
    draws.brightness[frames.blank] = 0
    matrix, pivot = colour_map(draws, to_rgb(frames.channels, settings.bgr), len(gain))
    pivot = np.ascontiguousarray(pivot[:, None] * gain / np.float32(math.prod(crop)))
    has_pivot = settings.jitter is not None and settings.jitter.contrast > 0
    return Mixing(np.ascontiguousarray(matrix * gain), pivot if has_pivot else None)


@lru_cache
def _scale(
    mean: tuple[float, ...], std: tuple[float, ...], channels: int, white: float
) -> NDArray[np.float32]:
    means, stds = np.resize(mean, (channels, 1)), np.resize(std, (channels, 1))
    return np.array([-means / stds, (1 - means) / stds, 1 / (white * stds)], np.float32)


class Backend(Protocol):
    """Serves one pass, from that pass's thread."""

    def run(self, jobs: list[CameraJob], outputs: list[torch.Tensor]) -> None:
        """Fill each job's output, a view of its `shape` whose samples need not be adjacent."""


def plan_job(
    frames: Frames, settings: Settings, seed: int | None, cuts_originals: bool = True
) -> CameraJob:
    """Check `settings` against the frames, and draw. With no seed, nothing is random.

    Without `cuts_originals`, as in states of version 1, `resized_crop` cuts from resized frames.
    """
    channels = _channels(frames, settings)
    count, crop, regions = len(frames.sizes), settings.crop, None
    cuts_originals &= bool(settings.resized_crop and not (settings.resize or settings.padding))
    if crop and cuts_originals:
        regions, size = resized_crops(frames, settings, crop, seed)
        settings = replace(settings, resized_crop=None)
    else:
        size = settings.resize or _common_size(frames)
        crop = crop or size
        if settings.resized_crop and not settings.padding:
            size = _size_before_resized_crop(size, crop, settings.resized_crop[1])
    is_cut = regions is not None
    if not is_cut and frames.sizes.count(size) < count:
        regions = fitted_regions(frames.sizes, size, settings.fit)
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

    draws = central(count, slack) if seed is None else draw(frames, settings, slack, seed)
    corner = central(count, slack).corner if is_cut else draws.corner
    pose = draw_pose(frames, settings, seed)
    stretches = settings.fit == "stretch" and not is_cut
    geometry = Geometry(settings, stretches, size, crop, regions, corner, draws.flip, pose)
    jittered = seed is not None and settings.jitter is not None
    scale = _scale(settings.mean, settings.std, channels, white_of(frames, settings))
    mixes = jittered or settings.bgr or channels != frames.channels or frames.blank
    mixing = _mixing(frames, settings, draws, scale[2], crop) if mixes else None
    return CameraJob(frames, settings, geometry, channels, jittered, scale, mixing)


class JobPlanner:
    """`plan_job` for one camera's batches, in one pass.

    Planning costs a small batch more than its pixels do. Raw frames have one shape from batch to
    batch, so several batches are planned at once, with the same draws as one by one.
    """

    def __init__(self, settings: Settings, seed: int | None, cuts_originals: bool) -> None:
        self._arguments = settings, seed, cuts_originals
        self._form: tuple[object, ...] = ()
        self._batches = range(0)

    def plan(self, frames: Frames) -> CameraJob:
        if frames.pixels is None or frames.blank:
            return plan_job(frames, *self._arguments)
        count, batch = len(frames.sizes), frames.mark.batch
        form = frames.mark[:2], frames.lead, frames.pixels.shape, frames.dtype, frames.white
        if form != self._form or batch not in self._batches:
            # Twice as many each time, so little is wasted if the pass ends or the shape varies.
            ahead = 2 * len(self._batches) if form == self._form else 1
            ahead = max(1, min(ahead, _MOST_PLANNED // count))
            many = replace(frames, sizes=frames.sizes * ahead, batches=ahead)
            self._planned = plan_job(many, *self._arguments)
            many.pixels = many.fourth = None  # the plan must not keep this batch alive
            self._form, self._batches = form, range(batch, batch + ahead)
        job, first = self._planned, (batch - self._batches.start) * count
        part = slice(first, first + count)
        geometry, mixing = job.geometry.part(part), job.mixing and job.mixing.part(part)
        return replace(job, frames=frames, geometry=geometry, mixing=mixing)


def _channels(frames: Frames, settings: Settings) -> int:
    """The result's channels. Only grey and RGB can be converted or jittered."""
    stored, channels = frames.channels, settings.channels or frames.channels
    has_colours = stored in (1, 3)
    if channels != stored and not (has_colours and channels in (1, 3)):
        wanted = "1 (grey) or 3 (RGB)" if has_colours else f"{stored}, or None"
        raise ValueError(f"channels must be {wanted} for camera {frames.camera!r}; got {channels}")
    if not has_colours and (settings.jitter or settings.bgr):
        raise ValueError(
            f"Camera {frames.camera!r} has {stored} channels, but jitter and bgr are for grey and "
            "RGB frames. Leave them out, or give them to the other cameras with a dict by camera."
        )
    for values in (settings.mean, settings.std):
        if len(values) not in (1, channels):
            raise ValueError(
                f"Camera {frames.camera!r} has {channels} channel(s), but its mean or std has "
                f"{len(values)} values. Give it one, or one for each channel, with a dict by "
                "camera. channels=3 makes a grey camera RGB."
            )
    return channels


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
            f"frame is {first}. Set resize to bring them to one size, or resized_crop with crop."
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
