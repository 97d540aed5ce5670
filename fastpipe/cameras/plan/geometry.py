"""Where each pixel of a result comes from: crop, flips and rotations as one map for each frame.

Points are (x, y), with (0, 0) at the frame's top left corner, so pixels' centres are at halves.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.plan.draws import Pose
from fastpipe.cameras.plan.settings import FrameSize, Settings

Doubles = NDArray[np.float64]
_WIDEST_ASPECT = math.log(4 / 3)  # a resized crop's most distortion, as in torchvision


@dataclass
class Geometry:
    """From frames of `size`, once they are resized, to results of `crop`."""

    settings: Settings
    size: FrameSize
    crop: FrameSize
    corner: NDArray[np.int64]  # (N, 2): the crop's top and left in the padded frame
    flip: NDArray[np.bool_]  # (N,)
    pose: Pose | None  # None if there is at most a crop and a horizontal flip

    @property
    def crops(self) -> bool:
        return self.crop != self.size or self.settings.padding > 0

    @property
    def resamples(self) -> bool:
        """Whether pixels must be interpolated. If not, a crop and `reflections` are enough."""
        return self.pose is not None and bool(self.settings.rotate or self.settings.resized_crop)

    @property
    def reaches_outside(self) -> bool:
        """Whether points outside the frame are black. If not, they repeat its edge."""
        return bool(self.settings.rotate or self.settings.padding)

    @cached_property
    def reflections(self) -> NDArray[np.bool_]:
        """(3, N): whether a crop is mirrored left to right, then top to bottom, then transposed."""
        if self.pose is None:
            return np.stack([self.flip, *np.zeros((2, len(self.flip)), bool)])
        turns = self.pose.quarter_turns
        across, down = (turns == 1) | (turns == 2), turns >= 2
        return np.stack([self.flip ^ across, self.pose.vflip ^ down, turns % 2 == 1])

    @cached_property
    def matrix(self) -> Doubles:
        """(N, 2, 3): takes (x, y, 1) in the result to (x, y) in the frame."""
        across, down, transposed = self.reflections
        linear = np.where(transposed[:, None, None], np.eye(2)[::-1], np.eye(2))
        linear[across, 0] *= -1
        linear[down, 1] *= -1
        if self.pose is not None and self.settings.rotate:
            cos, sin = np.cos(self.pose.angle), np.sin(self.pose.angle)
            linear = linear @ np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
        result = np.array(self.crop[::-1], float)
        corner, extent = self._region(result)
        linear *= (extent / result)[..., None]
        centre = corner + extent / 2 - self.settings.padding
        return np.concatenate([linear, (centre - linear @ (result / 2))[..., None]], axis=2)

    def sources(self, extent: tuple[float, float], origin: float = 0) -> tuple[Doubles, Doubles]:
        """(N, 2, H, 1) and (N, 2, 1, W), whose sum is the point that each pixel comes from.

        The frame begins at `origin`, and its height and width count as `extent`.
        """
        matrix = (self.matrix * np.divide(extent, self.size)[::-1, None])[..., None, None]
        down, across = (np.arange(length) + 0.5 for length in self.crop)
        return matrix[:, :, 1] * down[:, None] + matrix[:, :, 2] + origin, matrix[:, :, 0] * across

    @cached_property
    def grid(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """`sources` from -1 to 1, as `grid_sample` takes them."""
        rows, columns = self.sources((2, 2), origin=-1)
        return rows.astype(np.float32), columns.astype(np.float32)

    def _region(self, result: Doubles) -> tuple[Doubles, Doubles]:
        """The corner and the extent of what is cut from the padded frame."""
        if self.pose is None or not self.settings.resized_crop:
            return self.corner[:, ::-1].astype(float), result
        frame = np.array(self.size[::-1], float) + 2 * self.settings.padding
        # `stretch` is log(share of the frame's width / share of its height). It is limited to
        # regions that fit in the frame, so that the drawn area never has to shrink.
        width, height = np.log(result / frame)
        limit = -np.log(self.pose.area)
        least, most = (np.clip(width - height + s * _WIDEST_ASPECT, -limit, limit) for s in (-1, 1))
        stretch = least + self.pose.aspect * (most - least)
        extent = frame * np.exp((np.outer(stretch, [1, -1]) - limit[:, None]) / 2)
        return self.pose.place * (frame - extent), extent
