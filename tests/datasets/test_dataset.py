"""What a sample is, and what wrong arguments say."""

import multiprocessing
import shutil

import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, StoreError
from tests.datasets.stores import numbered, write_array, write_group, write_store
from tests.processes import FRESH


@pytest.fixture
def store(tmp_path):
    arrays = {
        "cam0": numbered(30, 4),
        "cam1": numbered(30, 4, 100),
        "action": np.arange(30, dtype="f4"),
    }
    return write_store(tmp_path / "my data é.zarr", arrays, 7, [10, 14, 30])


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(as_lists, value))
    return value.tolist()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (None, {"action": 2.0, "cam0": [2] * 4, "cam1": [102] * 4}),
        ("action", 2.0),
        (("data/cam0", "action"), ([2] * 4, 2.0)),
        (["action"], {"action": 2.0}),
        (
            {"o": {"a": "action", "b": "action"}, "t": ("action",)},
            {"o": {"a": 2.0, "b": 2.0}, "t": (2.0,)},
        ),
    ],
)
def test_the_sample_mirrors_keys_and_batches_equal_default_collate(store, keys, expected):
    dataset = ChunkDataset(store, keys)
    assert as_lists(dataset[2]) == as_lists(dataset[-28]) == expected
    batch = next(iter(ChunkLoader(dataset, 4)))
    assert as_lists(batch) == as_lists(default_collate([dataset[n] for n in range(4)]))


def test_an_array_is_one_tensor(store):
    for source in (
        store / "data" / "cam0",
        zarr.open_array(str(store / "data" / "cam0"), mode="r"),
    ):
        assert ChunkDataset(source, windows={"*": [0, 2]})[1][:, 0].tolist() == [1, 3]
        assert ChunkDataset(source, windows={"cam0": [0, 2]})[1][:, 0].tolist() == [1, 3]


def test_a_lone_array_is_named_by_its_stem(store, tmp_path):
    np.save(tmp_path / "action.npy", np.arange(30))
    for source in (tmp_path / "action.npy", store / "data" / "action"):
        for keys in (None, "action"):
            assert ChunkDataset(source, keys, windows={"action": [0, 2]})[1].tolist() == [1, 3]


@pytest.mark.parametrize("name", ["wrist.mp4", "cam/7.jpg", "frame_0001.png", "obs/state.npy"])
def test_streams_beside_npy_files_are_not_left_out_unasked(tmp_path, name):
    np.save(tmp_path / "action.npy", np.arange(4))
    for other in ("LICENSE", "figure1.png", "notes/a.txt"):
        (tmp_path / other).parent.mkdir(exist_ok=True)
        (tmp_path / other).touch()
    assert len(ChunkDataset(tmp_path)) == 4
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(StoreError, match=rf"also holds {name}.*keys=\['action'\]"):
        ChunkDataset(tmp_path)
    assert len(ChunkDataset(tmp_path, ["action"])) == 4


def test_one_array_may_have_two_windows_and_a_name_beats_a_glob(store):
    keys = {"obs": {"x": "action"}, "next": {"x": "action"}, "act": "action"}
    windows = {"*": [-1, 0], "next/x": [1], "act": range(3)}
    modes = {"act": "zeros"}
    sample = ChunkDataset(store, keys, windows=windows, pad=True, pad_mode=modes)[13]
    assert as_lists(sample) == {
        "obs": {"x": [12, 13], "x_is_pad": [False, False]},
        "next": {"x": [13], "x_is_pad": [True]},
        "act": [13, 0, 0],
        "act_is_pad": [False, True, True],
    }


def test_stride_padding_stays_on_the_grid(store):
    dataset = ChunkDataset(
        store, "action", windows={"action": [-3, 0]}, pad=True, pad_mode="stride"
    )
    assert dataset[2].tolist() == [2, 2]


def test_episodes_may_be_given_in_any_form(store):
    def samples(episodes):
        return len(ChunkDataset(store, windows={"action": range(3)}, episodes=episodes))

    forms = [
        "auto",
        "meta/episode_ends",
        None,
        [15, 30],
        np.array([15, 30]),
        torch.tensor([15, 30]),
    ]
    assert [samples(form) for form in forms] == [24, 24, 28, 26, 26, 26]


def test_chosen_episodes_keep_their_numbers_and_rows(store):
    dataset = ChunkDataset(store, ["action"], with_index=True).select_episodes([2, 1])
    assert as_lists(dataset[4]) == {"action": 14, "episode_index": 2, "row_index": 14}
    assert (dataset.episode_numbers.tolist(), dataset.episode_ends.tolist()) == ([1, 2], [4, 20])
    with pytest.raises(ValueError, match="no episode 0"):
        dataset.select_episodes([0])


