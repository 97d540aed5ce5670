"""What the values of raw frames mean, where no argument says."""

import torch

_DARKEST_WHITE = 32  # floats that reach this are levels; less may be depth, or normalised already
_OVERSHOOT = 0.25  # the share of white by which resampling may leave the range


def infer_white(camera: str, pixels: torch.Tensor) -> float | None:
    """1 or 255, for float frames. None if they are all black, which either fits."""
    least, most = float(pixels.min()), float(pixels.max())
    if least == most == 0:
        return None
    if least >= -_OVERSHOOT and most <= 1 + _OVERSHOOT:
        return 1
    fits_levels = least >= -255 * _OVERSHOOT and most <= 255 * (1 + _OVERSHOOT)
    if fits_levels and (most >= _DARKEST_WHITE or (least >= 0 and not pixels.frac().any())):
        return 255
    raise ValueError(
        f"Camera {camera!r} holds values from {least:.3g} to {most:.3g}, which are neither "
        "fractions from 0 to 1 nor levels from 0 to 255. Give the value of white as max_value; "
        "max_value=1 keeps values as they are. Give a depth map or a mask to follow=, which "
        "never scales it."
    )


def check_still_fractions(camera: str, frame: torch.Tensor) -> None:
    """A nearly black first batch of levels, 0 to 255, may have been taken for fractions."""
    if (most := float(frame.max())) >= _DARKEST_WHITE:
        raise ValueError(
            f"Camera {camera!r} began with values from 0 to 1, and now holds {most:.3g}. Give the "
            "value of white, such as max_value=255."
        )


def check_is_opaque(camera: str, fourth: torch.Tensor, white: float) -> None:
    if not (fourth.float() >= white).all():
        raise ValueError(
            f"Camera {camera!r} has a fourth channel that holds data, such as a stain, depth or "
            "transparency. Pass channels=4 to keep it, or channels=3 to drop it."
        )
