"""Vertical flips, rotations, resized crops, and the maps that follow a camera through them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastpipe import MultiCameraPipeline
from fastpipe.cameras.input.frames import Frames
from fastpipe.cameras.plan.draws import draw_pose
from fastpipe.cameras.plan.settings import SettingsTable
from fastpipe.loaders.stage import Mark
from tests.cameras.pictures import encode, gap, levels, pictures, run

STATE = Path(__file__).parent / "fixtures" / "state_v1_poses.json"
ALL = {"flip": True, "vflip": True, "rot90": True, "rotate": 40, "resized_crop": (0.3, 0.9)}


def poses(count, **arguments):
    settings = SettingsTable(**arguments).resolve(["cam"])["cam"]
    return draw_pose(Frames("cam", Mark(0, 0, 0), (count,), [(0, 0)] * count), settings, 0)


def coordinates(*lead, size=(40, 60)):
    """Frames whose red is four times x and whose green is four times y, at each pixel's centre."""
    y, x = torch.meshgrid(*(4 * torch.arange(length) + 2 for length in size), indexing="ij")
    return torch.stack([x, y, 0 * x + 255], -1).byte().expand(*lead, -1, -1, -1)


def test_flips_and_quarter_turns_move_pixels_exactly_and_keep_the_released_draws(backend):
    frames, released = pictures(32), {"padding": 2, "crop": 20, "flip": True, "jitter": 0.3}
    before = run({"cam": frames}, **released)["cam"]
    after = run({"cam": frames}, backend=backend, vflip=True, rot90=True, **released)["cam"]
    pose = poses(32, vflip=True, rot90=True)
    wanted = [
        (image.flip(1) if vflip else image).rot90(int(turns), (1, 2))
        for image, vflip, turns in zip(before, pose.vflip, pose.quarter_turns, strict=True)
    ]
    assert len({*zip(pose.vflip, pose.quarter_turns, strict=True)}) == 8
    assert gap(levels(after), levels(torch.stack(wanted))) < 0.01


@pytest.mark.parametrize("form", [lambda x: x, encode])
def test_rotation_is_within_a_level_of_pillows_and_its_corners_are_black(backend, form):
    frames = pictures(16)
    result = levels(run({"cam": form(frames)}, backend=backend, rotate=60)["cam"])
    angles = np.degrees(poses(16, rotate=60).angle)
    for found, frame, angle in zip(result, frames.numpy(), angles, strict=True):
        wanted = np.array(Image.fromarray(frame).rotate(angle, Image.BILINEAR))
        # At the frame's edge Pillow cuts where we blend.
        inside = np.array(Image.new("F", (30, 22), 1).crop((-1, -1, 31, 23)).rotate(angle)) > 0
        assert np.abs(found.numpy() - wanted)[inside].max() < 1.01
        assert abs(angle) < 15 or found[0, 0].max() == 0


def test_a_resized_crop_is_within_a_level_of_pillows_and_has_no_dark_edge(backend):
    frames, arguments = pictures(16, size=(40, 60)), {"resized_crop": (0.1, 0.3), "crop": 36}
    arguments["resize"] = (40, 60)
    result = levels(run({"cam": frames}, backend=backend, **arguments)["cam"])
    for found, frame, box in zip(result, frames.numpy(), boxes(16, **arguments), strict=True):
        wanted = Image.fromarray(frame).resize(
            (36, 36), Image.BILINEAR, tuple(box.clip(0, [60, 40] * 2))
        )
        assert np.abs(found.numpy() - np.array(wanted)).max() < 1.1


def boxes(count, **arguments):
    """Each region's left, top, right and bottom, from two pixels well inside of the result."""
    seen = levels(run({"cam": coordinates(count)}, **arguments)["cam"]).numpy()[..., :2] / 4
    step = (seen[:, -5, -5] - seen[:, 4, 4]) / (np.array(seen.shape[2:0:-1]) - 9)
    return np.hstack([seen[:, 4, 4] - 4.5 * step, seen[:, -5, -5] + 4.5 * step])


