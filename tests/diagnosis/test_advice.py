"""The printed lines are run, and the samples compared. Only the timings are made up."""

import random
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
)

import fastpipe
from fastpipe.batches.nested import leaves
from fastpipe.diagnosis.advise import step_findings
from fastpipe.diagnosis.measure import samples
from fastpipe.diagnosis.measure.loaders import inspect_loader
from fastpipe.diagnosis.measure.measurements import Synchronisation
from fastpipe.diagnosis.measure.replay import describe
from fastpipe.diagnosis.report.report import report_on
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
    facts, notes = inspect_loader(loader), []
    studied = samples.study_samples(facts, 0, notes)
    assert notes == []
    measured = given(
        100, 20, busy=18, alone=80, on="cpu", batch_size=2, free_memory=free_memory,
        setup={"loader": facts.settings, "batch": describe(next(iter(loader)))},
        samples=replace(studied, decoding_share=1.0, seconds_per_byte=1.0),
        zarr_decoded_per_used=samples.decoded_per_used(facts, studied), **others,
    )  # fmt: skip
    return {finding.name: finding.change for finding in report_on(measured).findings}


def pasted(lines, **names):
    names = {"fastpipe": fastpipe, "torch": torch, "DataLoader": DataLoader, **names}
    exec(lines, names)
    return SimpleNamespace(**names)


def epoch(loader, shuffled=False):
    """Each sample's values, with their shapes and types."""
    found = []
    for batch in loader:
        columns = [batch[key] for key in sorted(batch)] if isinstance(batch, dict) else batch
        for row in zip(*leaves(columns), strict=True):
            found.append([it if type(it) is str else (str(it.dtype), it.tolist()) for it in row])
    return sorted(found) if shuffled else found


