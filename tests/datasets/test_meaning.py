"""Values whose bytes are right, but which would mean something else."""

import pickle

import numpy as np
import pytest
import torch

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    PreloadedDataset,
    PreloadedLoader,
    StoreError,
    to_zarr,
)
from tests.datasets.stores import write_named, write_store
from tests.device.support import assert_same
from tests.formats.helpers import edit_json

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
CUBE = ("time", "y", "x")


@pytest.mark.parametrize("engine", ["zarr 2", "zarr 3"])
def test_decoded_values_equal_xarrays_source_by_source(tmp_path, engine):
    pytest.importorskip("zarr", "3")
    xarray = pytest.importorskip("xarray")
    paths = [tmp_path / f"p{part}" for part in range(2)]
    for part, path in enumerate(paths):
        values = ("time", np.array([280.5, np.nan, 271.25, 3 + part]))
        times = np.datetime64("2020-01-01", "ns") + (np.arange(4) + 4 * part).astype("m8[D]") // (
            1 + part
        )
        encoding = {
            "packed": {
                "dtype": "i2",
                "scale_factor": 0.01 * (1 + part),
                "add_offset": 200.0,
                "_FillValue": -9,
            },
            "floats": {"dtype": "f4", "_FillValue": -9999.9},
            "counts": {"dtype": "u2", "_FillValue": 999},
            "missing": {"dtype": "f8", "missing_value": -1.0, "_FillValue": None},
        }
        data = xarray.Dataset(dict.fromkeys(encoding, values), {"time": times + part})
        data.to_zarr(path, encoding=encoding, zarr_format=int(engine[-1]), consolidated=False)
    expected = xarray.concat([xarray.open_zarr(p, consolidated=False) for p in paths], "time")
    dataset = pickle.loads(pickle.dumps(ChunkDataset(paths)))
    (batch,) = ChunkLoader(dataset, 8)
    assert batch.pop("time").tolist() == expected.time.values.astype("M8[ns]").astype("i8").tolist()
    assert len(batch) == 4
    for name, value in batch.items():
        assert value.numpy().dtype == expected[name].dtype
        np.testing.assert_array_equal(value, expected[name])
    assert_same(ChunkDataset(paths, decode_cf=True)[0], dataset[0])
    raw = ChunkDataset(paths, decode_cf=False)[0]["packed"]
    assert (raw, raw.dtype) == (8050, torch.int16)


@pytest.mark.parametrize(
    ("value", "attributes", "expected"),
    [
        (17522904.0, {"units": "hours since 1-1-1 00:00:0.0"}, "2000-01-01"),  # NCEP's, and Julian
        (1.5, {"units": "days since 2000-02-28", "calendar": "gregorian"}, "2000-02-29T12"),
        (30, {"units": "Minutes since 1992-10-8T15:15:42.5 -6:00"}, "1992-10-08T21:45:42.5"),
        (np.nan, {"units": "seconds since 1970-01-01 00:00:00Z"}, "NaT"),
        (-1, {"units": "s since 1970-01-01", "_FillValue": -1}, "NaT"),
    ],
)
def test_times_come_as_nanoseconds_since_1970(tmp_path, value, attributes, expected):
    store = write_named(tmp_path / "s", t=(["time"], [value], attributes))
    assert ChunkDataset(store, "t", decode_cf=True)[0] == np.datetime64(expected, "ns").astype("i8")
    assert ChunkDataset(store, "t")[0] == np.datetime64(expected, "ns").astype("i8")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"units": "days since 2000-01-01", "calendar": "noleap"}, "'noleap' calendar"),
        ({"units": "months since 2000-01-01"}, "cannot be given"),
        ({"units": "days since 2300-01-01"}, "outside the years"),
    ],
)
def test_times_that_nanoseconds_cannot_hold_are_refused(tmp_path, attributes, message):
    with pytest.raises(StoreError, match=message):
        ChunkDataset(write_named(tmp_path / "s", t=(["time"], [1], attributes)), decode_cf=True)[0]


