"""One batch as a picture, to see what the model sees."""

import math
import os
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastpipe.cameras.names import name_of, parse_cameras, select
from fastpipe.cameras.pipeline import MultiCameraPipeline, PerCamera, preview
from fastpipe.cameras.settings import Settings, SettingsTable
from fastpipe.device import leaves_with_paths
from fastpipe.loaders.wrappers.wrapper import Wrapper
from fastpipe.support.arguments import whole_number
from fastpipe.support.extras import require

Row = tuple[str, NDArray[np.uint8]]  # a label, and (samples, H, W, 3)
_GAP = 4
_LINE_HEIGHT = 16
_LEAST_TILE = 64  # smaller frames are magnified


def save_contact_sheet(
    source: Any,
    path: str | os.PathLike[str],
    cameras: str | int | Iterable[str | int] | None = None,
    *,
    mean: PerCamera[float | Sequence[float] | torch.Tensor] = None,
    std: PerCamera[float | Sequence[float] | torch.Tensor] = None,
    samples: int = 8,
    frames: int = 4,
) -> Path:
    """Write a PNG with a row for each camera and a column for each sample, and return its path.

    Args:
        source: a `MultiCameraPipeline`, whose next batch is shown without moving its position, or
            a batch that one has yielded.
        path: the file to write, ending in ".png".
        cameras: which to show; all by default.
        mean: for a batch, the pipeline's `mean`, to be undone. A pipeline knows its own.
        std: likewise.
        samples: the most samples shown.
        frames: the most frames shown of each window, evenly spaced, each in a row of its own.
    """
    target = Path(path).expanduser()
    if target.suffix.lower() != ".png":
        raise ValueError(f"a contact sheet is a PNG: end the path with .png; got {str(path)!r}")
    samples, frames = whole_number(samples, "samples", 1), whole_number(frames, "frames", 1)
    require("PIL.ImageDraw", extra="images", purpose="save_contact_sheet")

    while isinstance(source, Wrapper) and not isinstance(source, MultiCameraPipeline):
        source = source.loader
    if not isinstance(source, MultiCameraPipeline):
        batch, patterns, table = source, None, SettingsTable(mean=mean, std=std)
    elif mean is None and std is None:
        batch, patterns, table = preview(source)
    else:
        raise ValueError("a pipeline knows its own mean and std; give them only with a batch")

    images = {place: leaf for place, leaf in leaves_with_paths(batch) if _holds_images(leaf)}
    if not images:
        raise TypeError(
            "found no float (B, [T,] C, H, W) images: give save_contact_sheet a "
            f"MultiCameraPipeline or one of its batches; got {type(source).__name__}"
        )
    places = list(images) if patterns is None else select(patterns, list(images))
    settings = table.resolve([name_of(place) for place in places])
    rows: list[Row] = []
    for place in places if cameras is None else select(parse_cameras(cameras), places):
        rows += _rows(name_of(place), images[place][:samples], settings[name_of(place)], frames)
    target.parent.mkdir(parents=True, exist_ok=True)
    _draw(rows).save(target, format="PNG", optimize=True)
    return target


def _holds_images(leaf: Any) -> bool:
    is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() > 0
    return is_float and 4 <= leaf.ndim <= 6 and leaf.shape[-3] in (1, 3)


def _rows(name: str, images: torch.Tensor, settings: Settings, frames: int) -> list[Row]:
    values = np.moveaxis(images.detach().float().cpu().numpy(), -3, -1)
    levels = np.nan_to_num((values * settings.std + settings.mean) * 255).round().clip(0, 255)
    rgb = np.broadcast_to(levels.astype(np.uint8), (*levels.shape[:-1], 3))
    between = rgb.shape[1:-3]  # cameras in a stack, and time
    shown = [list(range(length)) for length in between]
    if between and frames < between[-1]:
        shown[-1] = np.linspace(between[-1] - 1, 0, frames).round().astype(int).tolist()[::-1]
    return [
        (f"{name} {list(index)}" if index else name, np.moveaxis(rgb, 0, -4)[index])
        for index in product(*shown)
    ]


def _draw(rows: list[Row]) -> Any:
    from PIL import Image, ImageDraw

    zoom = math.ceil(_LEAST_TILE / max(max(tiles.shape[1:3]) for _, tiles in rows))
    pitch = zoom * max(tiles.shape[2] for _, tiles in rows) + _GAP
    width = _GAP + pitch * max(len(tiles) for _, tiles in rows)
    height = _GAP + sum(_LINE_HEIGHT + zoom * tiles.shape[1] for _, tiles in rows)
    sheet = Image.new("RGB", (width, height), "white")
    pen, top = ImageDraw.Draw(sheet), 0
    for label, tiles in rows:
        # Pillow's built-in font has no more than ASCII.
        pen.text((_GAP, top + 2), label.encode("unicode_escape").decode(), fill="black")
        top += _LINE_HEIGHT
        for column, tile in enumerate(tiles.repeat(zoom, axis=1).repeat(zoom, axis=2)):
            sheet.paste(Image.fromarray(tile), (_GAP + column * pitch, top))
        top += zoom * tiles.shape[1]
    return sheet