class Windows(Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 15

    def __getitem__(self, index):
        return {"action": self.root["action"][index : index + 50] / 2, "number": index}


class InMemory(Windows):
    def __init__(self, change=lambda sample: sample):
        self.root, self.change = {"action": ACTIONS}, change

    def __getitem__(self, index):
        return self.change(super().__getitem__(index))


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


def actions_only(batch):
    return [torch.stack([torch.as_tensor(sample["action"]) for sample in batch])]


ORDERS = {
    "shuffled": lambda dataset: {"batch_size": 2, "shuffle": True},
    "drop_last": lambda dataset: {"batch_size": 2, "drop_last": True},
    "collate_fn": lambda dataset: {"batch_size": 2, "collate_fn": actions_only},
    "workers": lambda dataset: {"batch_size": 2, "num_workers": 1},
    "sampler": lambda dataset: {"batch_size": 2, "sampler": [5, 3, 3]},
    "BatchSampler": lambda dataset: {"batch_sampler": BatchSampler([5, 3, 3], 2, True)},
    "batch_sampler": lambda dataset: {"batch_sampler": [[5, 3], [1]]},
    "rank": lambda dataset: {"batch_size": 2, "sampler": DistributedSampler(dataset, 2, 1, False)},
}


@pytest.mark.parametrize(
    ("write", "order"), [*((write_zarr, order) for order in ORDERS), (write_hdf5, "shuffled")]
)
def test_an_own_dataset_keeps_its_windows_and_its_loaders_settings(write, order):
    path, root = write()
    loader = DataLoader(Windows(root), **ORDERS[order](Windows(root)))
    name = "zarr-decoding" if write is write_zarr else "hdf5-decoding"
    opening, making = advice(loader)[name].split("\n")
    dataset = Windows(pasted(opening, path=path).root)
    ours = pasted(making, dataset=dataset, loader=loader).loader
    assert type(ours) is fastpipe.DataLoader
    assert leaves(next(iter(ours)))[0].shape == (2, 50, 14)
    assert epoch(ours, order == "shuffled") == epoch(loader, order == "shuffled")


def test_a_sampler_that_draws_some_samples_is_not_replaced_by_a_shuffle():
    dataset = Windows(write_zarr()[1])
    loader = DataLoader(dataset, 2, sampler=RandomSampler(dataset, num_samples=4))
    found = advice(loader, free_memory=2**30)
    assert "preload" not in found
    assert (
        len(pasted(found["zarr-decoding"], path="r.zarr", dataset=dataset, loader=loader).loader)
        == 2
    )


@pytest.mark.parametrize("kind", ["plain", "subset", "subclass", "open_arrays"])
def test_our_readers_under_torchs_shuffle(kind, monkeypatch):
    class Doubled(fastpipe.ChunkDataset):
        def __getitem__(self, index):
            return {"action": super().__getitem__(index)["action"] * 2}

    monkeypatch.setattr(samples, "DEFAULT_BYTES", 0)  # as if the data were large
    zarr.open_group("r.zarr", mode="w")
    zarr.open("r.zarr", mode="w", path="action", shape=(4000, 14), chunks=(400, 14), dtype="f4")[
        :64
    ] = ACTIONS
    make = Doubled if kind == "subclass" else fastpipe.ChunkDataset
    dataset = make("r.zarr", windows={"action": range(50)}).select(range(15))
    dataset = {
        "subset": Subset(dataset, [9, 2, 4]),
        "open_arrays": Windows(fastpipe.open_arrays("r.zarr")),
    }.get(kind, dataset)
    loader = DataLoader(dataset, 2, shuffle=True)
    ours = pasted(advice(loader)["zarr-decoding"], loader=loader).loader
    assert isinstance(ours, fastpipe.ChunkLoader) == (kind in ("plain", "subset"))
    assert epoch(ours, True) == epoch(loader, True)


@pytest.mark.parametrize("order", [order for order in ORDERS if order != "collate_fn"])
@pytest.mark.parametrize(("name", "free_memory"), [("preload", 2**30), ("slow-loader", 0)])
def test_repeatable_samples_are_preloaded_or_stored(name, free_memory, order, monkeypatch):
    monkeypatch.setattr("fastpipe.diagnosis.advise.loader_findings._too_few_workers", lambda *_: ())
    loader = DataLoader(InMemory(), **ORDERS[order](InMemory()))
    found = advice(loader, free_memory=free_memory)
    if name == "preload" and order not in ("shuffled", "drop_last", "workers"):
        assert name not in found
        return
    assert ("num_workers=1" in found[name]) == (order == "workers")
    ours = pasted(found[name], loader=loader).loader
    assert type(ours) is (fastpipe.PreloadedLoader if name == "preload" else fastpipe.ChunkLoader)
    assert epoch(ours, order == "shuffled") == epoch(loader, order == "shuffled")


class Noisy:
    def __init__(self, chance=1):
        self.generator, self.chance = np.random.default_rng(), chance

    def __call__(self, sample):
        noise = self.generator.random()
        return sample | {"action": sample["action"] + noise * (noise < self.chance)}


@pytest.mark.parametrize(
    "change",
    [
        lambda sample: sample | {"action": ACTIONS[torch.randint(10, ()) :][:50]},
        lambda sample: sample | {"action": sample["action"] * (random.random() > 1e-9)},
        lambda sample: sample | {"number": np.random.default_rng().random()},
        Noisy(),
        Noisy(1e-9),
    ],
    ids=["patches", "seldom", "fresh generator", "held generator", "held and seldom"],
)
def test_random_samples_are_not_frozen(change, monkeypatch):
    monkeypatch.setattr("fastpipe.diagnosis.advise.loader_findings._too_few_workers", lambda *_: ())
    found = advice(DataLoader(InMemory(change), 2), free_memory=2**30, modules=encoder(True))
    assert set(found) >= {"slow-loader", "frozen-module"}
    assert not [line for line in found.values() if "fastpipe" in line.partition("#")[0]]


class ByEpoch(InMemory):
    def set_epoch(self, epoch):
        self.change = lambda sample: sample | {"number": epoch}


def open_files(worker):
    torch.utils.data.get_worker_info().dataset.root = {"action": ACTIONS}


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(ConcatDataset([InMemory(), Subset(ByEpoch(), [3])]), 2),
        lambda: DataLoader(ConcatDataset([InMemory(), Subset(InMemory(Noisy()), [3])] * 2), 2),
        lambda: DataLoader(Windows(None), 2, num_workers=1, worker_init_fn=open_files),
    ],
    ids=["one part follows the epoch", "a small part is random", "workers open the files"],
)
def test_a_dataset_that_one_reading_would_not_capture_is_not_stored(make):
    found = advice(make(), free_memory=2**30, modules=encoder(True))
    assert not [line for line in found.values() if "fastpipe" in line.partition("#")[0]]


@pytest.mark.usefixtures("never_short_of_time")
@pytest.mark.parametrize("augments", [False, True])
def test_features_are_not_stored_where_the_step_augments(augments):
    model = nn.Sequential(nn.Linear(14, 4).requires_grad_(False), nn.Linear(4, 1)).double()

    def step(batch):
        actions = batch["action"].double().mul_(2)
        shuffled = actions[:, torch.randperm(50)]
        model(shuffled if augments else actions).sum().backward()

    loader = DataLoader(InMemory(), 2)
    found = fastpipe.diagnose(loader, step, model=model, seconds=0.1, log=None).measurements.modules
    slow = [replace(module, forward=0.01) for module in found if not module.is_root]
    assert advice(loader, modules=slow)["frozen-module"].startswith("#") == augments


def test_values_that_xarray_scales_are_not_to_be_read_raw():
    xarray = pytest.importorskip("xarray")
    encoding = {"action": {"scale_factor": 0.5, "dtype": "int16", "_FillValue": -1}}
    stored = xarray.Dataset({"action": (("time", "joint"), np.tile(ACTIONS, (10, 1)))})
    stored.to_zarr("x.zarr", encoding=encoding, consolidated=False)

    class Scaled(Windows):
        def __getitem__(self, index):
            return self.root["action"][index].values

    loader = DataLoader(Scaled(xarray.open_zarr("x.zarr", chunks=None, consolidated=False)), 2)
    line = advice(loader)["zarr-decoding"]
    assert line.startswith("#") and "open_arrays" not in line
    ours = pasted("loader = " + line.partition(": ")[2].replace("...", "2"), path="x.zarr").loader
    assert torch.equal(next(iter(ours))["action"].double(), next(iter(loader)).double())


