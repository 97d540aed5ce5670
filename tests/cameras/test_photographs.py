"""Frames of mixed sizes: `fit`, and resized crops from each original, as torchvision makes them."""

import io
import json
import math
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from fastpipe import MultiCameraPipeline, StoreError
from fastpipe.cameras.backends import resizing
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.regions import resized_crops
from fastpipe.cameras.plan.settings import Settings
from fastpipe.device.transfer import Transfer
from fastpipe.loaders.stage import Mark
from tests.cameras.pictures import draws_for, encode, gap, levels, pictures, run
from tests.cameras.test_geometry import coordinates

SIZES = [(38, 50), (50, 33), (20, 21), (24, 24), (30, 61), (61, 47)]
RECIPE = {"resized_crop": (0.08, 1), "crop": 24}


def photographs(format="JPEG"):
    """Noise, in which any shift shows."""
    noise = np.random.default_rng(0)
    return [
        encode(torch.from_numpy(noise.integers(0, 256, (*size, 3), np.uint8)), format)
        for size in SIZES
    ]


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def regions_for(sizes, crop=(24, 24), area=(0.08, 1), seed=0):
    frames = Frames("cam", Mark(0, 0, 0), (len(sizes),), list(sizes))
    return resized_crops(frames, Settings(resized_crop=area), crop, seed)[0]


def assert_within_a_level(result, images, backend):
    difference = (levels(result) - torch.from_numpy(np.stack(images))).abs()
    # DALI repeats the edge pixel where Pillow narrows its filter.
    assert (difference[:, 1:-1, 1:-1] if backend == "dali" else difference).max() < 1.01


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_the_training_recipe_is_within_a_level_of_pillows(backend, format):
    files, wanted = photographs(format) * 3, []
    flips = draws_for((len(files),), (0, 0), flip=True).flip
    for data, (corner, extent, *_), flip in zip(files, regions_for(SIZES * 3), flips, strict=True):
        image = opened(data).crop((*corner[::-1], *(corner + extent)[::-1]))
        image = image.resize((24, 24), Image.BILINEAR)
        wanted.append(ImageOps.mirror(image) if flip else image)
    result = run({"cam": files}, backend=backend, flip=True, **RECIPE)["cam"]
    assert_within_a_level(result, wanted, backend)


def test_the_evaluation_recipe_is_within_a_level_of_pillows(backend):
    files, wanted = photographs(), []
    for image in map(opened, files):
        width, height = (int(24 * side / min(image.size)) for side in image.size)
        left, top = round((width - 20) / 2), round((height - 20) / 2)
        scaled = image.resize((width, height), Image.BILINEAR)
        wanted.append(scaled.crop((left, top, left + 20, top + 20)))
    result = run({"cam": files}, backend=backend, resize=24, fit="cover", crop=20, train=False)
    assert_within_a_level(result["cam"], wanted, "no edge of the frame is seen")


@pytest.mark.parametrize(
    "form", [encode, lambda x: x, lambda x: x.movedim(-1, 1).contiguous() / 255]
)
def test_contain_pads_with_black(backend, form):
    frames = pictures(3, size=(12, 20))
    wanted = [ImageOps.pad(Image.fromarray(x), (30, 25), Image.BILINEAR) for x in frames.numpy()]
    result = run({"cam": form(frames)}, backend=backend, resize=(25, 30), fit="contain")["cam"]
    assert_within_a_level(result, wanted, "enlarging has the same edges")
    assert not result[:, :, :3].any()


def test_a_camera_is_resized_beside_one_that_has_that_size_already(backend):
    batch = {"small": encode(pictures(2, size=(16, 16))), "cam": encode(pictures(2))}
    result = run(batch, "*", backend=backend, resize={"cam": 16})
    assert gap(levels(result["small"]), pictures(2, size=(16, 16))) < 1e-3
    wanted = [opened(data).resize((16, 16), Image.BILINEAR) for data in batch["cam"]]
    assert_within_a_level(result["cam"], wanted, backend)


