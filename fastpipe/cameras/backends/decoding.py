"""Decoding on the host, through the package's one decoder."""

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.backends.resizing import resize_into
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.regions import Regions
from fastpipe.errors import StoreError
from fastpipe.formats.codecs.images import decode_image, most_reduction


def decode_into(
    frames: Frames, regions: Regions | None, indices: range, decoded: NDArray[np.uint8]
) -> None:
    """Decode and resize these frames into `decoded`, which is (len(indices), H, W, 3)."""
    if regions is None:
        for index, place in zip(indices, decoded, strict=True):
            decode(frames, index, into=place)
        return
    regions = regions[indices.start : indices.stop, None].copy()
    # A region must begin and end at whole pixels of the smaller image, or it would be shifted.
    divisors = np.gcd.reduce(regions[:, 0, :2], axis=(1, 2))
    reductions = np.gcd(most_reduction(regions[:, 0, 1], regions[:, 0, 2]), divisors).tolist()
    for index, reduction, region, place in zip(
        indices, reductions, regions, decoded[:, None], strict=True
    ):
        image = decode(frames, index, reduction)
        if image.shape[:2] != frames.sizes[index]:  # only a JPEG is reduced
            region[:, :2] //= reduction
        # `image[None]` has a stride of 0, with which torch takes a slower path.
        resize_into(image.reshape(1, *image.shape), region, place)


def decode(
    frames: Frames, index: int, reduction: int = 1, into: NDArray[np.uint8] | None = None
) -> NDArray[np.uint8]:
    try:
        return decode_image(frames.encoded[index], reduction, into, frames.headers[index])
    except StoreError as error:
        raise frames.undecodable(index, error) from error
