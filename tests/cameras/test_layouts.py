import io
import struct

import numpy as np
import PIL
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from fastpipe import ChunkLoader, GPUPrefetcher, MultiCameraPipeline, StoreError
from tests.cameras.pictures import encode, gap, levels, padded_rows, pictures, run
from tests.datasets.stores import write_store

EXACT = 1e-3
FORMS = {
    "CHW": (lambda x: x.movedim(-1, -3).contiguous(), {}),
    "channels last": (lambda x: x.movedim(-1, -3), {}),
    "strided": (lambda x: x.repeat_interleave(2, dim=-2)[..., ::2, :], {}),
    "float32": (lambda x: x.float(), {}),
    "float64 CHW": (lambda x: x.movedim(-1, -3).contiguous().double(), {}),
    "bfloat16": (lambda x: x.bfloat16(), {}),
    "unit floats": (lambda x: x / 255, {}),
    "uint16": (lambda x: (x.numpy().astype(np.uint16) * 257).astype(">u2"), {"max_value": 65535}),
    "reversed array": (lambda x: x.flip(-1).numpy()[..., ::-1], {}),
    "BGR": (lambda x: x.flip(-1), {"bgr": True}),
    "RGBA": (lambda x: torch.cat([x, x[..., :1]], -1), {"channels": 3}),
    "opaque": (lambda x: torch.cat([x, x[..., :1] | 255], -1), {}),
    "opaque floats": (lambda x: torch.cat([x, x[..., :1] | 255], -1) / 255, {}),
    "PNG": (encode, {}),
    "PNG of BGR": (lambda x: encode(x.flip(-1)), {"bgr": True}),
    "PNG array": (lambda x: np.array(encode(x), dtype=object), {}),
    "PNG rows": (lambda x: padded_rows(encode(x)), {}),
}


@pytest.mark.parametrize("lead", [(4,), (4, 2)])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images(backend, form, lead):
    frames, (convert, told) = pictures(*lead), FORMS[form]
    arguments = {"crop": 20, "flip": True, "jitter": 0.3}
    result = run({"cam": convert(frames)}, backend=backend, **told, **arguments)["cam"]
    assert result.shape == (*lead, 3, 20, 20)
    assert gap(levels(result), levels(run({"cam": frames}, **arguments)["cam"])) < 0.01


def test_fractions_keep_their_scale_without_jitter(backend):
    frames = pictures(2)
    assert gap(levels(run({"cam": frames / 255}, backend=backend)["cam"]), frames) < EXACT


@pytest.mark.parametrize("lead", [(4,), (4, 2)])
@pytest.mark.parametrize("axis", [None, -1, -3])
@pytest.mark.parametrize("channels", [None, 3])
def test_grey(backend, lead, axis, channels):
    grey = pictures(*lead)[..., 0].contiguous()
    value = grey if axis is None else grey.unsqueeze(axis)
    result = run({"cam": value}, backend=backend, channels=channels, crop=(20, 30), train=False)
    wanted = grey[..., 2:22, 1:31, None].expand(*lead, 20, 30, channels or 1)
    assert gap(levels(result["cam"]), wanted) < EXACT


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("channels", [None, 1])
def test_encoded_frames_of_any_mode_decode_as_in_pillow(backend, format, channels):
    image, encoded = Image.fromarray(pictures(1)[0].numpy()), []
    for mode in ["L", "RGB", *(["P", "RGBA", "1"] if format == "PNG" else [])]:
        image.convert(mode).save(file := io.BytesIO(), format, progressive=True)
        encoded.append(file.getvalue())
    result = levels(run({"cam": encoded}, backend=backend, channels=channels)["cam"])
    mode = "L" if channels else "RGB"
    wanted = np.stack([np.atleast_3d(Image.open(io.BytesIO(e)).convert(mode)) for e in encoded])
    assert gap(result, torch.from_numpy(wanted)) < (0.51 if channels else EXACT)


