"""Channel order, value range and the four jitters, folded into one affine map for each frame."""

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.plan.draws import Draws

_LUMA = np.array([0.299, 0.587, 0.114])
_TO_GREY = np.tile(_LUMA, (3, 1))
_COLOUR_ONLY = np.eye(3) - _TO_GREY
# A quarter turn about the grey axis, taking red towards green, with the luma held fixed.
_QUARTER_TURN = _COLOUR_ONLY @ np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)


def to_rgb(channels: int, bgr: bool) -> NDArray[np.float64]:
    """The (3, channels) matrix that makes RGB of a stored pixel."""
    if channels == 1:
        return np.ones((3, 1))
    return np.eye(3)[::-1] if bgr else np.eye(3)


def colour_map(
    draws: Draws, stored_to_rgb: NDArray[np.float64], channels: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`matrix` and `pivot`, such that a pixel becomes `matrix @ pixel + pivot @ mean_pixel`.

    Their shapes are (N, channels, stored channels) and (N, stored channels). The second term
    makes contrast turn about the frame's mean grey, as in Pillow and torchvision.
    """
    angle = 2 * np.pi * draws.hue[:, None, None]
    turned = np.cos(angle) * _COLOUR_ONLY + np.sin(angle) * _QUARTER_TURN
    matrix = _TO_GREY + draws.saturation[:, None, None] * turned
    matrix *= (draws.brightness * draws.contrast)[:, None, None]
    if channels == 1:
        matrix = _LUMA[None] @ matrix
    pivot = np.outer(draws.brightness * (1 - draws.contrast), _LUMA @ stored_to_rgb)
    return (matrix @ stored_to_rgb).astype(np.float32), pivot.astype(np.float32)
