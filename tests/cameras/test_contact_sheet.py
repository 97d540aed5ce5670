import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    GPUPrefetcher,
    MultiCameraPipeline,
    save_contact_sheet,
    to_zarr,
)
from tests.cameras.pictures import encode, levels, padded_rows, pictures, run

NORMALISE = {"mean": (0.4, 0.5, 0.6), "std": 0.2}


def tiles(path):
    """The 64x64 tiles of a sheet, as (rows, columns, 64, 64, 3)."""
    sheet = np.array(Image.open(path))[:-4, 4:]
    cells = sheet.reshape(sheet.shape[0] // 80, 80, sheet.shape[1] // 68, 68, 3)
    return torch.from_numpy(cells[:, 16:, :, :64].swapaxes(1, 2))


def test_a_sheet_shows_the_batch_that_comes_next(tmp_path):
    batch = {name: pictures(5, size=(70, 70), seed=n) for n, name in enumerate(["左", "right"])}
    arguments = {"crop": 64, "jitter": 0.3, "seed": 0, "stack": "images"}
    loader = GPUPrefetcher(
        MultiCameraPipeline([batch], "*", device="cpu", **arguments, **NORMALISE)
    )
    path = save_contact_sheet(loader, tmp_path / "new" / "sheet.png", samples=4)
    wanted = levels(run(batch, "*", **arguments)["images"])[:4].transpose(0, 1)
    assert (tiles(path) - wanted).abs().max() < 0.51

    stacked = next(iter(loader))
    again = save_contact_sheet(stacked, tmp_path / "again.png", samples=4, **NORMALISE)
    assert torch.equal(tiles(again), tiles(path))


def test_small_grey_windows_are_magnified_and_thinned(tmp_path):
    frames = pictures(2, 5, size=(32, 32))[..., :1]
    pipeline = MultiCameraPipeline([{"cam": frames, "other": frames}], "*", device="cpu")
    sheet = tiles(save_contact_sheet(pipeline, tmp_path / "sheet.png", "cam", frames=3))
    assert torch.equal(sheet[:, :, ::2, ::2, 1:2], frames[:, ::2].transpose(0, 1))


RAW = {
    "HWC": lambda x: x,
    "CHW array": lambda x: x.movedim(-1, -3).numpy(),
    "unit floats": lambda x: x / 255,
    "PNG": encode,
    "TIFF": lambda x: encode(x, "TIFF"),
    "PNG rows": lambda x: padded_rows(encode(x)),
}


@pytest.mark.parametrize("form", RAW)
def test_a_raw_batch_is_shown_as_it_is_stored(tmp_path, form):
    frames = pictures(3, 2, size=(64, 64))
    batch = {"cam": RAW[form](frames), "action": torch.ones(3, 16, 14), "task": ["a", "b", "c"]}
    assert torch.equal(tiles(save_contact_sheet(batch, tmp_path / "a.png")), frames.transpose(0, 1))


def test_a_dataset_shows_spaced_samples_and_a_loader_its_next_batch(tmp_path):
    frames, file = pictures(9, size=(64, 64)), tmp_path / "sheet.png"
    to_zarr({"cam": frames, "label": torch.arange(9)}, tmp_path / "a.zarr")
    dataset = ChunkDataset(tmp_path / "a.zarr")
    assert torch.equal(tiles(save_contact_sheet(dataset, file, samples=3))[0], frames[::4])
    assert torch.equal(tiles(save_contact_sheet(DataLoader(dataset, 2), file))[0], frames[:2])
    loader = ChunkLoader(dataset, 4, shuffle=True)
    assert torch.equal(tiles(save_contact_sheet(loader, file))[0], next(iter(loader))["cam"])


def test_pillow_images_may_differ_in_size_and_mode(tmp_path):
    large, small = (Image.fromarray(pictures(1, size=(n, n))[0].numpy()) for n in (64, 40))
    dataset = Subset([(large, 0), (small.convert("P"), 1)], [0, 1])
    (row,) = tiles(save_contact_sheet(dataset, tmp_path / "sheet.png"))
    assert np.array_equal(row[0], large)
    assert np.array_equal(row[1, :40, :40], small.convert("P").convert("RGB"))


def test_a_depth_map_is_stretched_to_white_and_a_follower_can_be_shown(tmp_path):
    depth = np.arange(64, dtype=np.uint16).repeat(64).reshape(1, 64, 64) * 100
    batch = {"rgb": pictures(1, size=(64, 64)), "depth": depth}
    pipeline = MultiCameraPipeline([batch], "rgb", vflip=1, follow={"depth": "rgb"}, device="cpu")
    sheet = tiles(save_contact_sheet(pipeline, tmp_path / "sheet.png", ["rgb", "depth"]))
    assert torch.equal(sheet[0], batch["rgb"].flip(1))
    assert sheet[1, 0, [0, 42, 63], 0, 0].tolist() == [255, 85, 0]


def test_bad_input_writes_nothing(tmp_path):
    raw = {"cam": pictures(2)}
    for source in ({"action": torch.ones(4, 16, 14), "id": [b"a"]}, "robot.zarr", 3):
        with pytest.raises(TypeError, match="found no images"):
            save_contact_sheet(source, tmp_path / "sheet.png")
    with pytest.raises(ValueError, match="no batch"):
        save_contact_sheet(DataLoader([]), tmp_path / "sheet.png")
    with pytest.raises(ValueError, match=r"\.png"):
        save_contact_sheet(run(raw), tmp_path / "train.py")
    with pytest.raises(ValueError, match="no batch"):
        save_contact_sheet(MultiCameraPipeline([], "cam"), tmp_path / "sheet.png")
    assert not list(tmp_path.iterdir())
