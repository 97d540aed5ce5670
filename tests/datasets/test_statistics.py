"""`stats`, and the Normalize transform made from them."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, Normalize
from fastpipe.datasets import statistics
from tests.datasets.stores import write_store

FIXTURES = Path(__file__).with_name("fixtures")
RANDOM = np.random.RandomState(0)
ARRAYS = {
    "state": np.c_[RANDOM.normal(5, 3, (900, 2)), np.full(900, 0.1)].astype("f4"),
    "time": 1.7e9 + np.arange(900) / 1000,
    "image": RANDOM.randint(0, 256, (900, 4, 4, 3)).astype("u1"),
    "done": RANDOM.rand(900) < 0.2,
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("stats") / "s", ARRAYS, 64, [300, 500, 900])
    return ChunkDataset(store, {"obs": {"q": "state"}, "time": "time"}, windows={"q": range(9)})


@pytest.mark.parametrize(("name", "array"), [("q", "state"), *((n, n) for n in ARRAYS)])
def test_stats_cover_this_datasets_rows_and_read_one_array(
    dataset, decoded, monkeypatch, name, array
):
    monkeypatch.setattr(statistics, "_MOST_BATCH_ROWS", 50)
    values = np.delete(ARRAYS[array], slice(300, 500), axis=0).astype("f8")
    stats = dataset.select_episodes([0, 2]).stats([name])[name]
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    expected = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0)}
    expected |= {"max": values.max(0), "q01": low, "q99": high}
    assert list(stats) == list(expected)
    for figure, value in stats.items():
        np.testing.assert_allclose(value, expected[figure], rtol=1e-5, atol=1e-7)
        assert value.dtype == (torch.float64 if name == "time" else torch.float32)
    assert {stored.rsplit("/", 1)[1] for stored, _ in decoded} == {array}


def test_large_arrays_get_exact_moments_and_sampled_quantiles(dataset, monkeypatch):
    monkeypatch.setattr(statistics, "QUANTILE_BYTES", ARRAYS["image"].nbytes // 4)
    stats = dataset.stats("image", last_axes=1)["image"]
    np.testing.assert_allclose(stats["mean"], ARRAYS["image"].mean((0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(stats["q99"], [253] * 3, atol=2)


@pytest.mark.parametrize("mode", ["meanstd", "minmax", "quantile"])
def test_normalize_scales_inverts_and_survives_saving(dataset, tmp_path, mode):
    normalize = Normalize(dataset.stats(["q", "time"]), mode)
    (batch,) = ChunkLoader(dataset.unwindowed(), 900)
    scaled = normalize(batch)
    state = scaled["obs"]["q"]
    assert torch.equal(state[:, 2], torch.zeros(900))  # the constant dimension
    for value in (state[:, 0], scaled["time"]):
        figures = {
            "meanstd": [value.mean() - 1, value.std(correction=0)],
            "minmax": [value.min(), value.max()],
            "quantile": [value.quantile(0.01), value.quantile(0.99)],
        }
        np.testing.assert_allclose(figures[mode], [-1, 1], atol=1e-4)
    torch.testing.assert_close(normalize.inverse(scaled), batch)
    normalize.save(tmp_path / "n.json")
    for loaded in (Normalize.load(tmp_path / "n.json"), pickle.loads(pickle.dumps(normalize))):
        torch.testing.assert_close(loaded(batch), scaled, rtol=0, atol=0)


def test_normalize_takes_tuples_lone_tensors_and_other_devices():
    figures = {"mean": [1.0, 2.0], "std": [2.0, 4.0]}
    value = torch.tensor([[3, 10]], dtype=torch.uint8)
    assert Normalize({"a": figures})(value).tolist() == [[1, 2]]
    assert [part.tolist() for part in Normalize({1: figures})([value, value])] == [
        [[3, 10]],
        [[1, 2]],
    ]
    result = Normalize({"a": figures})({"a": value.to("meta", torch.bfloat16)})["a"]
    assert (result.device.type, result.dtype) == ("meta", torch.bfloat16)


def test_normalize_never_skips_a_name_in_silence():
    figures = {"mean": [0.0, 0.0], "std": [1.0, 1.0]}
    normalize = Normalize({"a": figures, "b": figures})
    with pytest.warns(FastpipeWarning, match=r"\['b'\]"):
        normalize({"a": torch.zeros(2)})
    with pytest.raises(ValueError, match=r"the batch holds \['c'\]"):
        normalize({"c": torch.zeros(2)})
    with pytest.raises(ValueError, match="does not end in the shape"):
        normalize({"a": torch.zeros(5, 1)})
    with pytest.raises(ValueError, match="finite 'std'"):
        Normalize({"a": {"mean": 0.0, "std": float("nan")}})
    with pytest.raises(ValueError, match="mode names 'x'"):
        Normalize({"a": figures}, {"x": "minmax"})


def test_saved_statistics_keep_opening():
    normalize = Normalize.load(FIXTURES / "normalize-v1.json")
    scaled = normalize({"state": torch.tensor([3.0, 7.0]), "action": torch.tensor([4.0])})
    assert (scaled["state"].tolist(), scaled["action"].tolist()) == ([1, 2], [1])
    with pytest.raises(ValueError, match="Upgrade fastpipe"):
        Normalize.from_state_dict({**normalize.state_dict(), "version": 4})


def test_a_released_pickle_gives_the_same_values():
    saved = pickle.loads((FIXTURES / "normalize-pickle-v1.pkl").read_bytes())
    normalize, batch = saved["normalize"], {n: torch.tensor(v) for n, v in saved["batch"].items()}
    for loaded in (normalize, Normalize.from_state_dict(normalize.state_dict())):
        assert {name: value.tolist() for name, value in loaded(batch).items()} == saved["scaled"]


@pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
@pytest.mark.parametrize(
    ("mode", "figures"),
    [
        ("quantile", {"q01": [-5e-7, -2], "q99": [5e-7, 2], "min": [-1e-6, -3], "max": [1.0, 3]}),
        ("meanstd", {"mean": [0.0, 0], "std": [1e-4, 2], "min": [-1.0, -3], "max": [1e-3, 3]}),
        ("meanstd", {"mean": [90.0, 0], "std": [8e-6, 2]}),
    ],
)
def test_a_nearly_idle_joint_is_not_blown_up(mode, figures):
    normalize = Normalize({"a": figures}, mode)
    moved = torch.tensor([figures.get("mean", [0])[0] + 1, 2.0])
    for each in (normalize, Normalize.from_state_dict(normalize.state_dict())):
        assert each(moved).tolist() == [1, 1]
    assert Normalize({"a": figures}, mode, least_spread=0)(moved)[0] > 1000


def test_what_may_be_rest_or_an_outlier_is_refused_with_both_cures():
    stats = {"a": {"q01": -0.01, "q99": 0.01, "min": -0.02, "max": 90.0}}
    with pytest.raises(ValueError, match=r"least_spread=0\.$") as caught:
        Normalize(stats, "quantile")
    advised = float(re.search(r"least_spread=(\S+)\. ", str(caught.value))[1])
    assert Normalize(stats, "quantile", least_spread=advised)(torch.tensor(90.0)) == 90


def test_saved_statistics_of_version_3_spare_an_idle_joint():
    normalize = Normalize.load(FIXTURES / "normalize-v3.json")
    assert normalize(torch.tensor([2.0, 2.0])).tolist() == [0.5, 1]


@pytest.mark.filterwarnings("ignore:(All-NaN|Mean of empty|Degrees of freedom)")
@pytest.mark.parametrize("last_axes", [None, 0])
def test_statistics_pass_over_gaps(tmp_path, monkeypatch, last_axes):
    monkeypatch.setattr(statistics, "_MOST_BATCH_ROWS", 50)
    values = np.random.RandomState(1).normal(5, 3, (300, 5))
    values[:120, 0] = values[::7, 1] = values[150:, 2] = values[:, 3] = np.nan
    stats = ChunkDataset(write_store(tmp_path / "s", {"x": values}, 64)).stats(
        "x", last_axes=last_axes
    )
    axis = 0 if last_axes is None else None
    expected = [f(values, axis) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    expected += list(np.nanquantile(values, [0.01, 0.99], axis))
    np.testing.assert_allclose(torch.stack([*stats["x"].values()]), expected)
    scaled = Normalize(stats)(torch.from_numpy(values))
    np.testing.assert_allclose(scaled, (values - expected[0]) / expected[1])


def test_saved_statistics_of_version_2_keep_their_least_spread():
    normalize = Normalize.load(FIXTURES / "normalize-v2.json")
    assert normalize(torch.tensor([3.0, 3.0])).tolist() == [2, 1]


def test_quantiles_of_integers_do_not_overflow(tmp_path):
    store = write_store(tmp_path / "s", {"x": np.array([-30000] + [30000] * 50, "i2")}, 10)
    assert ChunkDataset(store).stats("x")["x"]["q01"] == 0


def test_results_have_useful_types():
    normalize = Normalize({"a": {"mean": torch.tensor(300.0).double(), "std": 1.0}})
    assert normalize(torch.tensor([301])).dtype == torch.float32
    assert normalize.inverse(torch.tensor([0.25], dtype=torch.bfloat16)).tolist() == [300.25]
