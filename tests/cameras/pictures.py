"""Test frames, and what Pillow makes of them."""

import io

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from fastpipe import MultiCameraPipeline
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.draws import draw
from fastpipe.cameras.plan.settings import SettingsTable
from fastpipe.loaders.stage import Mark


def pictures(*lead, size=(24, 32), seed=0, levels=(0, 255)):
    """Smooth colour fields, all different, as uint8 (*lead, H, W, 3)."""
    random = np.random.default_rng(seed)
    coarse = random.integers(*levels, (int(np.prod(lead)), 5, 6, 3), np.uint8, endpoint=True)
    images = [np.array(Image.fromarray(each).resize(size[::-1], Image.BILINEAR)) for each in coarse]
    return torch.from_numpy(np.stack(images).reshape(*lead, *size, 3))


def encode(frames, format="PNG", **options):
    """Nested lists of bytes, in the shape of the frames' leading axes."""
    if frames.ndim > 3:
        return [encode(each, format, **options) for each in frames]
    file = io.BytesIO()
    Image.fromarray(frames.numpy()).save(file, format, **options)
    return file.getvalue()


def padded_rows(encoded):
    strings = np.array(encoded)
    strings = strings.astype(f"S{strings.itemsize + 5}")
    return torch.from_numpy(strings.view(np.uint8).reshape(*strings.shape, -1))


def run(batch, cameras="cam", **arguments):
    """One batch through the pipeline."""
    (result,) = MultiCameraPipeline([batch], cameras, **{"device": "cpu", "seed": 0, **arguments})
    return result


def levels(images):
    """A result without mean and std, as (..., H, W, C) from 0 to 255."""
    return images.float().movedim(-3, -1) * 255


def gap(first, second):
    assert first.shape == second.shape
    return float((first.double() - second.double()).abs().max())


def draws_for(lead, slack, camera="cam", mark=(0, 0, 0), seed=0, **arguments):
    settings = SettingsTable(**arguments).resolve([camera])[camera]
    frames = Frames(camera, Mark(*mark), lead, [(0, 0)] * int(np.prod(lead)))
    return draw(frames, settings, slack, seed)


def by_pillow(images, *, resize=None, padding=0, crop, **arguments):
    """The augmentation of a pipeline's first batch, one Pillow image at a time."""
    height, width = resize or images[0].size[::-1]
    slack = height + 2 * padding - crop[0], width + 2 * padding - crop[1]
    draws = draws_for((len(images),), slack, **arguments)
    results = []
    for image, (top, left), flip, *factors, _ in zip(images, *draws, strict=True):
        image = ImageOps.expand(image.resize((width, height), Image.BILINEAR), padding)
        image = image.crop((left, top, left + crop[1], top + crop[0]))
        if flip:
            image = ImageOps.mirror(image)
        enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        for enhancer, factor in zip(enhancers, factors, strict=True):
            image = enhancer(image).enhance(factor)
        results.append(np.array(image))
    return torch.from_numpy(np.stack(results))
