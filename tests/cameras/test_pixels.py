"""Both backends against Pillow and each other. Tolerances are in levels, out of 255."""

import colorsys
import io
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastpipe import ChunkLoader, MultiCameraPipeline
from fastpipe.cameras.backends import native_backend, tasks, torch_backend
from fastpipe.device.transfer import Transfer
from tests.cameras.pictures import by_pillow, draws_for, encode, gap, levels, pictures, run

EXACT = 1e-3
EVERYTHING = {"resize": (20, 26), "padding": 2, "crop": (17, 21), "flip": True}


def as_images(frames):
    return [Image.fromarray(frame) for frame in frames.numpy()]


@pytest.mark.parametrize("padding", [0, 3])
def test_crop_flip_and_padding_equal_pillows(backend, padding):
    frames = pictures(16)
    arguments = {"crop": (20, 25), "flip": True, "padding": padding}
    result = run({"cam": frames}, backend=backend, **arguments)["cam"]
    assert gap(levels(result), by_pillow(as_images(frames), **arguments)) < EXACT


def test_padding_alone_shifts_the_frame(backend):
    frames = pictures(8)
    result = run({"cam": frames}, backend=backend, padding=4)["cam"]
    assert gap(levels(result), by_pillow(as_images(frames), padding=4, crop=(24, 32))) < EXACT


@pytest.mark.parametrize("size", [(11, 13), (24, 16), (40, 50)])
def test_resizing_is_within_a_level_of_pillows(backend, size):
    frames = torch.randint(256, (4, 24, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
    result = run({"cam": frames}, backend=backend, resize=size)["cam"]
    difference = (levels(result) - by_pillow(as_images(frames), resize=size, crop=size)).abs()
    assert difference[:, 1:-1, 1:-1].max() < 1 + EXACT
    # DALI repeats the edge pixel where Pillow narrows its filter. Noise is the worst case.
    assert difference.max() < (20 if backend == "dali" else 1 + EXACT)


@pytest.mark.parametrize("jitter", [(0.6, 0, 0), (0, 0.9, 0), (0, 0, 0.9)])
def test_each_jitter_is_within_two_levels_of_pillows(backend, jitter):
    frames = pictures(16) // torch.arange(1, 17).view(-1, 1, 1, 1).byte()  # dark ones too
    result = run({"cam": frames}, backend=backend, crop=20, jitter=jitter)["cam"]
    assert gap(levels(result), by_pillow(as_images(frames), crop=(20, 20), jitter=jitter)) < 2


def test_the_whole_chain_is_within_five_levels_of_pillows(backend):
    # Pillow truncates and clips after each step; these frames leave the range only at the last.
    frames = pictures(16, levels=(60, 170))
    arguments = {**EVERYTHING, "padding": 0, "jitter": 0.2}
    result = run({"cam": frames}, backend=backend, **arguments)["cam"]
    assert gap(levels(result), by_pillow(as_images(frames), **arguments)) < 5


def test_hue_turns_as_in_hsv_and_keeps_the_luma(backend):
    colour = torch.tensor([150, 110, 90], dtype=torch.uint8)
    result = run({"cam": colour.expand(32, 6, 6, 3)}, backend=backend, jitter={"hue": 0.5})["cam"]
    pixels = levels(result)[:, 0, 0]
    hues = np.array([colorsys.rgb_to_hsv(*pixel)[0] for pixel in pixels.tolist()])
    wanted = (
        colorsys.rgb_to_hsv(150, 110, 90)[0] + draws_for((32,), (0, 0), jitter={"hue": 0.5}).hue
    )
    assert np.abs((hues - wanted + 0.5) % 1 - 0.5).max() < 0.01
    assert (pixels - colour).matmul(torch.tensor([0.299, 0.587, 0.114])).abs().max() < EXACT


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_normalisation(backend, dtype):
    frames, mean, std = pictures(3, 2), torch.tensor([0.4, 0.5, 0.6]), (0.2, 0.3, 0.25)
    result = run({"cam": frames}, backend=backend, mean=mean, std=std, dtype=dtype)["cam"]
    assert result.is_contiguous()
    wanted = ((frames / 255 - mean) / torch.tensor(std)).movedim(-1, -3)
    torch.testing.assert_close(result, wanted.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_jitter_is_clipped_before_normalisation(backend, dtype):
    arguments = {"jitter": 0.9, "mean": (0, 0.5, 1), "std": 0.5, "dtype": dtype}
    result = run({"cam": pictures(32)}, backend=backend, **arguments)
    assert gap(result["cam"].amin((0, 2, 3)), torch.tensor([0, -1, -2])) < 1e-5
    assert gap(result["cam"].amax((0, 2, 3)), torch.tensor([2, 1, 0])) < 1e-5


@pytest.mark.parametrize(("resize", "tolerance"), [(None, 0.01), ((20, 26), 3)])
@pytest.mark.parametrize("per_frame", [False, True])
def test_the_backends_agree_on_mixed_cameras(dali, resize, tolerance, per_frame):
    batch = {
        "cam_window": pictures(5, 4),
        "cam_single": pictures(5, size=(40, 30), seed=1).movedim(-1, -3).contiguous().float(),
        "cam_jpeg": encode(pictures(5, 2, seed=2), "JPEG"),
        "cam_grey": pictures(5, 3, seed=3)[..., :1],
    }
    arguments = {**EVERYTHING, "resize": resize, "per_frame": per_frame, "bgr": {"cam_jpeg": True}}
    ours, theirs = (
        run(batch, "cam*", backend=name, jitter=(0.3, 0.3, 0.3, 0.1), **arguments)
        for name in ("torch", "dali")
    )
    for camera in batch:
        assert gap(levels(ours[camera]), levels(theirs[camera])) < tolerance, camera


def test_a_batch_worked_in_pieces_is_the_same(monkeypatch):
    batch = {"cam0": pictures(7, 2), "cam1": encode(pictures(7, 2, seed=1))}
    arguments = {**EVERYTHING, "jitter": 0.3, "per_frame": True, "stack": "images"}
    whole = run(batch, "cam*", **arguments)["images"]
    monkeypatch.setattr(tasks, "_LEAST_TASK_PIXELS", 5 * 2 * 24 * 32)
    assert gap(run(batch, "cam*", threads=3, **arguments)["images"], whole) < 1e-6
    monkeypatch.setattr(native_backend, "kernel", None)
    assert gap(run(batch, "cam*", threads=3, **arguments)["images"], whole) < 1e-6


@settings(max_examples=80)
@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    channels=st.sampled_from([1, 3, 4]),
    layout=st.sampled_from(["HWC", "CHW"]),
    arguments=st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(["flip", "vflip", "rot90", "per_frame", "bgr"], st.just(True)),
            "padding": st.integers(1, 5),
            "rotate": st.sampled_from([5, 180]),
            "resized_crop": st.just((0.05, 1)),
            "jitter": st.sampled_from([(0.5, 0, 0.5), (0.9, 0.9, 0.9, 0.3)]),
            "channels": st.sampled_from([1, 3]),
            "stack": st.just("images"),
        },
    ),
)
def test_the_kernel_in_c_and_numpy_give_torchs_pixels(size, channels, layout, arguments):
    noise = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (3, 2, *size, channels), generator=noise).byte()
    frames[..., 3:] = 255
    frames = frames if layout == "HWC" else frames.movedim(-1, -3).contiguous()
    arguments |= {"layout": layout, "crop": min(size), "mean": 0.3, "std": 0.5}
    with mock.patch.object(torch_backend, "_transform", None):
        found = run({"a": frames, "b": frames}, "*", **arguments)
        with mock.patch.object(native_backend, "kernel", None):
            by_numpy = run({"a": frames, "b": frames}, "*", **arguments)
    by_torch = partial(torch_backend.TorchBackend, Transfer(torch.device("cpu")))
    with mock.patch("fastpipe.cameras.pipeline.NativeBackend", by_torch):
        wanted = run({"a": frames, "b": frames}, "*", **arguments)
    torch.testing.assert_close([found, by_numpy], [wanted, wanted])


