"""Where each pixel of a result comes from: crop, flips and rotations as one map for each frame.

Points are (x, y), with (0, 0) at the frame's top left corner, so pixels' centres are at halves.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.plan.draws import Pose
from fastpipe.cameras.plan.regions import Regions, region_extent
from fastpipe.cameras.plan.settings import FrameSize, Settings
from fastpipe.support.cached import cached_property

Doubles = NDArray[np.float64]


@dataclass
class Geometry:
    """From originals, through their `regions`, to frames of `size`, and on to results of `crop`."""

    settings: Settings
    stretches: bool  # each region is a whole original, and fills the frame
    size: FrameSize
    crop: FrameSize
    regions: Regions | None  # None if the originals have `size`
    corner: NDArray[np.int64]  # (N, 2): the crop's top and left in the padded frame
    flip: NDArray[np.bool_]  # (N,)
    pose: Pose | None  # None if there is at most a crop and a horizontal flip

    def part(self, frames: slice) -> "Geometry":
        """That of some of the frames."""
        regions = None if self.regions is None else self.regions[frames]
        pose = self.pose and Pose._make([each[frames] for each in self.pose])
        shared = self.settings, self.stretches, self.size, self.crop
        part = Geometry(*shared, regions, self.corner[frames], self.flip[frames], pose)
        part.matrix = self.matrix[frames]
        return part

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
        start = centre - linear @ (result / 2)
        return np.ascontiguousarray(np.concatenate([linear, start[..., None]], axis=2))

    def sources(self, zoom: Doubles, origin: Doubles) -> tuple[Doubles, Doubles]:
        """(N, 2, H, 1) and (N, 2, 1, W), whose sum is the point that each pixel comes from.

        A point of the frame is given as `point * zoom + origin`. Both are (N or 1, 2).
        """
        matrix = self.matrix * zoom[..., None]
        matrix[..., 2] += origin
        across, down, start = np.moveaxis(matrix, 2, 0)[..., None, None]
        rows, columns = (np.arange(length) + 0.5 for length in self.crop)
        return down * rows[:, None] + start, across * columns

    @cached_property
    def grid(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """`sources` from -1 to 1, as `grid_sample` takes them."""
        rows, columns = self.sources(2 / np.array([self.size[::-1]]), np.full((1, 2), -1.0))
        return rows.astype(np.float32), columns.astype(np.float32)

    def _region(self, result: Doubles) -> tuple[Doubles, Doubles]:
        """The corner and the extent of what is cut from the padded frame."""
        if self.pose is None or not self.settings.resized_crop:
            return self.corner[:, ::-1].astype(float), result
        frame = np.array(self.size[::-1], float) + 2 * self.settings.padding
        extent = region_extent(frame, result, self.pose.area, self.pose.aspect)
        return self.pose.place * (frame - extent), extent
