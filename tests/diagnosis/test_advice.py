"""The printed lines are run, and the samples compared. Only the timings are made up."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

import fastpipe
from fastpipe.batches.nested import leaves
from fastpipe.diagnosis.advise import step_findings
from fastpipe.diagnosis.measure.loaders import inspect_loader
from fastpipe.diagnosis.measure.measurements import Synchronisation
from fastpipe.diagnosis.measure.replay import describe
from fastpipe.diagnosis.report.result import report_on
from tests.datasets.test_image_files import write
from tests.diagnosis.given import given
from tests.diagnosis.test_findings import CASES, encoder, launch_bound

pytestmark = pytest.mark.filterwarnings(
    "ignore::fastpipe.FastpipeWarning", "ignore:This DataLoader will", "ignore:.*pin_memory"
)
ACTIONS = np.arange(64 * 14, dtype="f4").reshape(64, 14)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def advice(loader, *, free_memory=0, **others):
    """By name, as if this loader were slow."""
    setup = {"loader": inspect_loader(loader).settings, "batch": describe(next(iter(loader)))}
    measured = given(
        100, 20, busy=18, alone=80, on="cpu", batch_size=2, free_memory=free_memory, setup=setup,
        **others,
    )  # fmt: skip
    return {finding.name: finding.change for finding in report_on(measured).findings}


def remedy(loader, word):
    """The line for one kind of data, among those for a slow loader."""
    lines = advice(loader)["slow-loader"].split("\n")
    (line,) = (line for line in lines if word in line and not line.startswith("#"))
    return line.replace("...", "2")


def pasted(lines, **names):
    names = {"fastpipe": fastpipe, "torch": torch, "DataLoader": DataLoader, **names}
    exec(lines, names)
    return SimpleNamespace(**names)


def epoch(loader):
    """Each sample's values, with their shapes and types."""
    found = []
    for batch in loader:
        columns = [batch[key] for key in sorted(batch)] if isinstance(batch, dict) else batch
        for row in zip(*leaves(columns), strict=True):
            found.append([it if type(it) is str else (str(it.dtype), it.tolist()) for it in row])
    return found