@pytest.mark.parametrize(
    ("stored", "dtype", "attributes", "expected"),
    [
        ([2, 4], "i2", {"missing_value": "none", "scale_factor": "0.5"}, [1, 2]),
        ([2, -9], "i2", {"missing_value": "-9.0f", "add_offset": "N/A"}, [2, np.nan]),
        ([1, 50, 200], "f4", {"valid_range": [2, 100]}, [np.nan, 50, np.nan]),
        ([1, 50], "i2", {"valid_min": 2}, [np.nan, 50]),
        ([4, 400], "i2", {"valid_max": 300, "scale_factor": 0.5}, [2, np.nan]),
        ([4, 400], "i2", {"valid_range": [3.0, 300.0], "scale_factor": 0.5}, [np.nan, 200]),
        ([-7, -2], "i2", {"valid_range": [0, -6], "_Unsigned": "true"}, [65529, np.nan]),
        ([0, 255], "u1", {"valid_range": [0, 255]}, np.array([0, 255], "u1")),
        ([0, 1], "i1", {"dtype": "bool"}, np.array([False, True])),
        ([3, 4], "i4", {"units": "days since 1-1-1", "calendar": "noleap"}, np.array([3, 4], "i4")),
    ],
)
def test_attributes_are_applied_by_default(tmp_path, stored, dtype, attributes, expected):
    store = write_named(tmp_path / "s", v=(["time"], np.array(stored, dtype), attributes))
    (batch,) = ChunkLoader(store, 9, keys="v")
    np.testing.assert_array_equal(batch, expected, strict=isinstance(expected, np.ndarray))
    assert next(iter(ChunkLoader(store, 9, keys="v", decode_cf=False))).tolist() == stored


def test_a_scale_that_is_no_number_is_refused(tmp_path):
    store = write_named(tmp_path / "s", v=(["time"], [1], {"scale_factor": "1/100"}))
    with pytest.raises(StoreError, match=r"scale_factor '1/100'.*decode_cf=False"):
        ChunkDataset(store)


def test_zarrs_usual_fill_value_of_0_is_masked_only_when_asked(tmp_path):
    store = write_named(tmp_path / "s", v=(["time"], np.array([0], "u1")))
    edit_json(store / "v/.zarray", fill_value=0)
    assert ChunkDataset(store, "v")[0] == 0 and ChunkDataset(store, "v", decode_cf=True)[0].isnan()


@pytest.mark.parametrize("name", ["time_bnds", "edges"])
def test_time_bounds_take_the_units_of_their_time(tmp_path, name):
    time = ["time"], [1], {"units": "seconds since 1970-01-01", "bounds": name}
    store = write_named(tmp_path / "s", time=time, **{name: (["time", "nv"], [[1, 2]])})
    assert ChunkDataset(store, name)[0].tolist() == [10**9, 2 * 10**9]


def test_unsigned_bytes_and_attributes_that_change_nothing(tmp_path):
    store = write_named(
        tmp_path / "s",
        byte=(["time"], np.array([-2], "i1"), {"_Unsigned": "true"}),
        plain=(["time"], [1.5], {"_FillValue": "NaN", "units": "days", "scale_factor": 1.0}),
    )
    assert ChunkDataset(store, "byte", decode_cf=True)[0] == 254
    assert ChunkDataset(store, "plain")[0] == 1.5


@pytest.mark.parametrize("axes", [("y", "x"), ("time", "x", "y"), ("y", "x", "time")])
def test_axes_that_do_not_line_up_in_one_source(tmp_path, axes):
    odd = (axes, np.ones((4,) * len(axes)))
    store = write_named(tmp_path / "s", a=(CUBE, np.ones((4, 4, 4))), b=odd)
    with pytest.raises(StoreError, match=r"'b' has the axes.*length_of='a'"):
        ChunkDataset(store, ["a", "b"])
    if "time" in axes:
        with pytest.raises(StoreError, match=r"'b' (has the axes|may be .* along another axis)"):
            ChunkDataset(store)
    else:
        assert list(ChunkDataset(store)[0]) == ["a"]
    assert len(ChunkDataset(store, ["a", "b"], length_of="a")) == len(ChunkDataset(store, "a")) == 4