@pytest.mark.skipif(not native_backend.kernel, reason="the native code is not built")
@pytest.mark.parametrize("turns", [{"rot90": True, "jitter": 0.3}, {"flip": True}, {"rotate": 180}])
def test_they_agree_for_results_that_are_written_in_pieces(turns, monkeypatch):
    noise = torch.Generator().manual_seed(0)
    batch = {"cam": torch.randint(256, (4, 290, 320, 3), generator=noise).byte()}
    found = run(batch, padding=9, crop=301, **turns)["cam"]
    monkeypatch.setattr(native_backend, "kernel", None)
    assert gap(levels(found), levels(run(batch, padding=9, crop=301, **turns)["cam"])) < 0.05


@pytest.mark.parametrize("size", [(240, 320), (250, 334), (100, 130)])
@pytest.mark.parametrize("decoder", ["simplejpeg", "pillow"])
def test_scaled_decoding_stays_close_to_a_full_decode(size, decoder, monkeypatch):
    if decoder == "pillow":
        monkeypatch.setattr("fastpipe.formats.codecs.images._simplejpeg", lambda: None)
    encoded = encode(pictures(3, size=size), "JPEG", quality=95)
    result = levels(run({"cam": encoded}, resize=32)["cam"])
    images = [Image.open(io.BytesIO(data)) for data in encoded]
    difference = (result - by_pillow(images, resize=(32, 32), crop=(32, 32))).abs()
    assert difference.mean() < 1
    assert difference.max() < 12


@pytest.mark.parametrize("windows", [None, {"cam*": [-1, 0]}])
def test_the_three_stored_forms_of_jpeg(outside_data, backend, windows):
    stores = outside_data / "robot-stores"
    decoded = np.load(stores / "jpeg_bytes.decoded.npz")
    cameras = ["cam_vlen", "cam_fixed", "cam_padded"]
    loader = ChunkLoader(stores / "jpeg_bytes.zarr", 24, windows=windows, pad=True)
    batches = list(MultiCameraPipeline(loader, "cam*", backend=backend, device="cpu"))
    assert [len(batch["action"]) for batch in batches] == [24, 24, 16]
    for camera in cameras:
        result = levels(torch.cat([batch[camera] for batch in batches]))
        wanted = torch.from_numpy(decoded[f"data/{camera}"])
        assert gap(result[:, 1] if windows else result, wanted) < EXACT


@pytest.mark.parametrize("camera", ["cam_vlen", "cam_fixed", "cam_padded"])
def test_stored_jpeg_is_augmented_as_by_pillow(outside_data, backend, camera):
    stores = outside_data / "robot-stores"
    stored = np.load(stores / "jpeg_bytes.expected.npz")[f"data/{camera}"]
    images = [Image.open(io.BytesIO(row.tobytes())) for row in stored]
    arguments = {"resize": (14, 18), "crop": (12, 15), "flip": True, "jitter": (0, 0.3, 0)}
    loader = ChunkLoader(stores / "jpeg_bytes.zarr", 64, keys={"cam": camera})
    (batch,) = MultiCameraPipeline(
        loader, "cam", backend=backend, device="cpu", seed=0, **arguments
    )
    assert gap(levels(batch["cam"]), by_pillow(images, **arguments)) < 3
