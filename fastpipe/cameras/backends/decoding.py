"""JPEG and PNG decoding on the host, for the torch backend."""

import io
import math
import re
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.backends.resizing import resize
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.settings import FrameSize
from fastpipe.formats.codecs.image_headers import JPEG_MAGIC, skips_a_restart
from fastpipe.support.extras import require

# Leave the antialiasing filter enough pixels to give nearly what a full decode would.
_LEAST_OVERSAMPLING = 1.5
# libjpeg's warnings that mean lost pixels. Cameras often write extraneous bytes, which do no harm.
_DAMAGE = re.compile(r"Premature end|Corrupt JPEG data: (?!\d+ extraneous)")


def decode_into(frames: Frames, indices: range, decoded: NDArray[np.uint8]) -> None:
    """Decode and resize these frames into `decoded`, which is (len(indices), H, W, 3)."""
    size = decoded.shape[1], decoded.shape[2]
    for index, place in zip(indices, decoded, strict=True):
        data, stored = frames.encoded[index], frames.sizes[index]
        try:
            if stored == size:
                _decode(data, stored, 1, place)
            else:
                image = _decode(data, stored, _reduction(stored, size), None)
                place[...] = resize(torch.from_numpy(image)[None], size).numpy()[0]
        except (ValueError, OSError, SyntaxError) as error:  # Pillow raises all three
            raise frames.undecodable(index, error) from error


def _reduction(stored: FrameSize, wanted: FrameSize) -> int:
    """By how much JPEG decoding may shrink the image, which saves most of the inverse DCT."""
    room = min(stored[0] / wanted[0], stored[1] / wanted[1]) / _LEAST_OVERSAMPLING
    # The factor must divide both sides, or the picture would be stretched.
    return max(f for f in (1, 2, 4, 8) if f <= max(1, room) and math.gcd(*stored) % f == 0)


def _decode(
    data: bytes, stored: FrameSize, reduction: int, into: NDArray[np.uint8] | None
) -> NDArray[np.uint8]:
    height, width = stored[0] // reduction, stored[1] // reduction
    if data.startswith(JPEG_MAGIC) and (simplejpeg := _simplejpeg()) is not None:
        try:
            image: NDArray[np.uint8] = simplejpeg.decode_jpeg(
                data, min_height=height, min_width=width, buffer=into
            )
            return image
        except ValueError as error:
            if _DAMAGE.match(str(error)) or skips_a_restart(data):
                raise
            # Otherwise the file is merely unusual, or Pillow will refuse it too.
    pillow = require("PIL.Image", extra="images", purpose="Decoding camera frames")
    with pillow.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as opened:
        opened.draft("RGB", (width, height))
        image = np.array(opened.convert("RGB"))
    if into is not None:
        into[...] = image
    return image


@cache
def _simplejpeg() -> Any:
    try:
        import simplejpeg
    except ImportError:
        return None
    return simplejpeg