def test_split_takes_diffusion_policys_episodes(tmp_path):
    store = write_store(tmp_path / "s", {"x": numbered(412, 1)}, 100, np.arange(2, 413, 2))
    train, validation = ChunkDataset(store).split(0.02, seed=42)
    assert validation.episode_numbers.tolist() == [18, 90, 134, 157]
    assert (len(train), len(validation)) == (404, 8)
    assert ChunkDataset(store).split(0.01)[1].episode_numbers.tolist() == [204, 205]


def test_a_single_episode_is_cut_and_no_window_crosses(store):
    dataset = ChunkDataset(store, "action", windows={"action": [0, 1]}, episodes=None, pad=True)
    train, validation = dataset.split(0.2)
    assert (train[-1].tolist(), validation[0].tolist()) == ([23, 23], [24, 25])


def test_short_episodes_get_one_warning(store):
    with pytest.warns(FastpipeWarning, match="2 of 3 episodes give no sample") as caught:
        dataset = ChunkDataset(store, windows={"action": range(12)})
    assert [warning.filename for warning in caught] == [__file__]
    assert len(dataset) == 5


@pytest.mark.filterwarnings("error")
def test_small_side_arrays_are_left_out_however_many(tmp_path):
    rows = {"images": 900, "mean": 3, "std": 3, "goals": 90}
    store = write_store(tmp_path / "s", {name: numbered(n) for name, n in rows.items()}, 500)
    dataset = ChunkDataset(store)
    assert (len(dataset), list(dataset[0])) == (900, ["images"])
    assert repr(dataset).endswith("having no row for each frame: goals, mean, std")


@pytest.mark.parametrize("rows", [{"a": 9, "b": 5}, {"a": 300, "b": 300, "slower": 100}])
def test_an_ambiguous_row_count_lists_the_arrays(tmp_path, rows):
    store = write_store(tmp_path / "s", {name: numbered(n) for name, n in rows.items()}, 500)
    with pytest.raises(StoreError, match="not clear how many rows") as caught:
        ChunkDataset(store)
    assert all(f"{name!r} ({n} rows)" in str(caught.value) for name, n in rows.items())


def test_an_unreadable_array_stops_only_those_who_ask_for_it(store):
    (store / "data" / "cam1" / ".zarray").write_text("{")
    assert len(ChunkDataset(store, ["cam0"])) == 30
    with pytest.raises(StoreError, match="cam1"):
        ChunkDataset(store)


