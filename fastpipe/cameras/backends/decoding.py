"""JPEG and PNG decoding on the host, for the torch backend."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.backends.resizing import resize
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.settings import FrameSize
from fastpipe.errors import StoreError
from fastpipe.formats.codecs.images import decode_image

# Leave the antialiasing filter enough pixels to give nearly what a full decode would.
_LEAST_OVERSAMPLING = 1.5


def decode_into(frames: Frames, indices: range, decoded: NDArray[np.uint8]) -> None:
    """Decode and resize these frames into `decoded`, which is (len(indices), H, W, 3)."""
    size = decoded.shape[1], decoded.shape[2]
    for index, place in zip(indices, decoded, strict=True):
        data, stored = frames.encoded[index], frames.sizes[index]
        try:
            if stored == size:
                decode_image(data, into=place)
            else:
                image = decode_image(data, _reduction(stored, size))
                place[...] = resize(torch.from_numpy(image)[None], size).numpy()[0]
        except StoreError as error:
            raise frames.undecodable(index, error) from error


def _reduction(stored: FrameSize, wanted: FrameSize) -> int:
    """By how much JPEG decoding may shrink the image, which saves most of the inverse DCT."""
    room = min(stored[0] / wanted[0], stored[1] / wanted[1]) / _LEAST_OVERSAMPLING
    # The factor must divide both sides, or the picture would be stretched.
    return max(f for f in (1, 2, 4, 8) if f <= max(1, room) and math.gcd(*stored) % f == 0)
