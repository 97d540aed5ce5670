"""A few samples as a picture: the data as it is stored, or as the model sees it."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset

from fastpipe.batches.nested import leaves_with_paths
from fastpipe.batches.tensors import as_tensor
from fastpipe.cameras.backends.decoding import decode_into
from fastpipe.cameras.input.layouts import (
    as_tensor_or_bytes,
    holds_bytes,
    infer_layout,
    read_frames,
)
from fastpipe.cameras.input.names import mask_path, name_of, parse_cameras, select
from fastpipe.cameras.pipeline import MultiCameraPipeline, PerCamera, preview
from fastpipe.cameras.plan.regions import fitted_regions
from fastpipe.cameras.plan.settings import Settings, SettingsTable
from fastpipe.errors import StoreError
from fastpipe.formats.codecs.image_headers import JPEG_MAGIC, PNG_MAGIC
from fastpipe.formats.codecs.images import read_header
from fastpipe.loaders.stage import Mark, Stage
from fastpipe.loaders.wrappers.wrapper import Wrapper, layers_of
from fastpipe.support.arguments import whole_number
from fastpipe.support.extras import require

SheetRows = dict[str, list[NDArray[np.uint8]]]  # by label, an (H, W, 3) tile for each sample
Leaves = dict[tuple[Any, ...], Any]
_GAP = 4
_LINE_HEIGHT = 16
_LEAST_TILE = 64  # smaller frames are magnified
_LEAST_SIDE = 8  # of what is taken for a frame without being named


def save_contact_sheet(
    source: Any,
    path: str | os.PathLike[str],
    cameras: str | int | Iterable[str | int] | None = None,
    *,
    mean: PerCamera[float | Sequence[float] | torch.Tensor] = None,
    std: PerCamera[float | Sequence[float] | torch.Tensor] = None,
    layout: PerCamera[str] = "auto",
    samples: int = 8,
    frames: int = 4,
) -> Path:
    """Write a PNG with a row for each camera and a column for each sample.

    Args:
        source: a dataset, of which evenly spaced samples are shown; a loader or a
            `MultiCameraPipeline`, whose next batch is shown without moving its position; or a
            batch, raw or not. A list or a tuple is a batch.
        path: the file to write, ending in ".png".
        cameras: which to show. By default a pipeline's cameras, or all that looks like images.
        mean: for a normalised batch, its `mean`, to be undone. A pipeline knows its own.
        std: likewise.
        layout: the axes of one frame, where its shape does not settle them.
        samples: the most samples shown.
        frames: the most frames shown of each window, evenly spaced, each in a row of its own.
    """
    target = Path(path).expanduser()
    if target.suffix.lower() != ".png":
        raise ValueError(f"a contact sheet is a PNG: end the path with .png; got {str(path)!r}")
    samples, frames = whole_number(samples, "samples", 1), whole_number(frames, "frames", 1)
    require("PIL.ImageDraw", extra="images", purpose="save_contact_sheet")

    pipeline = next((it for it in layers_of(source) if isinstance(it, MultiCameraPipeline)), None)
    known: dict[Any, Settings] = {}
    if pipeline is None:
        batches = _batches_of(source, samples)
    elif mean is None and std is None:
        batch, known = preview(pipeline)
        batches = [dict(leaves_with_paths(batch))]
    else:
        raise ValueError("a pipeline knows its own mean and std; give them only with a batch")

    if cameras is not None:
        places = select(parse_cameras(cameras), list(batches[0]))
    elif not (places := list(known) or [p for p, x in batches[0].items() if _holds_images(x)]):
        raise TypeError(
            f"found no images in this {type(source).__name__}: give save_contact_sheet a dataset, "
            "a loader or a batch that holds some. Name cameras= for grey frames that are not uint8."
        )
    given = SettingsTable(mean=mean, std=std, layout=layout).resolve([*map(name_of, places)])
    rows: SheetRows = {}
    for place, batch in product(places, batches):
        name, settings = name_of(place), given[name_of(place)]
        if place in known:
            settings = Settings(mean=known[place].mean, std=known[place].std, layout="CHW")
        mask = batch.get(mask_path(place) or (None,))
        values = _channels_last(name, batch[place], settings.layout, mask)[:samples]
        _add_tiles(rows, name, _as_levels(values, settings), frames)
    target.parent.mkdir(parents=True, exist_ok=True)
    _draw(rows).save(target, format="PNG", optimize=True)
    return target


def _batches_of(source: Any, count: int) -> list[Leaves]:
    """A dataset gives a batch for each sample, so that its images need not have one size."""
    if isinstance(source, IterableDataset):
        batches = [_batch_of_one(sample) for sample in islice(source, count)]
    elif isinstance(source, Mapping | list | tuple | torch.Tensor | np.ndarray | str | bytes):
        batches = [dict(leaves_with_paths(source))]
    elif not isinstance(source, Stage | DataLoader) and hasattr(source, "__getitem__"):
        numbers = np.linspace(0, len(source) - 1, min(count, len(source))).round().astype(int)
        batches = [_batch_of_one(source[number]) for number in numbers.tolist()]
    elif isinstance(source, Iterable):
        loader: Any = Wrapper(source)
        with loader.keeping_position(), closing(iter(loader)) as upcoming:
            batches = [dict(leaves_with_paths(batch)) for batch in islice(upcoming, 1)]
    else:
        batches = [dict(leaves_with_paths(source))]
    if not batches:
        raise ValueError(f"this {type(source).__name__} gave no batch to show")
    return batches


def _batch_of_one(sample: Any) -> Leaves:
    from PIL import Image

    batch = {}
    for place, value in leaves_with_paths(sample):
        if isinstance(value, Image.Image):
            value = np.array(value if value.mode[0] in "IF" else value.convert("RGB"))
        batch[place] = value[None] if isinstance(value, torch.Tensor | np.ndarray) else [value]
    return batch


def _holds_images(leaf: Any) -> bool:
    """Whether it looks like frames. A window of states, (B, T, values), must not."""
    leaf = as_tensor(leaf)
    if not isinstance(leaf, torch.Tensor):
        listed = leaf.tolist() if isinstance(leaf, np.ndarray) else leaf
        return holds_bytes(listed) and any(map(_is_image, np.ravel(np.array(listed, object))))
    if leaf.ndim < 2 or not leaf.numel():
        return False
    rows = leaf.dtype == torch.uint8 and leaf.ndim < 4
    if rows and _starts_an_image(map(bytes, leaf[..., :8].flatten(0, -2).tolist())):
        return True
    if leaf.ndim >= 4 and leaf.is_floating_point() and leaf.shape[-3] in (1, 3):
        return True
    has_channels = leaf.ndim >= 4 and leaf.shape[-1] in (1, 3, 4)
    sides = leaf.shape[-3:-1] if has_channels else leaf.shape[-2:]
    return leaf.ndim >= 4 - rows and min(sides) >= _LEAST_SIDE


def _is_image(data: bytes) -> bool:
    """A damaged JPEG or PNG counts, so that its fault is named."""
    with suppress(StoreError):
        return _starts_an_image([data]) or bool(read_header(data))
    return False


def _starts_an_image(strings: Iterable[Any]) -> bool:
    return any(bytes(string[:8]).startswith((JPEG_MAGIC, PNG_MAGIC)) for string in strings)


def _channels_last(name: str, value: Any, layout: str, is_pad: Any) -> NDArray[Any]:
    """(B, ..., H, W, 1 or 3), in uint8 or float32."""
    value = as_tensor_or_bytes(name, value)
    if isinstance(value, torch.Tensor):
        value = value.cpu() if value.dtype == torch.uint8 else value.cpu().float()
        as_from_a_pipeline = value.is_floating_point() and value.ndim >= 4
        if layout == "auto" and as_from_a_pipeline and value.shape[-3] in (1, 3):
            layout = "CHW"
        if value.ndim == 6:  # cameras in a stack, and time
            inner = _channels_last(name, value.flatten(0, 1), layout, None)
            return inner.reshape(*value.shape[:2], *inner.shape[1:])
    layout = infer_layout(name, value, is_pad) if layout == "auto" else layout
    found = read_frames(name, value, layout, Mark(0, 0, 0), is_pad)
    if found.pixels is None:
        regions = fitted_regions(found.sizes, found.sizes[0], "contain")
        pixels = np.empty((len(found.sizes), *found.sizes[0], 3), np.uint8)
        decode_into(found, regions, range(len(pixels)), pixels)
        pixels[found.blank] = 0
    else:
        pixels = found.pixels.numpy()[..., : 1 if found.channels == 2 else 3]
    return pixels.reshape(*found.lead, *pixels.shape[1:])


def _as_levels(values: NDArray[Any], settings: Settings) -> NDArray[np.uint8]:
    """Values on an unknown scale, such as depths, are stretched from black to white."""
    if values.dtype != np.uint8:
        shown = values.shape[-1]  # of many channels, the first are shown
        values = values * settings.std[:shown] + settings.mean[:shown]
        values = np.nan_to_num(values, posinf=0, neginf=0)
        is_known = (settings.mean, settings.std) != (Settings.mean, Settings.std)
        least, most = (0, 1) if is_known else (min(0, values.min()), max(1, values.max()))
        values = ((values - least) * (255 / (most - least))).round().clip(0, 255)
    return np.broadcast_to(values.astype(np.uint8), (*values.shape[:-1], 3))


def _add_tiles(rows: SheetRows, name: str, rgb: NDArray[np.uint8], frames: int) -> None:
    for index in _shown(rgb.shape[1:-3], frames):
        label = f"{name} {list(index)}" if index else name
        rows.setdefault(label, []).extend(np.moveaxis(rgb, 0, -4)[index])


def _shown(between: tuple[int, ...], frames: int) -> Iterator[tuple[int, ...]]:
    """Every camera of a stack, and evenly spaced times that end with the last."""
    shown = [list(range(length)) for length in between]
    if between and frames < between[-1]:
        shown[-1] = np.linspace(between[-1] - 1, 0, frames).round().astype(int).tolist()[::-1]
    return product(*shown)


def _draw(rows: SheetRows) -> Any:
    from PIL import Image, ImageDraw

    heights, widths = np.array(
        [np.max([tile.shape[:2] for tile in tiles], axis=0) for tiles in rows.values()]
    ).T.tolist()
    zoom = math.ceil(_LEAST_TILE / max(*heights, *widths))
    pitch = zoom * max(widths) + _GAP
    width = _GAP + pitch * max(map(len, rows.values()))
    sheet = Image.new(
        "RGB", (width, _GAP + _LINE_HEIGHT * len(rows) + zoom * sum(heights)), "white"
    )
    pen, top = ImageDraw.Draw(sheet), 0
    for (label, tiles), height in zip(rows.items(), heights, strict=True):
        # Pillow's built-in font has no more than ASCII.
        pen.text((_GAP, top + 2), label.encode("unicode_escape").decode(), fill="black")
        top += _LINE_HEIGHT
        for column, tile in enumerate(tiles):
            magnified = tile.repeat(zoom, axis=0).repeat(zoom, axis=1)
            sheet.paste(Image.fromarray(magnified), (_GAP + column * pitch, top))
        top += zoom * height
    return sheet
