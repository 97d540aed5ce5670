"""A synthetic robot: markers that move in front of four cameras, and actions that follow them."""

import numpy as np
from numpy.typing import NDArray

CAMERAS = ("cam0", "cam1", "cam2", "cam3")
JOINTS = 14
_MARKER_VALUES = 2 * len(CAMERAS)  # a row and a column for each camera
_MARKER_COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)], np.uint8)
_PERIODS = (40, 160)  # of every motion, in frames
_NOISE_MASK = 0b111  # eight levels of sensor noise


class Scene:
    """Every value depends on the arguments alone, however the frames are later cut into chunks.

    `action[t, 2 * c : 2 * c + 2]` is where camera `c` shows its marker in frame `t`, from -1 to 1.
    The state says nothing about that. The other actions are the last joints' next positions.
    """

    def __init__(self, frames: int, size: tuple[int, int], episode_frames: int, seed: int) -> None:
        self._size, self._seed = size, seed
        random = np.random.default_rng(seed)
        self.episode_ends = _episode_ends(frames, episode_frames, random)
        lengths = np.diff(self.episode_ends, prepend=0)
        time = np.arange(frames) - np.repeat(self.episode_ends - lengths, lengths)
        motions = (len(lengths), JOINTS + _MARKER_VALUES)
        speed = np.repeat(2 * np.pi / random.uniform(*_PERIODS, motions), lengths, axis=0)
        phase = np.repeat(random.uniform(0, 2 * np.pi, motions), lengths, axis=0)
        angle = phase + speed * time[:, None]
        self.state = np.sin(angle[:, :JOINTS]).astype(np.float32)
        next_joints = (angle + speed)[:, _MARKER_VALUES:JOINTS]
        self.action = np.sin(np.hstack([angle[:, JOINTS:], next_joints])).astype(np.float32)
        self._backdrops = [_backdrop(size, random) for _ in CAMERAS]

    def render(self, camera: int, start: int, stop: int) -> NDArray[np.uint8]:
        """Frames `start` to `stop` of one camera, as (frames, height, width, 3)."""
        backdrop, noise_mask = self._backdrops[camera]
        words = -(-backdrop.size // 8)
        bits = np.random.PCG64([self._seed, camera])
        bits.advance(start * words)
        noise = bits.random_raw((stop - start, words)).view(np.uint8)[:, : backdrop.size]
        frames: NDArray[np.uint8] = noise.reshape(-1, *backdrop.shape)
        frames &= noise_mask
        frames += backdrop

        size = np.array(self._size)
        height, width = side = np.maximum(1, size // 5)
        place = self.action[start:stop, 2 * camera : 2 * camera + 2]
        corners = np.rint((place + 1) / 2 * (size - side)).astype(int)
        for frame, (top, left) in zip(frames, corners.tolist(), strict=True):
            frame[top : top + height, left : left + width] = _MARKER_COLOURS[camera]
        return frames


def _episode_ends(frames: int, typical: int, random: np.random.Generator) -> NDArray[np.int64]:
    shortest = max(1, typical * 2 // 3)
    lengths = random.integers(shortest, 2 * typical - shortest + 1, frames // shortest + 1)
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.append(ends[ends <= frames - shortest], frames)  # no stub of an episode at the end


def _backdrop(
    size: tuple[int, int], random: np.random.Generator
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A softly lit table, and which bits of noise each of its values takes."""
    rows, columns = np.meshgrid(*(np.linspace(0, 1, side) for side in size), indexing="ij")
    waves = random.uniform(2, 6, (3, 2))
    light = np.mean([np.sin(a * rows + b * columns + random.uniform(0, 6)) for a, b in waves], 0)
    backdrop = (110 + 45 * light[..., None] + random.uniform(-12, 12, 3)).astype(np.uint8)
    noise_mask = np.full_like(backdrop, _NOISE_MASK)
    # An overexposed window has no noise. Without one, LZ4 would store the frames as they are.
    window = (rows < 0.3) & (columns < 0.4)
    backdrop[window], noise_mask[window] = 250, 0
    return backdrop, noise_mask