def test_exif_orientation_stray_bytes_and_trailers_are_ignored(backend):
    frames, exif = pictures(3), Image.Exif()
    exif[0x0112] = 6
    plain = encode(frames, "JPEG")
    odd = [encode(frames[0], "JPEG", exif=exif), plain[1] + b"trailer"]
    odd.append(plain[2][:-2] + b"stray bytes" + plain[2][-2:])
    assert gap(run({"cam": odd}, backend=backend)["cam"], run({"cam": plain})["cam"]) < 1e-6


@pytest.mark.parametrize(
    ("shape", "results"),
    [
        ((2, 3, 8, 3), {"HWC": (2, 3, 3, 8), "CHW": (2, 3, 8, 3)}),
        ((2, 8, 9, 5), {"HW": (2, 8, 1, 9, 5), "HWC": (2, 5, 8, 9)}),
        ((2, 4, 8, 9), {"HW": (2, 4, 1, 8, 9), "CHW": (2, 3, 8, 9)}),
    ],
)
def test_an_ambiguous_shape_is_refused_until_layout_settles_it(backend, shape, results):
    batch = {"cam": torch.full(shape, 255, dtype=torch.uint8)}
    with pytest.raises(ValueError, match=r"'cam'.*ambiguous.*layout='(CHW|HWC)'"):
        run(batch, backend=backend)
    for layout, wanted in results.items():
        assert run(batch, backend=backend, layout=layout)["cam"].shape == wanted


def test_a_mask_shows_that_three_planes_are_a_grey_window():
    batch = {"cam": pictures(2, 3)[..., 0], "cam_is_pad": torch.zeros(2, 3, dtype=torch.bool)}
    assert run(batch)["cam"].shape == (2, 3, 1, 24, 32)


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("wrap", [lambda x: x, GPUPrefetcher, list])
def test_windows_of_bytes_from_a_dataloader_are_put_batch_first(batch_size, wrap):
    frames = pictures(6, 2)
    loader = DataLoader([{"cam": window} for window in encode(frames)], batch_size)
    batches = MultiCameraPipeline(wrap(loader), "cam", device="cpu")
    assert gap(levels(torch.cat([batch["cam"] for batch in batches])), frames) < EXACT


def test_encoded_frames_of_several_sizes_need_resize(backend):
    encoded = encode(pictures(2)) + encode(pictures(1, size=(30, 20)))
    assert run({"cam": encoded}, backend=backend, resize=16)["cam"].shape == (3, 3, 16, 16)
    with pytest.raises(ValueError, match=r"'cam', sample 2 .*\(30, 20\).*Set resize"):
        run({"cam": encoded}, backend=backend, crop=16)


def test_a_last_batch_as_long_as_the_window_is_read_like_the_others():
    frames = pictures(5, 2)
    parts = frames.split(3)
    batches = [{"cam": encode(part.transpose(0, 1)), "y": torch.ones(len(part))} for part in parts]
    results = MultiCameraPipeline(batches, "cam", device="cpu")
    assert gap(levels(torch.cat([batch["cam"] for batch in results])), frames) < EXACT


@pytest.mark.parametrize("store", [list, padded_rows])
def test_a_batch_of_nothing_but_padding_is_black_if_its_size_is_known(backend, store):
    batch = {"cam": store([[b""], [b""]]), "cam_is_pad": torch.ones(2, 1, dtype=torch.bool)}
    result = run(batch, backend=backend, resize=8, jitter=0.3, mean=0.5)["cam"]
    assert gap(result, torch.full((2, 1, 3, 8, 8), -0.5)) < 1e-5
    with pytest.raises(ValueError, match=r"only padding.*resize"):
        run(batch, backend=backend)


