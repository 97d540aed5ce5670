import dataclasses
import enum
import json
import shutil
import warnings
from collections import namedtuple
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import Subset

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    FastpipeWarning,
    PreloadedDataset,
    StoreError,
    open_arrays,
    to_zarr,
)
from fastpipe.formats.zarr.written import ATTRIBUTE, stored_keys
from tests.convert.datasets import Pictures, assert_same_samples

pytestmark = pytest.mark.filterwarnings(
    "error::fastpipe.FastpipeWarning", "error:.*Zarr V3 specification"
)
FIXTURES = Path(__file__).parent / "fixtures"

STRUCTURES = {
    "lone": lambda i: torch.tensor([i, -3.5 * i]),
    "one-tuple": lambda i: (i,),
    "nested": lambda i: {"z": {"b": np.int16(i), "a": (i / 3, i % 2 == 0)}, 7: np.zeros((2, 3))},
    "text": lambda i: {"name": "é" * i, "blob": b"\0" * i, "nan": np.float32("nan")},
    "hostile names": lambda i: {
        name: i + number
        for number, name in enumerate(["../up", "A", "a", "", "zarr.json", ".zarray", "nul", "图"])
    },
    "dtypes": lambda i: tuple(
        np.full(2, i, dtype) for dtype in ("u1", "u2", "i1", "i8", "f2", "f8", "c8", "?")
    ),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_samples_keep_their_structure_and_values(tmp_path, structure):
    samples = [STRUCTURES[structure](index) for index in range(9)]
    assert_same_samples(to_zarr(samples, tmp_path / "out.zarr", batch_size=4), samples)
    assert_same_samples(ChunkDataset(tmp_path / "out.zarr"), samples)
    assert [path.name for path in tmp_path.iterdir()] == ["out.zarr"]


@pytest.mark.parametrize(("batch_size", "num_workers"), [(1, 0), (7, 0), (7, 2), (500, 0)])
def test_other_tools_read_the_store(tmp_path, small_chunks, batch_size, num_workers):
    source = Pictures()
    to_zarr(source, tmp_path / "out.zarr", batch_size=batch_size, num_workers=num_workers)
    group = zarr.open_group(str(tmp_path / "out.zarr"), mode="r")
    np.testing.assert_array_equal(group["data/0"][:], source.images)
    np.testing.assert_array_equal(group["data/1"][:], np.arange(100) % 7)
    assert group["data/0"].chunks == (8, 6, 5, 3)


def test_named_tuples_and_dataclasses_become_tuples_and_dicts(tmp_path):
    pair, record = namedtuple("Pair", "x y"), dataclasses.make_dataclass("Record", ["pair"])
    written = to_zarr([record(pair(1, 2))], tmp_path / "out.zarr")
    assert written[0] == {"pair": (1, 2)}


@pytest.mark.parametrize("count", [2, 3])  # with as many samples as values, a mix-up would fit
def test_text_is_never_transposed(tmp_path, count):
    word = enum.Enum("Word", {"YES": "yes"}, type=str).YES
    pairs = [(f"a{index}", f"b{index}".encode()) for index in range(count)]
    for name, (samples, expected) in enumerate(
        [(pairs, pairs), ([(word, word)] * count, [("yes", "yes")] * count)]
    ):
        for dataset in (to_zarr(samples, tmp_path / str(name)), PreloadedDataset(samples)):
            assert [dataset[index] for index in range(count)] == expected
    names = np.array([["a", "b"], ["c", "d"], ["e", "f"]])[:count]
    paths = [{"pair": (Path(one), Path(other))} for one, other in names]
    for source in (names, list(names), paths, {"pair": (names[:, 0], names[:, 1])}):
        with pytest.raises(TypeError, match="key of its own"):
            PreloadedDataset(source)


def test_a_list_of_text_is_not_squeezed_into_one_width():
    assert PreloadedDataset({"x": [[b"a\0"], [b"bc"]]})[0] == {"x": [b"a\0"]}
    assert PreloadedDataset({"x": list(np.array(["a", "b"]))})[1] == {"x": "b"}
    with pytest.raises(TypeError, match="neither numbers nor text"):
        PreloadedDataset({"x": ["a", 1]})


def test_image_files_and_hdf5(tmp_path):
    image, h5py = pytest.importorskip("PIL.Image"), pytest.importorskip("h5py")
    pixels = Pictures(5).images
    written = to_zarr([image.fromarray(frame) for frame in pixels], tmp_path / "images.zarr")
    assert_same_samples(written, pixels)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = pixels
        written = to_zarr({"x": file["x"]}, tmp_path / "hdf5.zarr", batch_size=2)
    assert_same_samples(written, [{"x": frame} for frame in pixels])


@pytest.mark.skipif(not hasattr(numcodecs.Zstd(), "checksum"), reason="numcodecs 0.12 writes none")
def test_damage_to_the_store_is_noticed(tmp_path):
    written = to_zarr(Pictures(), tmp_path / "out.zarr")
    files = [path for path in (tmp_path / "out.zarr/data/0").rglob("*") if path.is_file()]
    chunk = max(files, key=lambda path: path.stat().st_size)
    stored = bytearray(chunk.read_bytes())
    stored[len(stored) // 2] ^= 1
    chunk.write_bytes(stored)
    with pytest.raises(StoreError):
        next(iter(ChunkLoader(written)))
    chunk.unlink()
    with pytest.raises((StoreError, FileNotFoundError)):
        next(iter(ChunkLoader(written)))
    with pytest.raises(StoreError, match="to_zarr wrote every chunk"):
        next(iter(ChunkLoader(tmp_path / "out.zarr")))
    with pytest.raises(StoreError, match="to_zarr wrote every chunk"):
        open_arrays(tmp_path / "out.zarr")["data/0"][0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no chunk at all")
        assert not ChunkDataset(tmp_path / "out.zarr", missing="ignore")[0][0].any()


def test_the_transform_runs_once_without_gradients(tmp_path):
    layer, reused, seen = torch.nn.Linear(3, 2), torch.empty(8, 2), []

    def transform(batch):
        seen.append((len(batch[0]), torch.is_grad_enabled()))
        features = layer(batch[0][:, 0, 0].float())
        return {"reused": reused[: len(features)].copy_(features), "half": features.bfloat16()}

    source = Pictures(20)
    written = to_zarr(source, tmp_path / "out.zarr", transform=transform, batch_size=8)
    assert seen == [(8, False), (8, False), (4, False)]
    (batch,) = ChunkLoader(written, 20)
    expected = layer(torch.from_numpy(source.images[:, 0, 0]).float())
    torch.testing.assert_close(batch["reused"], expected)
    assert batch["half"].equal(batch["reused"].bfloat16().float())


def test_the_transform_gets_its_batches_on_the_device(tmp_path):
    def transform(batch):
        return [batch.device.type] * len(batch)

    assert to_zarr(torch.ones(3), tmp_path / "o", transform=transform, device="meta")[2] == "meta"


@pytest.mark.gpu
def test_a_transform_on_cuda(tmp_path):
    values, two = torch.arange(100), torch.tensor([2], device="cuda")
    written = to_zarr(values, tmp_path / "out.zarr", transform=two.mul, device="cuda")
    assert_same_samples(written, values * 2)


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda x: x[:1], ValueError, "one row for each sample"),
        (lambda x: x.sum(), ValueError, "one row for each sample"),
        (lambda x: x.float() if x[0] else x, ValueError, r"float32 .* samples 4 to 7, and int64"),
        (lambda x: torch.zeros(4, int(x[0]) + 1), ValueError, r"shape \(5,\) in the batch"),
        (lambda x: {int(x[0]): x}, ValueError, "same structure"),
        (lambda x: None, TypeError, "cannot be stored: it is NoneType"),
        (lambda x: {"x": x, "info": {}}, ValueError, "empty dict"),
        (lambda x: {1.5: x}, TypeError, "strings or integers as keys"),
        ("flip", TypeError, "must map a batch"),
    ],
)
def test_a_wrong_transform_is_explained(tmp_path, transform, error, message):
    with pytest.raises(error, match=message):
        to_zarr(torch.arange(8), tmp_path / "out.zarr", transform=transform, batch_size=4)
    assert not (tmp_path / "out.zarr").exists()