def test_regions_have_the_areas_asked_for_and_lie_anywhere_in_the_frame():
    box = boxes(1000, resize=(40, 60), resized_crop=(0.1, 0.5), crop=24)
    width, height = (box[:, 2:] - box[:, :2]).T
    assert np.quantile(width * height / 2400, [0, 0.5, 1]) == pytest.approx(
        [0.1, 0.3, 0.5], abs=0.02
    )
    assert np.quantile(width / height, [0, 0.5, 1]) == pytest.approx([0.75, 1, 4 / 3], abs=0.03)
    assert [*box.min(0)[:2], *box.max(0)[2:]] == pytest.approx([0, 0, 60, 40], abs=0.3)


def test_a_much_smaller_result_is_antialiased(backend):
    stripes = (torch.arange(120) % 2 * 255).byte().expand(8, 120, 120)
    arguments = {"resize": 120, "resized_crop": (0.5, 0.9), "crop": 8}
    result = run({"cam": stripes}, backend=backend, **arguments)["cam"]
    assert (result - 0.5).abs().max() < 0.05


def test_evaluation_shows_the_largest_central_region_upright(backend):
    frames = pictures(2, size=(32, 32))
    arguments = {**ALL, "resized_crop": (0.1, 0.25), "crop": 16, "train": False}
    result = run({"cam": frames}, backend=backend, **arguments)["cam"]
    assert gap(levels(result), frames[:, 8:24, 8:24]) < 0.01


@pytest.mark.parametrize("per_frame", [False, True])
def test_the_backends_agree_on_everything_at_once(dali, per_frame):
    batch = {"raw": pictures(6, 2), "png": encode(pictures(6, 3)), "grey": pictures(6)[..., 0]}
    arguments = {**ALL, "crop": 20, "padding": 2, "jitter": 0.3, "per_frame": per_frame}
    ours, theirs = (run(batch, "*", backend=name, **arguments) for name in ("torch", "dali"))
    for camera in batch:
        assert gap(levels(ours[camera]), levels(theirs[camera])) < 0.05, camera


def test_poses_are_even_and_independent():
    pose = poses(20_000, **ALL | {"vflip": 0.25, "rotate": (10, 30)})
    assert pose.vflip.mean() == pytest.approx(0.25, abs=0.01)
    assert np.bincount(pose.quarter_turns) / 20_000 == pytest.approx([0.25] * 4, abs=0.01)
    assert np.quantile(np.degrees(pose.angle), [0, 0.5, 1]) == pytest.approx([10, 20, 30], abs=0.3)
    assert np.abs(np.corrcoef(np.vstack([*pose[:-1], pose.place.T])) - np.eye(7)).max() < 0.03


def posed(**arguments):
    batches = [{"cam": pictures(4, 2, seed=number)} for number in range(3)]
    return MultiCameraPipeline(batches, "cam", crop=20, seed=3, device="cpu", **ALL | arguments)


def test_a_saved_state_resumes_to_the_same_poses_and_refuses_others():
    saved, loader = json.loads(STATE.read_text(encoding="utf-8")), posed()
    loader.load_state_dict(saved["state"])
    pixels = torch.cat([batch["cam"][:, 1, 0, 5, 7] for batch in loader])
    assert pixels.tolist() == pytest.approx(saved["pixels"], abs=1e-4)
    with pytest.raises(ValueError, match=r"rotate was \[-40.0, 40.0\] and is None"):
        posed(rotate=0).load_state_dict(saved["state"])


def cutting_originals():
    batches = [{"cam": coordinates(4)}] * 3
    return MultiCameraPipeline(batches, "cam", crop=16, resized_crop=(0.08, 1), device="cpu")