@pytest.mark.parametrize("store", [list, padded_rows])
def test_empty_frames_are_black_where_they_are_padding(backend, store):
    frames = pictures(3, 2)
    encoded, is_pad = encode(frames), torch.tensor([[True, False], [True, False], [False, False]])
    encoded[0][0], frames[0, 0] = b"", 0
    arguments = {"jitter": 0.3, "mean": 0.5}
    result = run({"cam": store(encoded), "cam_is_pad": is_pad}, backend=backend, **arguments)
    assert gap(result["cam"], run({"cam": frames}, **arguments)["cam"]) < 1e-5
    encoded[2][1] = b""
    with pytest.raises(StoreError, match=r"sample 2, frame 1.*empty"):
        run({"cam": store(encoded), "cam_is_pad": is_pad}, backend=backend)


def claiming_size(jpeg, height, width):
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


DAMAGE = {
    "cut JPEG": ("JPEG", lambda data: data[:-120]),
    "cut header": ("JPEG", lambda data: data[:100]),
    "no scan": ("JPEG", lambda data: data[: data.index(b"\xff\xda")]),
    "huge": ("JPEG", lambda data: claiming_size(data, 60000, 60000)),
    "not an image": ("JPEG", lambda data: b"<html>"),
    "cut PNG": ("PNG", lambda data: data[:200]),
    "scrambled PNG": ("PNG", lambda data: data[:45] + bytes(50) + data[95:]),
}


@pytest.mark.parametrize("store", [list, padded_rows])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_frame_is_named_and_the_next_pass_works(backend, damage, store):
    format, spoil = DAMAGE[damage]
    good, bad = (encode(pictures(3, 2), format) for _ in range(2))
    bad[2][1] = spoil(bad[2][1])
    batches = [{"left": good, "right": store(good)}, {"left": good, "right": store(bad)}]
    pipeline = MultiCameraPipeline(batches, "*", backend=backend, device="cpu")
    iterator = iter(pipeline)
    first = next(iterator)
    with pytest.raises(StoreError, match=r"camera 'right', sample 2, frame 1 \(batch 1 of epoch 0"):
        next(iterator)
    batches[1] = batches[0]
    assert [torch.equal(batch["right"], first["right"]) for batch in pipeline] == [True, True]


def test_the_torch_backend_also_refuses_a_jpeg_with_a_hole():
    (data,) = encode(pictures(1), "JPEG")
    with pytest.raises(StoreError, match="sample 1"):
        run({"cam": [data, data[:-150] + data[-2:]]})


def with_bytes(jpeg, marker, stray):
    at = jpeg.index(marker)
    return jpeg[:at] + stray + jpeg[at:]


needs_restart_markers = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 11, reason="older Pillows may write no restart markers"
)


@needs_restart_markers
@pytest.mark.parametrize("stray", [bytes(24), b"\x01\xff\x00junk" * 50, b"\xff" * 3], ids=len)
@pytest.mark.parametrize("resize", [None, 8])
def test_stray_bytes_before_any_marker_leave_the_pixels_alone(backend, stray, resize):
    (plain,) = encode(pictures(1, size=(48, 64)), "JPEG", restart_marker_rows=1)
    odd = [with_bytes(plain, bytes([255, m]), stray) for m in b"\xdb\xc0\xc4\xda\xd1\xd9"]
    result = run({"cam": [plain, *odd]}, backend=backend, resize=resize)["cam"]
    assert gap(result[1:], result[:1].expand_as(result[1:])) < 1e-6


def test_a_webcams_frame_without_huffman_tables_decodes(backend):
    (plain,) = encode(pictures(1), "JPEG")
    bare = plain[: plain.index(b"\xff\xc4")] + plain[plain.index(b"\xff\xda") :]
    assert torch.equal(*run({"cam": [plain, bare]}, backend=backend)["cam"])


