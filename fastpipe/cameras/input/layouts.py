"""From a camera's value, as the user's loader gives it, to `Frames`."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from fastpipe.batches.tensors import as_tensor
from fastpipe.cameras.input.frames import Frames
from fastpipe.formats.codecs.image_headers import JPEG_MAGIC, PNG_MAGIC
from fastpipe.formats.codecs.images import read_header, tidied
from fastpipe.loaders.stage import Mark

_FRAME_AXES = {"HWC": 3, "CHW": 3, "HW": 2, "encoded": 1}
_FORMS = (
    "A camera is (B, [T,] H, W, C), (B, [T,] C, H, W) or (B, [T,] H, W), and needs layout unless "
    "it has 1, 3 or 4 channels; or image files, as lists of bytes or as zero-padded uint8 rows "
    "(B, [T,] length)."
)
_USUAL_CHANNELS = (1, 3, 4)


def holds_bytes(value: Any) -> bool:
    """Whether `value` is a list of byte strings, or a list of such lists."""
    for _ in range(2):
        if not (isinstance(value, list | tuple) and value):
            return False
        value = value[0]
        if isinstance(value, bytes):
            return True
    return False


def as_tensor_or_bytes(camera: str, value: Any) -> Any:
    """`value` as a tensor, or as lists of bytes."""
    value = as_tensor(value)
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    listed = value.tolist() if isinstance(value, np.ndarray) else value
    if not holds_bytes(listed):
        raise TypeError(
            f"Camera {camera!r} holds no images (it is a {type(value).__name__}). {_FORMS}"
        )
    return listed


def infer_layout(camera: str, value: Any, is_pad: Any = None) -> str:
    """The only layout that `value` can sensibly have. `is_pad` reveals a time axis."""
    if not isinstance(value, torch.Tensor):
        return "encoded"
    shape, readings = value.shape, []
    windowed = tuple(np.shape(is_pad)) == shape[:2]
    rows = value.ndim == 2 or (value.ndim == 3 and windowed)
    if value.dtype == torch.uint8 and (rows or _mostly_encoded(value)):
        return "encoded"
    if value.ndim == 4 and shape[-1] > 4 and windowed:
        return "HW"
    if value.ndim in (4, 5):
        if shape[-1] in _USUAL_CHANNELS:
            readings.append("HWC")
        if shape[-3] in (1, 3) or (shape[-3] == 4 and not readings):
            readings.append("CHW")
    # Four planes are as likely a stack of grey frames as one RGBA frame.
    if value.ndim in (3, 4) and shape[-1] > 4 and (not readings or shape[-3] == 4):
        readings.append("HW")
        if value.ndim == 4 and shape[-1] < min(shape[1:3]):  # as likely the bands of one frame
            readings.append("HWC")
    if not readings:
        raise ValueError(
            f"Camera {camera!r} has shape {tuple(shape)}, which is not a batch of images. {_FORMS}"
        )
    if len(readings) > 1:
        choices = " or ".join(f"layout={reading!r}" for reading in readings)
        raise ValueError(
            f"Camera {camera!r} has shape {tuple(shape)}, which is ambiguous. Give the axes of "
            f"one frame with {choices}."
        )
    return readings[0]


def _mostly_encoded(value: torch.Tensor) -> bool:
    """Tells windows of encoded rows from grey frames. By majority, since a row may be damaged."""
    if value.ndim != 3:
        return False
    starts = [bytes(row) for row in value[..., :8].flatten(0, 1).tolist() if any(row)]
    encoded = sum(start.startswith((JPEG_MAGIC, PNG_MAGIC)) for start in starts)
    return encoded > 0 and 2 * encoded >= len(starts)


def read_frames(
    camera: str, value: Any, layout: str, mark: Mark, is_pad: Any = None, keeps_fourth: bool = False
) -> Frames:
    """`is_pad` is the camera's mask, if it has one: only padding may be an empty byte string."""
    if not isinstance(value, torch.Tensor):
        if layout != "encoded":
            raise ValueError(f"Camera {camera!r} holds byte strings; layout={layout!r} is wrong")
        lead, encoded = _flatten_bytes(camera, value)
        return _encoded_frames(Frames(camera, mark, lead, [], encoded=encoded), is_pad)

    lead = tuple(value.shape[: -_FRAME_AXES[layout]])
    if len(lead) not in (1, 2) or 0 in value.shape:
        raise _misfit(camera, value, layout)
    flat = value.flatten(0, 1) if len(lead) == 2 else value
    if layout == "encoded":
        if value.dtype != torch.uint8:
            raise _misfit(camera, value, layout)
        encoded = [row.tobytes() for row in flat.cpu().numpy()]
        return _encoded_frames(Frames(camera, mark, lead, [], encoded=encoded), is_pad)
    if layout != "HWC":
        flat = flat.unsqueeze(3) if layout == "HW" else flat.permute(0, 2, 3, 1)
    count, height, width, channels = flat.shape
    other_end = width if layout == "CHW" else height
    if channels not in _USUAL_CHANNELS and other_end in _USUAL_CHANNELS:
        raise _misfit(camera, value, layout)
    frames = Frames(camera, mark, lead, [(height, width)] * count, flat)
    if channels == 4 and not keeps_fourth:
        frames.pixels, frames.fourth = flat[..., :3], flat[..., 3]
    return frames


def _misfit(camera: str, value: torch.Tensor, layout: str) -> ValueError:
    return ValueError(
        f"Camera {camera!r} is {value.dtype} of shape {tuple(value.shape)}, which does not fit "
        f"layout={layout!r}. {_FORMS}"
    )


def _flatten_bytes(camera: str, value: Any) -> tuple[tuple[int, ...], list[bytes]]:
    if isinstance(value[0], bytes):
        return (len(value),), list(value)
    steps = sorted(set(map(len, value)))
    if len(steps) > 1:
        raise ValueError(
            f"Camera {camera!r} has samples of {steps[0]} to {steps[-1]} frames; "
            "every sample in a batch needs the same number"
        )
    return (len(value), steps[0]), list(chain.from_iterable(value))


def _encoded_frames(frames: Frames, is_pad: Any) -> Frames:
    encoded = frames.encoded
    if tuple(np.shape(is_pad)) == frames.lead:
        padding = torch.as_tensor(is_pad).flatten().nonzero().flatten().tolist()
        blank = {index for index in padding if not encoded[index].strip(b"\0")}
        frames.blank = sorted(blank)
        stand_in = next((data for index, data in enumerate(encoded) if index not in blank), None)
        if stand_in is None:
            black = torch.zeros(len(blank), 1, 1, 3, dtype=torch.uint8, device="cpu")
            return replace(frames, sizes=[(1, 1)] * len(blank), pixels=black, encoded=[])
        for index in blank:
            encoded[index] = stand_in

    header = None
    for index, data in enumerate(encoded):
        try:
            header = read_header(data, header)
        except ValueError as error:
            reason = error if data.strip(b"\0") else f"{error}, and not marked as padding"
            raise frames.undecodable(index, reason) from None
        if len(header.tidy) < len(header.stored):  # DALI would refuse it
            encoded[index] = tidied(data, header)
        frames.sizes.append(header.size)
        frames.headers.append(header)
    return frames
