"""Random augmentation parameters, as a pure function of the seed and a batch's position.

Resumed runs repeat these numbers, so they must stay the same in every release.
"""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.frames import Frames
from fastpipe.cameras.settings import Jitter, Settings, Size
from fastpipe.plan.hashing import derive_key, mix

_AUGMENTATION = 0x43414D  # keeps these keys apart from the order's, which share the seed
_DRAWS_PER_FRAME = 7


class Draws(NamedTuple):
    """One entry per frame."""

    corner: NDArray[np.int64]  # (N, 2): the crop's top and left in the padded frame
    flip: NDArray[np.bool_]
    brightness: NDArray[np.float64]
    contrast: NDArray[np.float64]
    saturation: NDArray[np.float64]
    hue: NDArray[np.float64]  # in turns


def draw(frames: Frames, settings: Settings, slack: Size, seed: int) -> Draws:
    """Random draws. `slack` is how far the crop can move down and right."""
    epoch, rank, batch = frames.mark[:3]
    # By name, so that adding or reordering cameras leaves the others' draws alone.
    camera = zlib.crc32(frames.camera.encode("utf-8", "surrogatepass"))
    key = derive_key(_AUGMENTATION, seed, epoch, rank, batch, camera)
    sample, step = np.divmod(np.arange(len(frames.sizes), dtype=np.int64), frames.steps)
    frame = (sample << 32) + (step << 8 if settings.per_frame else 0)
    counters = frame + np.arange(_DRAWS_PER_FRAME)[:, None]
    uniform = (mix(counters, key) >> np.uint64(11)) * 2.0**-53

    jitter = settings.jitter or Jitter()
    strength = np.array(jitter[:3])[:, None]
    least = np.maximum(0, 1 - strength)
    brightness, contrast, saturation = least + uniform[3:6] * (1 + strength - least)
    corner = (uniform[:2].T * np.add(slack, 1)).astype(np.int64)
    hue = (2 * uniform[6] - 1) * jitter.hue
    return Draws(corner, uniform[2] < settings.flip, brightness, contrast, saturation, hue)


def central(count: int, slack: Size) -> Draws:
    """The draws that change nothing but a central crop."""
    corner = np.tile(np.array(slack, np.int64) // 2, (count, 1))
    one = np.ones(count)
    return Draws(corner, np.zeros(count, bool), one, one, one, np.zeros(count))