@needs_restart_markers
def test_stray_bytes_do_not_hide_lost_rows():
    (data,) = encode(pictures(1, size=(96, 32)), "JPEG", restart_marker_rows=1)
    lost = data[: data.index(b"\xff\xd2")] + data[data.index(b"\xff\xd3") :]
    for marker in (b"\xff\xdb", b"\xff\xd0"):
        with pytest.raises(StoreError, match="Corrupt"):
            run({"cam": [with_bytes(lost, marker, bytes(24))]})


def test_deep_png_is_refused_rather_than_flattened():
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(StoreError, match="16 bits"):
        run({"cam": [file.getvalue()]})


NOT_LEVELS = {
    "centred": lambda x: x / 64 - 2,
    "normalised like MNIST": lambda x: (x / 255 - 0.13) / 0.3,
    "metres": lambda x: x / 25,
    "millimetres": lambda x: x * 16.0,
    "with holes": lambda x: x.float().masked_fill(x < 100, torch.nan),
}


@pytest.mark.parametrize("kind", NOT_LEVELS)
def test_floats_on_another_scale_are_refused_even_after_a_black_batch(kind):
    values = NOT_LEVELS[kind](pictures(2))
    with pytest.raises(ValueError, match="max_value=1 keeps"):
        list(MultiCameraPipeline([torch.zeros_like(values), values], 0, device="cpu"))


def test_the_scale_of_floats_holds_for_a_pass():
    bright, dark = pictures(2).float(), (pictures(2) > 128).float()
    _, result = MultiCameraPipeline([bright, dark], 0, device="cpu")
    assert gap(levels(result), dark) < EXACT
    with pytest.raises(ValueError, match="max_value=255"):
        list(MultiCameraPipeline([dark, bright], 0, device="cpu"))


def test_a_datasets_window_shows_that_three_planes_are_grey_frames(tmp_path):
    store = write_store(tmp_path / "s", {"cam": pictures(4)[..., 0].numpy()}, 4)
    loader = ChunkLoader(store, 2, windows={"cam": range(3)})
    assert next(iter(MultiCameraPipeline(loader, "cam")))["cam"].shape == (2, 3, 1, 24, 32)


@pytest.mark.filterwarnings("error")
def test_levels_are_known_and_max_value_keeps_other_floats(backend):
    frames = pictures(2)
    for values in ((frames // 16).float(), frames * 1.03):
        assert gap(levels(run({"cam": values}, backend=backend)["cam"]), values) < EXACT
    for values in (frames / 25, frames / 64 - 2):
        result = run({"cam": values}, max_value=1, backend=backend)["cam"]
        torch.testing.assert_close(result, values.movedim(-1, 1))


@pytest.mark.parametrize(
    ("value", "arguments", "message"),
    [
        (torch.zeros(4, 14), {}, "not a batch of images"),
        (pictures(1)[0], {}, "not a batch of images"),
        (pictures(2, 2, 2), {}, "not a batch of images"),
        (pictures(2), {"layout": "CHW"}, "does not fit layout='CHW'"),
        (pictures(2)[:0], {}, "does not fit"),
        (pictures(2)[..., [0, 1, 2, 0]], {}, "fourth channel.*channels=3"),
        (pictures(2)[..., :2], {"layout": "HWC", "jitter": 0.1}, "2 channels, but jitter"),
        (pictures(2)[..., :2], {"layout": "HWC", "channels": 3}, "channels must be 2"),
        (pictures(2), {"std": (1, 2)}, "3 channel.*2 values"),
        (pictures(2).long(), {}, "max_value=65535"),
        (["a.jpg", "b.jpg"], {}, "holds no images"),
        (encode(pictures(2)), {"layout": "HWC"}, "holds byte strings"),
        ([encode(pictures(2)), encode(pictures(1))], {}, "1 to 2 frames"),
        (pictures(2), {"crop": (32, 24)}, r"does not fit camera 'cam'.*\(height, width\)"),
        (pictures(2)[..., 0], {"mean": (0.1, 0.2, 0.3)}, "channels=3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_cameras_are_refused(value, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run({"cam": value}, **arguments)