def test_a_line_for_our_dataloader_does_not_bring_back_torchs():
    found = advice(fastpipe.DataLoader(InMemory(), 2))
    assert found["too-few-workers"].startswith("fastpipe.DataLoader(")
    assert found["small-batch"].startswith("fastpipe.DataLoader(")


def test_the_samples_behind_our_workers_are_studied():
    loader = fastpipe.DataLoader(Windows(write_zarr()[1]), 2, num_workers=1)
    assert "open_arrays(path)" in advice(loader)["zarr-decoding"]


def test_a_store_from_to_zarr_is_not_to_be_copied_again():
    stored = fastpipe.to_zarr(InMemory(), "a.zarr")
    for loader in (fastpipe.ChunkLoader(stored, 2), DataLoader(stored, 2, num_workers=0)):
        assert "to_zarr" not in str(advice(loader, waiting=0.0))


def test_cached_features_keep_their_windows():
    def encode(batch):
        return {"action": batch["action"], "features": batch["image"] * 3}

    fastpipe.to_zarr({"action": ACTIONS, "image": ACTIONS + 1}, "a.zarr")
    loader = DataLoader(fastpipe.ChunkDataset("a.zarr", windows={"action": range(50)}), 2)
    lines = advice(loader, modules=encoder(True))["frozen-module"]
    assert epoch(pasted(lines, loader=loader, encode=encode).loader) == epoch(map(encode, loader))


def test_decoded_dir_gives_the_same_batches(tmp_path):
    rows = np.indices((512, 64), "f4")[0]
    zarr.open("r.zarr", mode="w", shape=rows.shape, chunks=(8, 64), dtype="f4")[:] = rows
    arguments = "'r.zarr', 64, memory='64KiB'"
    loader = pasted(f"loader = fastpipe.ChunkLoader({arguments})").loader
    ours = pasted("loader = " + advice(loader)["decoded-dir"].replace("...", arguments)).loader
    assert epoch(ours) == epoch(ours) == epoch(loader)
    assert any((tmp_path / "decoded").iterdir())
    assert "decoded-dir" not in advice(ours)


@pytest.mark.parametrize(
    ("as_bytes", "augment"), [(False, None), (True, lambda image: image.flip(-1))]
)
def test_lerobots_own_class_is_replaced(tmp_path, as_bytes, augment):
    pytest.importorskip("av"), pytest.importorskip("pyarrow")
    from tests.formats.lerobot_sets import CAMERA, write_dataset

    class LeRobotDataset(Dataset):
        """Stands in for LeRobot's, with the attributes that it keeps."""

        __module__ = "lerobot.datasets.lerobot_dataset"
        repo_id, root, episodes = "me/pick", tmp_path / "pick", (1,)
        delta_timestamps = {"action": [0, 1 / 30]}  # noqa: RUF012

        def __init__(self):
            self.image_transforms = augment
            self.inner = fastpipe.LeRobotDataset(
                "", self.root, [1], delta_timestamps=self.delta_timestamps, return_uint8=as_bytes
            )

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            sample = self.inner[index]
            return sample | {CAMERA: augment(sample[CAMERA])} if augment else sample

    write_dataset(tmp_path / "pick", lengths=(3, 4))
    loader = DataLoader(LeRobotDataset(), 2)
    ours = pasted(advice(loader)["lerobot-decoding"], loader=loader).loader
    assert type(ours.dataset) is fastpipe.LeRobotDataset
    assert epoch(ours) == epoch(loader)


def test_the_remaining_lines_run(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    monkeypatch.setattr(torch, "compile", lambda model, mode=None: model)  # it takes seconds
    calls = [*step_findings._SYNCHRONISATION_REMEDIES, ".item()", ".item() inside tqdm"]
    reports = [report_on(case[1]) for case in CASES] + [
        report_on(launch_bound(synchronisations=[Synchronisation(call, "a.py", 1, "", 1)]))
        for call in calls
    ]
    run_above = ("decoding", "preload", "decoded-dir", "frozen-module", "slow-loader", "contention")
    changes = {it.change for r in reports for it in r.findings if not it.name.endswith(run_above)}
    assert len(changes) > 20
    loader, x = DataLoader(InMemory()), torch.tensor([1.0, -2.0])
    for change in changes:
        if change.startswith(("py-spy", "top", "nvidia-smi", "unset", "TORCH_LOGS")):
            assert shlex.split(change, comments=True)
            continue
        if '"cuda"' in change:
            compile(change, "advice", "exec")
            continue
        kept = "loader.dataset" + ", num_workers=1" * ("..., persistent" in change)
        code = change.replace("DataLoader(...", f"loader = DataLoader({kept}")
        model = nn.ModuleDict({"policy": nn.ModuleDict({"encoder": nn.Linear(2, 2)})})
        after = pasted(
            code.replace("(...", "(model.parameters()"), loader=loader, model=model, device="cpu",
            images=torch.tensor([255], dtype=torch.uint8), tensor=x, x=x, mask=x > 0,
            total=0, value=x, condition=x > 0, a=x, b=x,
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