def test_a_window_is_not_laid_across_space(tmp_path):
    store = write_named(tmp_path / "s", a=(("y", "time"), np.ones((4, 4))))
    assert len(ChunkDataset(store)) == 4
    with pytest.raises(StoreError, match="no window is of time"):
        ChunkDataset(store, windows={"a": [0, 1]})


def test_named_axes_say_which_arrays_have_rows(tmp_path):
    static = {
        "land": (CUBE[1:], np.ones((4, 4))),
        "levels": (["level"], np.ones(9)),
        "time_bounds": (["number_of_time_bounds"], np.ones(2)),
    }
    step = CUBE, np.ones((1, 4, 4))
    assert list(ChunkDataset(write_named(tmp_path / "s", step=step, **static))[0]) == ["step"]
    with pytest.raises(StoreError, match="'wind' may be a stream at another rate"):
        ChunkDataset(write_named(tmp_path / "t", step=step, wind=(["time2"], np.ones(3))))


def test_pillows_other_modes():
    pillow = pytest.importorskip("PIL.Image")
    red = pillow.new("RGB", (2, 2), (255, 0, 0))
    for mode in ("CMYK", "YCbCr", "HSV", "RGBX"):
        pixel = PreloadedDataset([red.convert(mode)], "cpu")[0][0, 0]
        np.testing.assert_allclose(pixel, [255, 0, 0], atol=2)
    assert PreloadedDataset([pillow.new("L", (2, 2), 7).convert("P")], "cpu")[0][0, 0] == 7
    mask = pillow.new("P", (2, 2), 1)
    mask.putpalette([0, 0, 0, 255, 0, 0])
    with pytest.raises(TypeError, match="palette image"):
        PreloadedDataset([mask], "cpu")
    assert PreloadedDataset([np.array(mask)], "cpu")[0][0, 0] == 1


@pytest.mark.parametrize("episodes", ["run", "info/run", [4, 8, 12]])
def test_to_zarr_writes_episodes(tmp_path, episodes):
    rows = {"x": np.arange(12), "info": {"run": list("aaaabbbbcccc")}}
    assert to_zarr(rows, tmp_path / "a", episodes=episodes).episode_ends.tolist() == [4, 8, 12]
    assert len(ChunkDataset(tmp_path / "a", windows={"x": range(3)})) == 6


@pytest.mark.parametrize(("episodes", "message"), [("rnu", "Did you mean 'run'"), ([3], "rows, 4")])
def test_to_zarr_refuses_wrong_episodes_before_writing(tmp_path, episodes, message):
    with pytest.raises(ValueError, match=message):
        to_zarr({"run": np.arange(4)}, tmp_path / "a", episodes=episodes)
    assert not (tmp_path / "a").exists()


def test_to_zarr_writes_a_selection(tmp_path):
    store = write_store(tmp_path / "s", {"x": np.arange(12)}, 5, [4, 8, 12])
    rows = to_zarr(ChunkDataset(store, "x").select([2, 3, 4, 6]), tmp_path / "a")
    assert (list(map(int, rows)), rows.episode_ends.tolist()) == ([2, 3, 4, 6], [2, 3, 4])
    windows = ChunkDataset(store, windows={"x": [0, 1]}, pad=True, masks=False).select([3, 9])
    assert_same(list(to_zarr(windows, tmp_path / "b")), list(windows))


@pytest.mark.parametrize("transform", [None, dict])
def test_to_zarr_writes_a_list_of_numbers_as_one_array(tmp_path, transform):
    samples = [
        {"ids": [n * at for at in range(128)], "box": [[n, n or 0.5]] * 2, "pair": (n, 1)}
        for n in range(3)
    ]
    written = to_zarr(samples, tmp_path / "a", transform=transform)[2]
    assert (written["ids"].tolist(), written["box"].tolist()) == (
        samples[2]["ids"],
        samples[2]["box"],
    )
    assert written["pair"] == (2, 1)
    assert to_zarr([list(range(128))], tmp_path / "b")[0].shape == (128,)
    assert to_zarr([[1, 2]], tmp_path / "c")[0] == (1, 2)