def test_a_saved_state_resumes_to_the_same_cuts_from_the_originals():
    saved = json.loads(STATE.with_name("state_v2.json").read_text(encoding="utf-8"))
    loader = cutting_originals()
    loader.load_state_dict(saved["state"])
    pixels = torch.cat([batch["cam"][:, :2, 5, 7].flatten() for batch in loader])
    assert pixels.tolist() == pytest.approx(saved["pixels"], abs=1.5 / 255)


@pytest.mark.parametrize("per_frame", [False, True])
@pytest.mark.parametrize("geometry", [{"padding": 5, "flip": True}, {"resize": (30, 44), **ALL}])
def test_a_follower_shows_the_same_points_as_its_camera(backend, geometry, per_frame):
    frames = coordinates(8, 2)
    arguments = {"crop": 28, "per_frame": per_frame, "follow": {"map": "cam"}, **geometry}
    result = run({"cam": frames, "map": frames}, "*", backend=backend, **arguments)
    seen, followed = levels(result["cam"]), result["map"]
    inside = seen[..., 2] > 254.9
    assert followed.dtype == torch.uint8 and 0.5 < inside.float().mean() < 1
    assert (seen - followed)[inside].abs().max() < 3.1  # half a pixel, and the resize's rounding
    assert not followed[seen[..., 2] == 0].any()


MAPS = {
    "labels": lambda x: x.long() * 2**40,
    "bool": lambda x: x > 100,
    "uint16": lambda x: x.numpy().astype(">u2") * np.uint16(257),
    "metres with holes": lambda x: (x / 25).masked_fill(x < 100, torch.nan),
    "channel last": lambda x: x[..., None].bfloat16(),
    "five channels first": lambda x: torch.stack([x // n for n in range(1, 6)], -3),
    "flow": lambda x: torch.stack([x, 255 - x], -1).double(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("lead", [(6,), (6, 2)])
@pytest.mark.parametrize("form", MAPS)
def test_a_follower_keeps_its_values_type_and_axes_at_any_resolution(form, lead, scale):
    grey = pictures(*lead)[..., 0]
    geometry = {"crop": 20, "flip": True, "vflip": True, "rot90": True, "layout": "HW"}
    wanted = MAPS[form](levels(run({"cam": grey}, **geometry)["cam"])[..., 0].round().byte())
    stored = MAPS[form](grey.repeat_interleave(scale, -1).repeat_interleave(scale, -2))
    colour = {"jitter": 0.5, "mean": 0.5, "dtype": torch.float16, "stack": "images"}
    result = run({"cam": grey, "map": stored}, follow={"map": "cam"}, **geometry, **colour)
    assert list(result) == ["map", "images"]
    torch.testing.assert_close(
        result["map"], torch.as_tensor(wanted), rtol=0, atol=0, equal_nan=True
    )


def test_followers_find_the_camera_beside_them_or_by_position():
    frames, arguments = pictures(8), {"crop": 16, "flip": True}
    batch = {side: {"rgb": frames, "depth": frames[..., 0]} for side in ("left", "right")}
    result = run(batch, "rgb", follow={"depth": "rgb"}, **arguments)
    pairs = [each.values() for each in result.values()]
    for image, depth in [*pairs, run((frames, frames[..., 0]), 0, follow={1: 0}, **arguments)]:
        assert gap(levels(image)[..., 0], depth) < 0.01
    assert not torch.equal(result["left"]["depth"], result["right"]["depth"])


def test_a_follower_whose_axes_are_unclear_or_wrong_is_refused():
    batch, follow = {"cam": pictures(2, 3), "map": torch.ones(2, 9, 9, 9)}, {"map": "cam"}
    with pytest.raises(ValueError, match=r"ambiguous.*layout=\{'map'"):
        run(batch, follow=follow)
    assert run(batch, follow=follow, layout={"map": "HWC"})["map"].shape == (2, 24, 32, 9)
    with pytest.raises(ValueError, match=r"draws for each of \(2, 3\)"):
        run(batch, follow=follow, layout={"map": "HWC"}, per_frame=True)
