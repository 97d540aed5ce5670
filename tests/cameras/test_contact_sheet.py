import numpy as np
import pytest
import torch
from PIL import Image

from fastpipe import GPUPrefetcher, MultiCameraPipeline, save_contact_sheet
from tests.cameras.pictures import levels, pictures, run

NORMALISE = {"mean": (0.4, 0.5, 0.6), "std": 0.2}


def tiles(path):
    """The 64x64 tiles of a sheet, as (rows, columns, 64, 64, 3)."""
    sheet = np.array(Image.open(path))[:-4, 4:]
    cells = sheet.reshape(sheet.shape[0] // 80, 80, sheet.shape[1] // 68, 68, 3)
    return torch.from_numpy(cells[:, 16:, :, :64].swapaxes(1, 2))


def test_a_sheet_shows_the_batch_that_comes_next(tmp_path):
    batch = {name: pictures(5, size=(70, 70), seed=n) for n, name in enumerate(["左", "right"])}
    arguments = {"crop": 64, "jitter": 0.3, "stack": "images"}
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


def test_bad_input_writes_nothing(tmp_path):
    raw = {"cam": pictures(2)}
    with pytest.raises(TypeError, match="found no float"):
        save_contact_sheet(raw, tmp_path / "sheet.png")
    with pytest.raises(ValueError, match=r"\.png"):
        save_contact_sheet(run(raw), tmp_path / "train.py")
    with pytest.raises(ValueError, match="no batch"):
        save_contact_sheet(MultiCameraPipeline([], "cam"), tmp_path / "sheet.png")
    assert not list(tmp_path.iterdir())