def test_freezing_randomness_is_refused_unless_allowed(tmp_path):
    class Jittered(Pictures):
        def __getitem__(self, index):
            return torch.rand(1)

    with pytest.raises(ValueError, match="differs between two reads"):
        to_zarr(Jittered(), tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())
    assert len(to_zarr(Jittered(), tmp_path / "a.zarr", allow_random=True)) == 100


@pytest.mark.parametrize("hide", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
@pytest.mark.parametrize("layer", [torch.nn.Dropout, lambda: torch.nn.BatchNorm1d(2, eps=1e-12)])
def test_a_module_in_training_mode_is_refused_before_it_runs(tmp_path, layer, hide):
    model, rows = torch.nn.Sequential(layer()), torch.full((40, 2), 3.0)
    with pytest.raises(ValueError, match=r"Call \.eval\(\)"):
        to_zarr(rows, tmp_path / "a.zarr", transform=hide(model))
    assert_same_samples(to_zarr(rows, tmp_path / "a.zarr", transform=hide(model.eval())), rows)
    to_zarr(rows, tmp_path / "b.zarr", transform=hide(model.train()), allow_random=True)


@pytest.mark.parametrize(
    "arguments",
    [
        {"windows": {"action": range(5), "cam*": [-1, 0]}},
        {"windows": {"action": range(5)}, "pad": True, "pad_mode": "zeros", "with_index": True},
        {"keys": ("cam0", "action", "action"), "windows": {"action": [0, 2]}, "pad": (0, 1)},
        {"keys": "action", "windows": {"action": range(3)}},
        {"keys": {"a": {"x": "state"}, "b": {"x": "action"}}, "windows": {"b/x": range(4)}},
    ],
    ids=str,
)
def test_a_zarr_dataset_is_written_as_rows_and_keeps_its_windows(tmp_path, robot, arguments):
    source = ChunkDataset(robot, **arguments).select_episodes([0, 2, 3])
    written = to_zarr(source, tmp_path / "out.zarr", batch_size=7)
    assert_same_samples(written, source)
    assert written.episode_ends.tolist() == source.episode_ends.tolist()
    arrays = zarr.open_group(str(tmp_path / "out.zarr"), mode="r")["data"].arrays()
    assert {array.shape[0] for _, array in arrays} == {source.episode_ends[-1]}
    assert_same_samples(ChunkDataset(tmp_path / "out.zarr"), source.unwindowed())


def test_windows_follow_names_through_a_transform(tmp_path, robot):
    def summarise(batch):
        return {"cam0_mean": batch["cam0"].float().mean((-3, -2)), "action": batch["action"]}

    windows = {"cam*": [-1, 0], "action": range(4), "state": [0, 1]}
    source = ChunkDataset(robot, windows=windows, pad_mode={"state": "zeros"})
    written = to_zarr(source, tmp_path / "out.zarr", transform=summarise)
    assert_same_samples(written, [summarise(source[index]) for index in range(len(source))])
    with pytest.raises(ValueError, match=r"names 'cam\*'.*\['image'\] needs a window"):
        to_zarr(source, tmp_path / "b.zarr", transform=lambda batch: {"image": batch["cam0"]})


@pytest.mark.parametrize("pad", [False, True, (6, 6)])
def test_a_store_keeps_a_selection_of_windows(tmp_path, robot, pad):
    sampling = {"keys": ["action"], "windows": {"action": range(3)}, "pad": pad}
    whole = ChunkDataset(robot, **sampling)
    source, path = whole.select([0, 4, 4, len(whole) - 1]), tmp_path / "out.zarr"
    assert_same_samples(to_zarr(source, path), source)
    assert_same_samples(ChunkDataset(path, **sampling), source)
    joined = ChunkDataset([path, robot, path], **sampling)
    assert_same_samples(joined, torch.utils.data.ConcatDataset([source, whole, source]))


def test_a_stored_selection_opens():
    path = FIXTURES / "version_2_selection.zarr"
    assert [x.tolist() for x in ChunkDataset(path, "x", windows={"x": [0, 1]})] == [[2, 3], [4, 5]]
    with pytest.raises(ValueError, match="fit at none of their anchors"):
        ChunkDataset(path, windows={"x": range(5)})


def test_a_value_that_keeps_its_place_keeps_its_window(tmp_path, robot):
    def summarise(batch):
        return {"mean": batch[0].float().mean((-3, -2))}, batch[1]

    source = ChunkDataset(robot, ("cam0", "action"), windows={"action": range(4)})
    written = to_zarr(source, tmp_path / "out.zarr", transform=summarise)
    assert_same_samples(written, [summarise(source[index]) for index in range(len(source))])


def test_windows_that_must_be_written_are_warned_of(tmp_path, robot):
    windowed = ChunkDataset(robot, ["action"], windows={"action": range(5)})
    with pytest.warns(FastpipeWarning, match="'action' 5 times"):
        to_zarr(Subset(windowed, [9, 2, 20]), tmp_path / "a.zarr")
    with pytest.warns(FastpipeWarning, match=r"sample\['action'\] 5 times"):
        to_zarr([windowed[index] for index in range(30)], tmp_path / "b.zarr")


def test_a_subclass_keeps_its_own_samples(tmp_path, robot):
    class Doubled(ChunkDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    source = Doubled(robot, "state")
    assert_same_samples(to_zarr(source, tmp_path / "out.zarr"), source)


@pytest.mark.parametrize("store", ["version_1_zarr_2.zarr", "version_1_zarr_3.zarr"])
def test_stores_of_earlier_releases_open(store):
    dataset = ChunkDataset(FIXTURES / store, windows={"step": [0, 1]}, missing="raise")
    assert dataset.episode_ends.tolist() == [2, 5]
    assert len(dataset) == 3
    sample = dataset[1]
    assert list(sample) == ["step", "pair"]
    assert sample["step"].tolist() == [2, 3]
    assert sample["pair"][0].equal(torch.tensor([2.0, 0.5]))
    assert sample["pair"][1] == "row 2"


def test_a_newer_format_is_refused(tmp_path):
    store = shutil.copytree(FIXTURES / "version_1_zarr_2.zarr", tmp_path / "newer.zarr")
    attributes = json.loads((store / ".zattrs").read_text())
    attributes[ATTRIBUTE]["version"] = 3
    (store / ".zattrs").write_text(json.dumps(attributes))
    with pytest.raises(StoreError, match="newer fastpipe"):
        ChunkDataset(store)


@pytest.mark.parametrize(
    "record", [3, {}, *({"version": 1, "complete": True, "keys": k} for k in (1, {"dict": [[1]]}))]
)
def test_a_damaged_attribute_is_refused(record):
    with pytest.raises(StoreError, match="damaged"):
        stored_keys({ATTRIBUTE: record}, "here")
