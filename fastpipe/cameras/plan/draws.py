"""Random augmentation parameters, as a pure function of the seed and a batch's position.

Resumed runs repeat these numbers, so they must stay the same in every release.
"""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.settings import FrameSize, Jitter, Settings
from fastpipe.plan.hashing import derive_key, mix

_AUGMENTATION = 0x43414D  # keeps these keys apart from the order's, which share the seed
# Each frame has 256 slots for draws. A new setting must take unused slots, so others stay the same.
_CROP_AND_COLOUR = range(7)
_POSE = range(7, 14)
_TRIES = 10  # at a resized crop that fits the frame, as in torchvision
_REGION = range(14, 16 + 2 * _TRIES)


class Draws(NamedTuple):
    """One entry per frame."""

    corner: NDArray[np.int64]  # (N, 2): the crop's top and left in the padded frame
    flip: NDArray[np.bool_]
    brightness: NDArray[np.float64]
    contrast: NDArray[np.float64]
    saturation: NDArray[np.float64]
    hue: NDArray[np.float64]  # in turns


class Pose(NamedTuple):
    """One entry per frame. Turns are anticlockwise."""

    vflip: NDArray[np.bool_]
    quarter_turns: NDArray[np.int64]
    angle: NDArray[np.float64]  # in radians
    area: NDArray[np.float64]  # the resized crop's share of the frame
    aspect: NDArray[np.float64]  # from 0 for the crop's tallest allowed shape to 1 for its widest
    place: NDArray[np.float64]  # (N, 2): the crop's x and y, from 0 to 1 of their range


def draw(frames: Frames, settings: Settings, slack: FrameSize, seed: int) -> Draws:
    """Random draws. `slack` is how far the crop can move down and right."""
    uniform = _uniform(frames, settings, seed, _CROP_AND_COLOUR)
    jitter = settings.jitter or Jitter()
    strength = np.array(jitter[:3])[:, None]
    least = np.maximum(0, 1 - strength)
    brightness, contrast, saturation = least + uniform[3:6] * (1 + strength - least)
    corner = (uniform[:2].T * np.add(slack, 1)).astype(np.int64)
    hue = (2 * uniform[6] - 1) * jitter.hue
    return Draws(corner, uniform[2] < settings.flip, brightness, contrast, saturation, hue)


def central(count: int, slack: FrameSize) -> Draws:
    """The draws that change nothing but a central crop."""
    corner = np.tile(np.array(slack, np.int64) // 2, (count, 1))
    one = np.ones(count)
    return Draws(corner, np.zeros(count, bool), one, one, one, np.zeros(count))


def draw_pose(frames: Frames, settings: Settings, seed: int | None) -> Pose | None:
    """None if no setting asks for one. With no seed, the largest central region, upright."""
    least, most = settings.resized_crop or (1.0, 1.0)
    if seed is None:
        zero = np.zeros(len(frames.sizes))
        middle = np.full((len(zero), 2), 0.5)
        upright = Pose(zero > 0, zero.astype(np.int64), zero, zero + most, middle[:, 0], middle)
        return upright if settings.resized_crop else None
    if not (settings.vflip or settings.rot90 or settings.rotate or settings.resized_crop):
        return None
    uniform = _uniform(frames, settings, seed, _POSE)
    first, last = np.radians(settings.rotate or (0, 0))
    return Pose(
        vflip=uniform[0] < settings.vflip,
        quarter_turns=(uniform[1] * 4 * settings.rot90).astype(np.int64),
        angle=first + uniform[2] * (last - first),
        area=least + uniform[3] * (most - least),
        aspect=uniform[4],
        place=uniform[5:].T,
    )


def draw_regions(frames: Frames, settings: Settings, seed: int) -> tuple[NDArray[np.float64], ...]:
    """From 0 to 1: each try's area and aspect, both (tries, N), and each region's place, (N, 2)."""
    uniform = _uniform(frames, settings, seed, _REGION)
    return uniform[2::2], uniform[3::2], uniform[:2].T


def _uniform(frames: Frames, settings: Settings, seed: int, numbers: range) -> NDArray[np.float64]:
    """Uniform numbers in [0, 1), with a row for each of `numbers` and a column for each frame."""
    epoch, rank, batch = frames.mark[:3]
    # By name, so that adding or reordering cameras leaves the others' draws alone.
    camera = zlib.crc32(frames.camera.encode("utf-8", "surrogatepass"))
    batches = range(batch, batch + frames.batches)
    keys = [derive_key(_AUGMENTATION, seed, epoch, rank, number, camera) for number in batches]
    count = len(frames.sizes) // frames.batches
    sample, step = np.divmod(np.arange(count, dtype=np.int64), frames.steps)
    frame = (sample << 32) + (step << 8 if settings.per_frame else 0)
    slots = frame + np.array(numbers, np.int64)[:, None, None]
    bits = mix(slots, np.array(keys, np.uint64)[:, None]).reshape(len(numbers), -1)
    return (bits >> np.uint64(11)) * 2.0**-53