def test_length_attribute_hides_padding(tmp_path):
    stores = [
        write_store(tmp_path / f"e{rows}", {"x": numbered(10, 1)}, 4, attributes={"n": rows})
        for rows in (3, 10, 7)
    ]
    loader = ChunkLoader(tmp_path / "e*", 50, length_attribute="n")
    assert next(iter(loader))["x"][:, 0].tolist() == [*range(3), *range(7), *range(10)]
    (stores[0] / ".zattrs").write_text('{"n": 11}')
    with pytest.raises(StoreError, match=r"11.*10"):
        ChunkDataset(stores, length_attribute="n")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": numbered(5, 3), "y": numbered(5)}, r"disagree.*\(2,\).*\(3,\)"),
        ({"x": numbered(5, 2).astype("f4"), "y": numbered(5)}, "disagree.*int32.*float32"),
        ({"x": numbered(5, 2)}, "has no array 'y'"),
    ],
)
def test_joined_sources_must_agree(tmp_path, other, message):
    first = write_store(tmp_path / "a", {"x": numbered(8, 2), "y": numbered(8)}, 4)
    with pytest.raises(ValueError, match=message):
        ChunkDataset([first, write_store(tmp_path / "b", other, 4)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keys": ["actoin"]}, "no array 'actoin'. Did you mean 'action'"),
        ({"keys": []}, "keys must be"),
        (
            {
                "keys": {"action": "action", "action_is_pad": "cam0"},
                "windows": {"action": [0]},
                "pad": True,
            },
            "needs the name",
        ),
        ({"windows": {"cams": [0]}}, "matches nothing.*'cam0', 'cam1'"),
        ({"windows": {"action": 50}}, r"such as range\(50\)"),
        ({"windows": {"action": []}}, "must have 1 to 65536"),
        ({"windows": {"action": range(10**12)}}, "must have 1 to 65536"),
        ({"windows": {"cam*": [0], "*0": [1]}}, "both .* match 'cam0'"),
        ({"windows": {"action": range(17)}}, "no samples: a sample needs 17 rows.*has 16"),
        ({"pad": 3}, "pad must be"),
        ({"pad": (-1, 0)}, "0 or more"),
        ({"pad_mode": "zero"}, "Did you mean 'zeros'"),
        ({"missing": "skip"}, "'fill', 'raise'"),
        ({"episodes": [10, 5, 30]}, "entry 1 is 5 after 10"),
        ({"episodes": [10, 29]}, "29.*30"),
        ({"episodes": [10, 29], "keys": "cam0"}, "29.*30"),
        ({"episodes": [10.5, 30]}, "whole numbers"),
        ({"episodes": "meta/ends"}, "no array 'meta/ends'"),
        ({"length_attribute": "n"}, "no attribute 'n'"),
        ({"may_differ": True}, "may_differ must be names"),
        ({"keys": "cam0", "with_index": True}, "needs a dict sample"),
        ({"keys": ["cam0", "meta/episode_ends"]}, "has 3 rows, but 'cam0' has 30.*different rates"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"memory": "lots"}, "is not a size"),
        ({"memory": -1}, "is not a size"),
        ({"threads": -1}, "threads must be"),
        ({"rank": 2, "world_size": 2}, "must be below"),
        ({"transform": 3}, "transform must map"),
        ({"shufle": True}, "Did you mean 'shuffle'"),
        ({"sampler": [0], "shuffle": True}, "leave out shuffle"),
        ({"sampler": [0], "weights": [1]}, "drop weights"),
    ],
)
def test_wrong_arguments_raise_at_construction(store, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ChunkLoader(store, **arguments)


def test_other_datasets_are_pointed_elsewhere(store):
    class Doubled(ChunkDataset):
        def __getitem__(self, sample):
            return 2 * super().__getitem__(sample)

    with pytest.raises(TypeError, match=r"to_zarr.*PreloadedLoader"):
        ChunkLoader(TensorDataset(torch.zeros(3)))
    with pytest.raises(TypeError, match=r"fastpipe\.open_arrays.*fastpipe\.DataLoader"):
        ChunkLoader(Subset(TensorDataset(torch.zeros(3)), [0]))
    with pytest.raises(TypeError, match="overrides __getitem__"):
        ChunkLoader(Doubled(store, "action"))
    assert next(iter(DataLoader(Doubled(store, "action"), 3))).tolist() == [0, 2, 4]
    with pytest.raises(TypeError, match="Give pad to the ChunkDataset"):
        ChunkLoader(ChunkDataset(store), pad=True)


@pytest.mark.parametrize("argument", ["cache_dir", "decoded_dir"])
def test_a_cache_is_never_put_inside_a_source(store, argument):
    with pytest.raises(ValueError, match=f"{argument}=.* lies inside"):
        ChunkLoader(store, **{argument: store / "data" / "cache"})
    assert not (store / "data" / "cache").exists()


def test_a_bad_index_raises_what_python_expects(store):
    dataset = ChunkDataset(store, "action")
    assert len(list(dataset)) == 30
    with pytest.raises(TypeError, match="must be integers"):
        dataset[1.0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", FRESH])
def test_a_zip_works_inside_a_plain_dataloader(store, tmp_path, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    dataset = ChunkDataset(shutil.make_archive(tmp_path / "z", "zip", store), "cam1")
    assert dataset[0][0] == 100  # opened in the parent first
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=2, multiprocessing_context=method)
    assert sorted(torch.cat(list(loader))[:, 0].tolist()) == list(range(100, 130))


def test_repr_shows_what_a_sample_holds(store):
    text = repr(ChunkDataset(store, windows={"action": range(3)}, pad=True))
    assert "30 samples, 3 episode(s)" in text
    assert "float32 (3,), 7 row(s) a chunk" in text


def test_episode_ends_that_lost_their_metadata_are_not_taken_for_one_episode(tmp_path):
    root = write_group(tmp_path / "run")
    write_array(root / "x", np.arange(30), 10)
    write_array(write_group(root / "meta") / "episode_ends", np.array([10, 30]), 10)
    (root / "meta/episode_ends/.zarray").unlink()
    with pytest.raises(StoreError, match="episode_ends holds chunks, but no metadata"):
        ChunkDataset(root, "x")
    assert len(ChunkDataset(root, "x", episodes=None)) == 30