def test_to_zarr_keeps_a_selections_anchors_when_a_window_is_lost(tmp_path):
    store = write_store(tmp_path / "s", {"x": np.arange(20), "y": np.arange(20)}, 4, [6, 12, 20])
    chosen = ChunkDataset(store, windows={"x": [0, 1], "y": [-2, 0]}).select([1, 7, 9])
    written = to_zarr(chosen, tmp_path / "a", transform=lambda batch: {"x": batch["x"]})
    assert [sample["x"].tolist() for sample in written] == [[3, 4], [15, 16], [17, 18]]


def test_to_zarr_finds_episodes_in_the_value_of_that_name(tmp_path):
    data = {"run": {"id": np.arange(4)}, "run_id": np.array([0, 0, 0, 1])}
    assert to_zarr(data, tmp_path / "a", episodes="run_id").episode_ends.tolist() == [3, 4]


def test_to_zarr_rounds_no_integer_to_join_it_with_floats(tmp_path):
    def transform(ids):
        return {"pair": [ids.float(), ids]}

    written = to_zarr(torch.tensor([2**24 + 1]), tmp_path / "a", transform=transform)
    assert int(written[0]["pair"][1]) == 2**24 + 1


def test_a_nested_key_has_one_name_after_to_zarr(tmp_path):
    written = to_zarr({"obs": {"state": np.arange(6.0)}}, tmp_path / "a")
    assert "obs/state" in repr(written)
    for name in ("obs/state", "state", "obs_state"):
        assert written.stats(name)[name]["max"] == 5
        assert len(ChunkDataset(tmp_path / "a", windows={name: [0, 1]})) == 5
        assert ChunkDataset(tmp_path / "a", [name], windows={name: [0, 1]})[0][name].tolist() == [
            0,
            1,
        ]


def test_any_format_is_preloaded_and_written_by_its_path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6))
    (batch,) = PreloadedLoader(tmp_path / "x.npy", 9, windows={"*": [0, 4]}, device="cpu")
    assert batch.tolist() == [[0, 4], [1, 5]]
    assert PreloadedDataset(str(tmp_path / "x.npy"), "cpu")[5] == 5
    assert to_zarr(tmp_path / "x.npy", tmp_path / "a", episodes=[2, 6]).episode_ends[0] == 2


def test_a_list_of_paths_is_joined_unless_a_transform_loads_them(tmp_path):
    paths = [str(tmp_path / f"{number}.npy") for number in range(2)]
    for number, path in enumerate(paths):
        np.save(path, [number] * 2)
    assert next(iter(PreloadedLoader(paths, 4))).tolist() == [0, 0, 1, 1]
    assert len(to_zarr(paths, tmp_path / "a")) == 4
    assert next(iter(PreloadedLoader(paths, 4, transform=tuple))) == tuple(paths)
    assert list(PreloadedDataset([".", "*", "a\0/*"])) == [".", "*", "a\0/*"]


def test_an_h5py_file_of_equally_long_episodes_is_a_source(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file["data/demo_0/x"], file["data/demo_1/x"] = [0, 1], [2, 3]
    with pytest.importorskip("h5py").File(tmp_path / "a.h5") as file:
        assert next(iter(PreloadedLoader(file, 4)))["x"].tolist() == [0, 1, 2, 3]
        assert to_zarr(file, tmp_path / "a").episode_ends.tolist() == [2, 4]


def test_packed_values_of_an_opened_group_are_decoded_as_by_its_path(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "f.h5", "w") as file:
        file["t"] = np.array([2, 4, 6], np.int16)
        file["t"].attrs["scale_factor"] = 0.5
    with pytest.importorskip("h5py").File(tmp_path / "f.h5") as file:
        for copy in (PreloadedDataset(file, "cpu"), to_zarr(file, tmp_path / "copy")):
            assert [float(copy[at]["t"]) for at in range(3)] == [1, 2, 3]


def test_preloading_keeps_targets_and_classes():
    source = torch.utils.data.TensorDataset(torch.arange(4))
    source.targets, source.classes = [1, 0, 0, 1], ["cat", "dog"]
    assert PreloadedLoader(source).dataset.targets == source.targets
    part = PreloadedDataset(torch.utils.data.Subset(PreloadedDataset(source), [3, 1]))
    assert (part.targets, part.classes) == ([1, 0], source.classes)