def by_rejection(height, width, draws):
    """Ten tries at an area and an aspect, and then the largest central region."""
    for _ in range(10):
        area, aspect = height * width * draws.uniform(0.08, 1), (4 / 3) ** draws.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if rows <= height and columns <= width:
            return draws.randint(0, height - rows), draws.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (100, 600)])
def test_regions_are_distributed_as_torchvisions(size):
    draws, count = random.Random(0), 5000
    wanted = np.array([by_rejection(*size, draws) for _ in range(count)])
    found = regions_for([size] * count, (224, 224))[:, :2].reshape(-1, 4)
    for measure in (*np.eye(4), [0, 0, 1, 1], [0, 0, 1, -1]):
        ours, theirs = np.sort(found @ measure), np.sort(wanted @ measure)
        ranks = [np.searchsorted(each, ours, "right") / count for each in (ours, theirs)]
        assert np.abs(ranks[0] - ranks[1]).max() < 0.04  # Kolmogorov and Smirnov's test, at 0.1%


def test_regions_are_those_of_the_first_release_that_drew_them():
    # A resumed run repeats these. Never update them.
    assert regions_for(SIZES[:3])[:, :2].reshape(-1, 4).tolist() == [
        [14, 17, 20, 22],
        [16, 0, 24, 32],
        [3, 2, 14, 19],
    ]


def test_evaluation_is_stretched_no_more_than_training():
    found = regions_for([(30, 40), (30, 90), (1, 1)], seed=None)[:, :2].reshape(-1, 4)
    assert found.tolist() == [[0, 0, 30, 40], [0, 25, 30, 40], [0, 0, 1, 1]]


def test_a_large_photograph_is_decoded_smaller_and_not_shifted():
    frames = pictures(6, size=(301, 403))
    files = encode(frames, "JPEG", quality=95)
    assert not (regions_for([(301, 403)] * 6)[:, :2] % 2).any()
    whole = torch.from_numpy(np.stack([opened(data) for data in files]))
    reduced, exact = (levels(run({"cam": x}, **RECIPE)["cam"]) for x in (files, whole))
    assert 0 < (reduced - exact).abs().mean() < 1 and gap(reduced, exact) < 12


def test_a_turned_region_shows_what_lies_around_it(backend):
    frames, arguments = coordinates(32), {"resized_crop": (0.1, 0.2), "crop": 16}
    upright = levels(run({"cam": frames}, **arguments)["cam"])
    turned = levels(run({"cam": frames}, backend=backend, rotate=(45, 45), **arguments)["cam"])
    centres = [each[:, 7:9, 7:9].mean((1, 2)) for each in (upright, turned)]
    assert gap(*centres) < 4  # a pixel
    is_inner = ((centres[0][:, :2] / 4 - torch.tensor([30, 20])).abs() < torch.tensor([12, 3])).all(
        1
    )
    assert is_inner.any() and turned[is_inner][..., 2].min() > 254.9 > turned[..., 2].min()


