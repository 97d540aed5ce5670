"""The first step: which part of each original is scaled into a frame of the batch's one size.

`Regions` is (N, 4, 2): four pairs for each frame, each down and then across. The part of the
original at `corner`, of `extent` pixels, is resized to `scaled`, and laid at `offset` on a black
frame, which cuts off what does not fit.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.draws import draw_regions
from fastpipe.cameras.plan.settings import FrameSize, Settings
from fastpipe.formats.codecs.images import most_reduction
from fastpipe.support.fitting import fitted

Regions = NDArray[np.int64]
WIDEST_ASPECT = math.log(4 / 3)  # a resized crop's most distortion, as in torchvision


def fitted_regions(sizes: list[FrameSize], size: FrameSize, fit: str) -> Regions:
    """Whole frames, which meet `size` as `fit` says."""
    numbers = {stored: number for number, stored in enumerate(set(sizes))}
    regions = []
    for stored in numbers:
        scaled, kept, place = fitted(stored, size, fit)
        offset = place[0].start - kept[0].start, place[1].start - kept[1].start
        regions.append([(0, 0), stored, scaled, offset])
    return np.array(regions, np.int64)[[*map(numbers.__getitem__, sizes)]]


def resized_crops(
    frames: Frames, settings: Settings, crop: FrameSize, seed: int | None
) -> tuple[Regions, FrameSize]:
    """Regions as torchvision's `RandomResizedCrop` draws them, and the size that holds them.

    The first try that fits the frame is taken. If none does, or with no seed, it is the largest
    central region that a try could have given.
    """
    least, most = settings.resized_crop or (1.0, 1.0)
    stored = np.array(frames.sizes, np.int64)
    shapes = np.log(stored / crop) @ [-1, 1]  # how much wider than the crop each frame is
    largest = np.minimum(most, np.exp(np.minimum(0, WIDEST_ASPECT - np.abs(shapes))))
    extent = region_extent(stored, np.array(crop), largest, 0.5).round().clip(1, stored)
    corner = (stored - extent) // 2
    if seed is not None:
        area, aspect, place = draw_regions(frames, settings, seed)
        area = (least + area * (most - least)) * stored.prod(1) / math.prod(crop)
        wider = np.exp((aspect[..., None] - 0.5) * WIDEST_ASPECT * [-1, 1])
        tries = (np.sqrt(area)[..., None] * wider * crop).round()
        fits = ((tries > 0) & (tries <= stored)).all(2)
        found = fits.any(0)[:, None]
        extent = np.where(found, tries[fits.argmax(0), np.arange(len(stored))], extent)
        corner = np.where(found, np.floor(place * (stored - extent + 1)), corner)
    # In a large photograph, a region moves by a few pixels so that it can be decoded smaller.
    step = most_reduction(extent, np.array(crop))[:, None]
    corner, extent = corner // step * step, extent // step * step
    if not settings.rotate or seed is None:
        return _stacked(corner, extent, np.array(crop), np.array(0)), crop
    # A turned crop shows what lies around it, as far as its corners reach.
    margin = np.ceil((math.hypot(*crop) - np.array(crop)) / 2) + 1
    zoom = crop / extent
    reach = np.ceil(margin / zoom / step) * step
    first, end = np.maximum(corner - reach, 0), np.minimum(corner + extent + reach, stored)
    offset = margin - ((corner - first) * zoom).round()
    height, width = (crop + 2 * margin).astype(int).tolist()
    return _stacked(first, end - first, ((end - first) * zoom).round(), offset), (height, width)


def region_extent(
    frame: NDArray[np.number],
    result: NDArray[np.number],
    area: NDArray[np.float64],
    aspect: NDArray[np.float64] | float,
) -> NDArray[np.float64]:
    """The sides of regions that have `area` of a frame, and about the shape of `result`.

    As `aspect` runs from 0 to 1, the first side goes from its shortest to its longest.
    """
    # `stretch` is log(share of the frame's first side / share of its second). It is limited to
    # regions that fit in the frame, so that the area never has to shrink.
    even, limit = np.log(result / frame) @ [1, -1], -np.log(area)
    least, most = (np.clip(even + side * WIDEST_ASPECT, -limit, limit) for side in (-1, 1))
    stretch = least + aspect * (most - least)
    shares = np.exp((np.outer(stretch, [1, -1]) - limit[:, None]) / 2)
    return np.asarray(frame * shares, np.float64)


def _stacked(*pairs: NDArray[np.number]) -> Regions:
    return np.stack(np.broadcast_arrays(*pairs), 1).astype(np.int64)