class Windows(Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 15

    def __getitem__(self, index):
        return {"action": self.root["action"][index : index + 50] / 2, "number": index}


def in_memory():
    return Windows({"action": ACTIONS})


def write_zarr():
    array = zarr.open(
        "r.zarr", mode="w", path="action", shape=(640, 14), chunks=(640, 14), dtype="f4"
    )
    array[:64] = ACTIONS
    zarr.open_group("r.zarr", mode="a")
    return "r.zarr", zarr.open("r.zarr", mode="r")


def write_hdf5():
    h5py = pytest.importorskip("h5py")
    with h5py.File("r.hdf5", "w") as file:
        file.create_dataset("action", (640, 14), "f4", chunks=(640, 14), compression="gzip")
        file["action"][:64] = ACTIONS
    return "r.hdf5", h5py.File("r.hdf5", "r")


@pytest.mark.parametrize("write", [write_zarr, write_hdf5])
def test_an_own_dataset_keeps_its_samples(write):
    path, root = write()
    loader = DataLoader(Windows(root), 2)
    ours = pasted(remedy(loader, "open_arrays"), MyDataset=Windows, path=path).loader
    assert type(ours) is fastpipe.DataLoader
    assert epoch(ours) == epoch(loader)


def test_augmented_images_are_stored_without_their_augmentation_and_augmented_by_the_batch():
    images = [np.full((4, 4, 3), number, np.uint8) for number in range(16)]
    for image in images:
        image[:, 0] = 255
    loader = DataLoader(images, 2, collate_fn=lambda _: torch.rand(2, 4, 4, 3))
    stored = pasted(remedy(loader, "to_zarr"), dataset=[(it,) for it in images]).loader
    augmented = pasted(remedy(loader, "MultiCameraPipeline"), loader=stored, cameras=[0]).loader
    first, second = (torch.cat([batch[0] for batch in augmented]).cpu() for _ in range(2))
    assert (first[:, 0, 0, 1] * 255).round().tolist() == list(range(16))
    assert not torch.equal(first, second)


class ByName(Windows):
    def __getitem__(self, index):
        return len(f"train/{index}.tif")


def holding(held):
    dataset = in_memory()
    dataset.held = held
    return dataset


def test_a_dataset_of_image_files_is_pointed_to_image_files():
    holders = [[("a/1.JPEG", 0)] * 2000, [Path("a.png")], np.array(["a.jpg"]), [{"file": "a.jpg"}]]
    for dataset in [*map(holding, holders), Subset(ByName(None), [0, 1])]:
        change = advice(DataLoader(dataset, 2))["image-files"]
    for dataset in holding(["a.npy"]), holding("logo.png"), in_memory():
        assert "image-files" not in advice(DataLoader(dataset, 2))
    write(Path("photos"), "cat/a.png", "dog/a.png")
    ((images, labels),) = pasted(change.replace("...", "2"), folder="photos").loader
    assert (images.shape, labels.tolist()) == ((2, 3, 224, 224), [0, 1])
    assert len(pasted(remedy(DataLoader(dataset, 2), "ImageFiles"), folder="photos").loader) == 1


def test_a_small_dataset_is_preloaded_and_may_still_be_augmented():
    loader = DataLoader(in_memory(), 2)
    line, option = advice(loader, free_memory=2**30)["preload"].split("\n")
    ours = pasted(line.replace("...", "2"), dataset=loader.dataset).loader
    assert type(ours) is fastpipe.PreloadedLoader
    assert epoch(ours) == epoch(loader)
    line = line.replace("...", "2, " + option.partition(": ")[2])
    ours = pasted(line, dataset=loader.dataset, augment=lambda it: it["number"] + 1).loader
    assert next(iter(ours)).tolist() == [1, 2]


def test_a_diagnosis_reads_the_dataset_only_through_its_loader_and_patches_nothing():
    indexing, seen = zarr.Array.__getitem__, set()

    class Batched(Windows):
        def __getitem__(self, index):
            seen.add("a single sample")

        def __getitems__(self, indices):
            seen.add((len(indices), zarr.Array.__getitem__))
            return indices

    fastpipe.diagnose(DataLoader(Batched(None), 3), len, seconds=0.01, log=None)
    assert seen == {(3, indexing)}


def test_a_line_for_our_dataloader_does_not_bring_back_torchs():
    found = advice(fastpipe.DataLoader(in_memory(), 2))
    assert found["too-few-workers"].startswith("fastpipe.DataLoader(")
    assert found["small-batch"].startswith("fastpipe.DataLoader(")


def test_a_store_from_to_zarr_is_not_to_be_copied_again():
    stored = fastpipe.to_zarr(in_memory(), "a.zarr")
    assert "to_zarr" not in str(advice(fastpipe.ChunkLoader(stored, 2), waiting=0.0))


def test_cached_features_keep_their_windows():
    def encode(batch):
        return {"action": batch["action"], "features": batch["image"] * 3}

    fastpipe.to_zarr({"action": ACTIONS, "image": ACTIONS + 1}, "a.zarr")
    loader = DataLoader(fastpipe.ChunkDataset("a.zarr", windows={"action": range(50)}), 2)
    lines = advice(loader, modules=encoder(True))["frozen-module"].replace("...", "2")
    ours = pasted(lines, dataset=loader.dataset, encode=encode, device="cpu").loader
    assert epoch(ours) == epoch(map(encode, loader))


def test_decoded_dir_gives_the_same_batches(tmp_path):
    rows = np.indices((512, 64), "f4")[0]
    zarr.open("r.zarr", mode="w", shape=rows.shape, chunks=(8, 64), dtype="f4")[:] = rows
    arguments = "'r.zarr', 64, memory='64KiB'"
    loader = pasted(f"loader = fastpipe.ChunkLoader({arguments})").loader
    ours = pasted("loader = " + advice(loader)["decoded-dir"].replace("...", arguments)).loader
    assert epoch(ours) == epoch(ours) == epoch(loader)
    assert any((tmp_path / "decoded").iterdir())
    assert "decoded-dir" not in advice(ours)


def test_the_line_for_lerobot_gives_its_samples(tmp_path, monkeypatch):
    pytest.importorskip("av"), pytest.importorskip("pyarrow")
    from tests.formats.lerobot_sets import write_dataset

    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    write_dataset(tmp_path / "me" / "pick", lengths=(3, 4))
    loader = DataLoader(fastpipe.LeRobotDataset("me/pick"), 2)
    assert epoch(pasted(remedy(loader, "LeRobotDataset"), repo_id="me/pick").loader) == epoch(
        loader
    )


def test_the_remaining_lines_run(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    monkeypatch.setattr(torch, "compile", lambda model, mode=None: model)  # it takes seconds
    calls = [*step_findings._SYNCHRONISATION_REMEDIES, ".item()", ".item() inside tqdm"]
    reports = [report_on(case[1]) for case in CASES] + [
        report_on(launch_bound(synchronisations=[Synchronisation(call, "a.py", 1, "", 1)]))
        for call in calls
    ]
    run_above = ("preload", "decoded-dir", "frozen-module", "slow-loader", "contention")
    changes = {it.change for r in reports for it in r.findings if not it.name.endswith(run_above)}
    assert len(changes) > 20
    loader, x = DataLoader(in_memory()), torch.tensor([1.0, -2.0])
    for change in changes:
        if change.startswith(("py-spy", "top", "nvidia-smi", "unset", "TORCH_LOGS")):
            assert shlex.split(change, comments=True)
            continue
        if '"cuda"' in change:
            compile(change, "advice", "exec")
            continue
        kept = "loader.dataset" + ", num_workers=1" * ("..., persistent" in change)
        code = change.replace("DataLoader(...", f"loader = DataLoader({kept}")
        model = nn.Linear(2, 2)
        after = pasted(
            code.replace("(...", "(model.parameters()"), loader=loader, model=model, device="cpu",
            images=torch.tensor([255], dtype=torch.uint8), tensor=x, x=x, mask=x > 0,
            total=0, value=x, condition=x > 0, a=x, b=x, encoder=model,
        )  # fmt: skip
        if "batch_size" in change:
            assert after.loader.batch_size == 8
        if getattr(after.loader, "num_workers", 0) > 1:  # so many take long to start
            assert after.loader.dataset is loader.dataset
        else:
            assert epoch(after.loader) == epoch(loader)


def test_images_are_not_scaled_twice():
    (case, *_) = (case for case in CASES if case[0] == "float-images")
    (change,) = (it.change for it in report_on(case[1]).findings if it.name == "float-images")
    assert pasted(change, images=torch.tensor([255]).byte(), device="cpu").images.tolist() == [1]
    with pytest.raises(AssertionError):
        pasted(change, images=torch.ones(1), device="cpu")