@pytest.mark.parametrize(
    "geometry",
    [
        {**RECIPE, "flip": True, "rot90": True},
        {**RECIPE, "rotate": 40},
        {"resize": 30, "fit": "cover", "padding": 3},
        {"resize": 60, "fit": "contain", "rotate": 20},
    ],
)
def test_a_follower_shows_the_same_points_as_a_camera_of_mixed_sizes(backend, geometry):
    points = coordinates(4, size=(60, 60))
    sizes = [(60, 60), (90, 60), (60, 120), (45, 75)]
    files = [
        encode(torch.from_numpy(np.array(Image.fromarray(x).resize(size, Image.BILINEAR))))
        for x, size in zip(points.numpy(), sizes, strict=True)
    ]
    result = run({"cam": files, "map": points}, backend=backend, follow={"map": "cam"}, **geometry)
    seen, followed = levels(result["cam"]), result["map"]
    assert (seen - followed)[seen[..., 2] > 254.9].abs().max() < 4.1  # a pixel
    assert not followed[seen[..., 2] == 0].any()


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_every_way_to_resize_gives_the_same(channels, is_planar, monkeypatch):
    def axis(stored, length):
        corner, scaled = draws.randrange(stored), draws.randint(1, 14)
        return (
            corner,
            draws.randint(1, stored - corner),
            scaled,
            draws.randrange(1 - scaled, length),
        )

    draws, noise = random.Random(channels), torch.Generator().manual_seed(0)
    frames = torch.randint(256, (2, 23, 40, channels), generator=noise).byte()
    frames = frames.movedim(3, 1).contiguous().movedim(1, 3) if is_planar else frames
    for _ in range(30):
        regions = np.array([[axis(23, 7), axis(40, 9)] for _ in frames]).swapaxes(1, 2).copy()
        arguments = regions, (7, 9), Transfer(torch.device("cpu"))
        wanted = resizing.resize_by_products(frames, torch.from_numpy(regions).float(), (7, 9))
        assert gap(resizing.resize(frames.float(), *arguments), wanted) < 0.01
        assert gap(resizing.resize(frames, *arguments), wanted) < (0.6 if resizing.kernel else 1.1)
        with monkeypatch.context() as patched:
            patched.setattr(resizing, "kernel", None)
            assert gap(resizing.resize(frames, *arguments), wanted) < 1.1


def test_a_state_from_before_regions_were_cut_from_originals_keeps_its_draws():
    def pipeline(**arguments):
        return MultiCameraPipeline([pictures(4)], 0, seed=0, device="cpu", **RECIPE | arguments)

    state, first, second = pipeline().state_dict(), pipeline(), pipeline()
    state["augmentation"][0]["version"] = 1
    first.load_state_dict(state)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    (resumed,), (as_before,), (today,) = second, pipeline(resize=(24, 32)), pipeline()
    assert torch.equal(resumed, as_before) and not torch.equal(resumed, today)
    with pytest.raises(ValueError, match="fit was None and is 'cover'"):
        pipeline(resize=9, fit="cover").load_state_dict(pipeline(resize=9).state_dict())


KINDS = {
    "TIFF": ["RGB", "L", "P", "CMYK", "RGBA", "1"],
    "BMP": ["RGB", "P"],
    "WEBP": ["RGB", "RGBA"],
    "GIF": ["P", "L"],
    "JPEG": ["CMYK", "RGB"],
    "PNG": ["LA"],
}


def saved(format, mode):
    image = Image.fromarray(pictures(1)[0].numpy()).convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def test_one_batch_may_hold_whatever_pillow_reads(backend):
    files = [saved(format, mode) for format, modes in KINDS.items() for mode in modes]
    wanted = torch.from_numpy(np.stack([opened(data) for data in files]))
    assert gap(levels(run({"cam": files}, backend=backend)["cam"]), wanted) < 1e-3


@pytest.mark.parametrize("format", KINDS)
def test_a_file_of_any_format_that_is_cut_short_is_named(backend, format):
    whole = saved(format, KINDS[format][0])
    with pytest.raises(StoreError, match="'cam', sample 1"):
        run({"cam": [whole, whole[: len(whole) * 9 // 10]]}, backend=backend, **RECIPE)


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("count", [2, 4, 7])
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x / 255], ids=["levels", "fractions"])
def test_any_number_of_channels_is_treated_like_so_many_grey_frames(backend, layout, count, form):
    bands = form(torch.cat([pictures(3, seed=seed) for seed in range(3)], -1)[..., :count])
    mean, geometry = torch.arange(count) / 10, {**RECIPE, "flip": True, "rotate": 30}
    stored = bands if layout == "HWC" else bands.movedim(-1, 1).contiguous()
    told = {"layout": layout, "channels": 4 if count == 4 else None, "mean": mean}
    result = run({"cam": stored}, backend=backend, **told, **geometry)["cam"]
    wanted = torch.cat([run({"cam": band}, **geometry)["cam"] for band in bands.unbind(-1)], 1)
    assert gap(levels(result + mean[:, None, None]), levels(wanted)) < (
        8 if backend == "dali" else 0.01
    )
