"""Choosing samples and episodes, and values that belong to an episode."""

import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate, random_split

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    PreloadedDataset,
    PreloadedLoader,
    StoreError,
)
from fastpipe.formats.zarr.source import ZarrSource
from tests.datasets.stores import numbered, write_array, write_store
from tests.device.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
ENDS = [10, 14, 30]


@pytest.fixture
def store(tmp_path):
    arrays = {"x": np.arange(30), "valid": np.arange(30) % 3 == 0}
    path = write_store(tmp_path / "s", arrays, 4, ENDS, attributes={"robot": "arm"})
    write_array(path / "meta" / "goal", numbered(3, 2, 7), 3)
    return path


def values(loader):
    return torch.cat(list(loader)).tolist()


@pytest.mark.parametrize("pad", [False, True, (3, 4)])
def test_a_selection_has_the_same_samples_everywhere(store, pad):
    whole = ChunkDataset(store, windows={"x": [-1, 0, 1]}, pad=pad, with_index=True)
    wanted = np.random.default_rng(0).choice(len(whole), 12).tolist()
    chosen = pickle.loads(pickle.dumps(whole.select(wanted)))
    expected = default_collate([whole[sample] for sample in sorted(wanted)])
    assert_same(default_collate(list(chosen)), expected)
    for loader in (ChunkLoader(chosen, 12), PreloadedLoader(chosen, 12, device="cpu")):
        assert_same(list(loader), [expected])
    assert_same(chosen.select([-1, 1])[0], chosen[1])
    in_last = [s for s in chosen if s["episode_index"] == 2]
    assert_same(list(chosen.select_episodes([2])), in_last)
    assert_same(list(chosen.split(0.3)[1]), in_last)


def test_where_keeps_anchors_and_windows_see_the_other_rows(store):
    dataset = ChunkDataset(store, "x", windows={"x": [0, 1]})
    expected = [[row, row + 1] for row in (0, 3, 6, 12, 15, 18, 21, 24, 27)]
    for mask in (np.arange(30) % 3 == 0, torch.arange(30)[:, None] % 3 == 0, "valid"):
        assert values(ChunkLoader(dataset.where(mask), 4)) == expected
    middle = dataset.select_episodes([False, True, False])
    assert values(ChunkLoader(middle.where([True, False, True, True]))) == [[10, 11], [12, 13]]
    assert dataset.where("valid").stats("x")["x"]["mean"] == np.mean(expected, axis=0)[0]


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda d: d.where(np.ones(29, bool)), "each row: 30, not"),
        (lambda d: d.where(np.arange(30)), "Give a bool for each row"),
        (lambda d: d.where(np.zeros(30, bool)), "False for every row"),
        (lambda d: d.select([]), "no samples"),
        (lambda d: d.select([30]), "no sample 30"),
        (lambda d: d.select([0]).select_episodes([1]), "None of the selected"),
        (lambda d: d.select_episodes([True, False]), "each episode: 3, not"),
        (lambda d: d.select_episodes("train"), "no subset of episodes called 'train'"),
        (lambda d: d.split(0.0)[1].stats("x"), "no samples"),
    ],
)
def test_a_wrong_choice_is_explained(store, choose, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        choose(ChunkDataset(store))


def test_a_streamed_selection_decodes_each_chunk_about_once(tmp_path, decoded):
    whole = ChunkDataset(write_store(tmp_path / "s", {"x": numbered(4000, 256)}, 40), "x")
    part, _ = random_split(whole, [0.3, 0.7], torch.Generator().manual_seed(0))
    loader = ChunkLoader(part, 16, shuffle=True, memory="2MiB")
    order = [part.indices[position] for position in loader.sampler]
    assert [row[0] for row in values(loader)] == order != sorted(order)
    assert sorted(order) == sorted(part.indices) and loader.dataset is part
    assert 90 <= len(decoded) <= 120


def test_an_unshuffled_subset_keeps_its_order(store):
    subset = Subset(Subset(ChunkDataset(store, "x"), [29, 3, 17, 3, 8]), [4, 0, 1, 3])
    assert values(ChunkLoader(subset, 3)) == [8, 29, 3, 3]
    assert values(ChunkLoader(subset, sampler=[1, 0])) == [29, 8]
    assert sorted(values(ChunkLoader(subset, shuffle=True))) == [3, 3, 8, 29]


def test_a_transform_of_preloaded_rows_keeps_an_anchor_outside_them(store):
    dataset = ChunkDataset(
        store,
        ["x"],
        windows={"*": [0, 1]},
        pad=(2, 0),
        with_index=True,
        episode_keys={"n": [4, 5, 6]},
    ).select([0, 1, 30])
    assert_same(list(PreloadedDataset(dataset, "cpu", transform=dict)), list(dataset))


@pytest.mark.parametrize("kind", [ChunkLoader, PreloadedLoader])
def test_a_state_tells_selections_apart(store, kind):
    dataset = ChunkDataset(store, "x")
    state = kind(dataset.select([1, 2])).state_dict()
    kind(dataset.select([2, 1])).load_state_dict(state)
    with pytest.raises(ValueError, match="different loader"):
        kind(dataset.select([1, 3])).load_state_dict(state)


@pytest.mark.parametrize("kind", [ChunkLoader, PreloadedLoader])
def test_a_split_of_nothing_leaves_an_empty_validation_set(store, kind):
    train, validation = ChunkDataset(store, windows={"x": [0, 1]}).split(0.0, seed=42)
    assert (len(train), len(validation), list(validation)) == (27, 0, [])
    loader = kind(validation, 4)
    assert (len(loader), list(loader)) == (0, []) and "0 samples" in repr(loader)


def test_named_subsets_and_unreadable_episodes_come_from_the_source(store, monkeypatch):
    asked = []
    monkeypatch.setattr(ZarrSource, "subsets", lambda _: {"valid": np.array([False, True, False])})
    monkeypatch.setattr(ZarrSource, "check_episodes", lambda _, *given: asked.append(given))
    chosen = ChunkDataset([store, store], "x").select_episodes("valid")
    assert chosen.episode_numbers.tolist() == [1, 4] and not asked
    ChunkLoader(chosen.select_episodes([4]))
    assert [(places.tolist(), paths) for places, paths in asked] == [([1], ["data/x"])]


def test_an_episode_partly_in_a_subset_is_refused(store, monkeypatch):
    monkeypatch.setattr(ZarrSource, "subsets", lambda _: {"train": np.array([True, True, False])})
    chosen = ChunkDataset(store, "x", episodes=[3, 14, 20, 30]).select_episodes("train")
    assert list(map(int, chosen)) == [*range(14)]
    with pytest.raises(ValueError, match=r"only some rows.*'train'"):
        ChunkDataset(store, "x", episodes=None).select_episodes("train")


def test_an_episode_across_sources_takes_no_value_from_one(store):
    given = {"keys": ["x"], "episode_keys": {"robot": "@robot"}}
    assert ChunkDataset([store, store], episodes=[30, 35, 60], **given)[59]["robot"] == "arm"
    for episodes in (None, [20, 40, 60]):
        with pytest.raises(ValueError, match="runs across"):
            ChunkDataset([store, store], episodes=episodes, **given)


def test_episode_keys_are_decoded_and_missed_as_other_arrays_are(store):
    (store / "meta/goal/.zattrs").write_text('{"scale_factor": 0.5}')
    given = {"keys": ["x"], "episode_keys": {"goal": "meta/goal"}, "decode_cf": True}
    assert ChunkDataset(store, **given)[0]["goal"].tolist() == [3.5, 3.5]
    (store / "meta/goal/0.0").unlink()
    with pytest.raises(StoreError, match="absent"):
        ChunkDataset(store, missing="raise", **given)


def test_weights_go_by_list_item_or_by_source(tmp_path):
    for number, name in enumerate(["a1", "a2", "a3", "b1", "b2"]):
        write_store(tmp_path / name, {"x": np.full(8, number)}, 4)
    globs = [tmp_path / "a*", tmp_path / "b*"]
    counts = Counter(values(ChunkLoader(globs, 8, keys="x", weights=[3, 1], samples_per_epoch=64)))
    assert counts == {0: 16, 1: 16, 2: 16, 3: 8, 4: 8}
    assert set(values(ChunkLoader(globs, 8, keys="x", weights=[0, 1, 0, 0, 1]))) == {1, 4}
    with pytest.raises(ValueError, match=r"\(2\).*\(5\), not 3"):
        ChunkLoader(globs, weights=[1, 1, 1])


@pytest.mark.parametrize("keys", [None, ["x"]])
@pytest.mark.parametrize(
    ("column", "numbers"),
    [([0, 1, 2], [0, 1, 2]), ([7, 9, 30], [7, 9, 30]), ([5, 2, 5], [0, 1, 2]), ("aba", [0, 1, 2])],
)
def test_an_episode_ends_where_a_column_changes(tmp_path, keys, column, numbers):
    arrays = {"x": np.arange(30), "run": np.repeat(list(column), np.diff(ENDS, prepend=0))}
    dataset = ChunkDataset(write_store(tmp_path / "s", arrays, 4), keys, episodes="run")
    assert (dataset.episode_ends.tolist(), dataset.episode_numbers.tolist()) == (ENDS, numbers)


@pytest.mark.parametrize("name", ["episode_index", "traj_id", "episode_ends"])
def test_episodes_are_found_under_their_usual_names(tmp_path, name):
    marks = np.array([10, 20, 30]) if name == "episode_ends" else np.arange(30) // 10
    arrays, given = {"x": np.arange(30), name: marks}, {"keys": ["x"], "windows": {"x": [0, 1]}}
    plain = write_store(tmp_path / "plain", {"x": np.arange(5)}, 4)
    np.savez(tmp_path / "a.npz", **arrays)
    for source in (write_store(tmp_path / "s", arrays, 4), tmp_path / "a.npz"):
        dataset = ChunkDataset(source, windows={"x": [0, 1]}, with_index=True)
        assert (len(dataset), dataset[9]["episode_index"]) == (27, 1)
        assert len(ChunkDataset(source, episodes=None, **given)) == 29
        assert ChunkDataset([plain, source], **given).episode_ends.tolist() == [5, 15, 25, 35]


def test_a_column_that_never_changes_leaves_the_sources_numbered_from_0(tmp_path):
    for number in (7, 9):
        np.savez(tmp_path / f"{number}.npz", episode_id=np.full(3, number))
    assert ChunkDataset(tmp_path / "*.npz").episode_numbers.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "flags", "dtype", "ends"),
    [
        ("a", "0010001", bool, [3, 7]),
        ("a", "0010100", bool, [3, 5, 7]),
        ("a", "1001000", bool, [3, 7]),
        ("a", "0010001", "f4", [3, 7]),
        ("a", "0001110", bool, [3, 6, 7]),
        ("a", "0000001", "i8", [6, 7]),
        ("dones", "0000001", "u1", [7]),
        ("is_last", "1001000", bool, [1, 4, 7]),
        ("is_first", "1001001", bool, [3, 6, 7]),
        ("is_last", "0011001", bool, [3, 4, 7]),
        ("a", "1001001", bool, "its first and last row"),
        ("dones", "0011011", "u1", "rows 2 and 3"),
    ],
)
def test_flags_mark_last_or_first_rows(tmp_path, name, flags, dtype, ends):
    np.save(tmp_path / name, np.array(list(map(int, flags)), dtype))
    np.save(tmp_path / "x", np.arange(7))
    if isinstance(ends, str):
        with pytest.raises(StoreError, match=rf"true for {ends}.*episodes=np.flatnonzero"):
            ChunkDataset(tmp_path, episodes=name)
    else:
        assert ChunkDataset(tmp_path, episodes=name).episode_ends.tolist() == ends


def test_a_seed_holds_out_random_samples_of_one_episode(tmp_path):
    store = write_store(tmp_path / "s", {"x": np.arange(500)}, 50)
    whole = ChunkDataset(store, "x")
    train, held = (values(ChunkLoader(part, 500)) for part in whole.split(0.2, seed=42))
    assert sorted(train + held) == [*range(500)] and len(held) == 100
    assert {row // 50 for row in held} == {*range(10)}
    assert held != values(ChunkLoader(whole.split(0.2, seed=43)[1], 500))
    assert values(ChunkLoader(whole.split(0.2)[1], 500)) == [*range(400, 500)]
    with pytest.raises(ValueError, match=r"share rows.*Leave out seed="):
        ChunkDataset(store, windows={"x": [0, 1]}).split(0.2, seed=42)


def test_each_listed_item_gives_its_share_to_validation(tmp_path):
    def held(sources, ratio=0.2, seed=None):
        return ChunkDataset(sources).split(ratio, seed)[1].episode_numbers.tolist()

    sim, real, pair, one = (
        write_store(tmp_path / str(n), {"x": np.arange(n)}, 50, np.arange(n) + 1)
        for n in (15, 5, 2, 1)
    )
    assert held([sim, real]) == [12, 13, 14, 19]
    assert held([sim, real], seed=1) == [*held(sim, seed=1), 15 + held(real, seed=1)[0]]
    assert held([[sim, real]]) == [16, 17, 18, 19]
    assert held([pair, sim]) == [1, 14, 15, 16]
    assert held([one] * 10) == held([pair] * 5) == [8, 9]
    assert held([real, one]) == [4]


def test_where_needs_little_more_memory_than_its_mask(tmp_path):
    rows = 2_000_000
    np.save(tmp_path / "valid.npy", mask := np.arange(rows) % 1000 == 7)
    dataset = ChunkDataset(tmp_path, ["valid"], with_index=True)
    for given in (mask, "valid"):
        tracemalloc.start()
        kept = dataset.where(given)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * rows
        assert next(iter(ChunkLoader(kept, rows)))["row_index"].tolist() == [*range(7, rows, 1000)]


def test_length_of_cuts_longer_arrays(tmp_path):
    for rows in (3, 5):
        write_store(tmp_path / f"t{rows}", {"obs": np.arange(rows + 1), "act": np.arange(rows)}, 2)
    (batch,) = ChunkLoader(tmp_path / "t*", 9, length_of="act")
    assert batch["obs"].tolist() == batch["act"].tolist() == [0, 1, 2, 0, 1, 2, 3, 4]
    with pytest.raises(StoreError, match="length_of="):
        ChunkDataset(tmp_path / "t*", ["obs", "act"])
    with pytest.raises(StoreError, match="has 3 rows, but 'obs' has 4"):
        ChunkDataset(tmp_path / "t*", ["act"], length_of="obs")


def test_episode_keys_and_no_masks(store):
    given = {"goal": "meta/goal", "robot": "@robot", "task": list("abcdef"), "w": np.arange(6.0)}
    dataset = ChunkDataset(
        [store, store], ["x"], windows={"*": [0, 1]}, pad=True, masks=False, episode_keys=given
    ).select_episodes([1, 5])
    assert list(dataset[0]) == ["x", *given] and "one for each episode" in repr(dataset)
    expected = {
        "x": torch.tensor([[13, 13], [14, 15]]),
        "goal": torch.tensor([[8, 8], [9, 9]], dtype=torch.int32),
        "robot": ["arm", "arm"],
        "task": ["b", "f"],
        "w": torch.tensor([1.0, 5.0], dtype=torch.float64),
    }
    assert_same(default_collate([dataset[3], dataset[4]]), expected)
    for kind in (ChunkLoader, PreloadedLoader):
        assert_same(list(kind(dataset.select([3, 4]), 2)), [expected])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([1, 2], "each of the 3 episodes"),
        ("x", "30 rows.*3 episode"),
        ("@robto", "Did you mean 'robot'"),
        (["a", 1, 2], "all text, or all numbers"),
        ([[1], [1, 2], [3]], "of one shape"),
    ],
)
def test_wrong_episode_keys_are_explained(store, spec, message):
    with pytest.raises(ValueError, match=message):
        ChunkDataset(store, ["valid"], episode_keys={"task": spec})


def test_row_index_is_the_anchor_even_outside_its_episode(store):
    dataset = ChunkDataset(store, ["x"], windows={"x": [0, 1]}, pad=(2, 0), with_index=True)
    expected = [*range(-2, 9), *range(8, 13), *range(12, 29)]
    assert [int(sample["row_index"]) for sample in dataset] == expected
    for loader in (ChunkLoader(dataset, 99), PreloadedLoader(dataset, 99)):
        assert next(iter(loader))["row_index"].tolist() == expected


def test_jpeg_rows_are_padded_to_the_widest_and_other_bytes_are_not(tmp_path):
    for width in (5, 8):
        rows = np.full((3, width), 9, np.uint8)
        write_store(tmp_path / f"raw{width}", {"cam": rows}, 2)
        rows[:, :3] = 0xFF, 0xD8, 0xFF
        write_store(tmp_path / f"jpeg{width}", {"cam": rows}, 2)
    tails = [row[3:] for row in values(ChunkLoader(tmp_path / "jpeg*", 4, keys="cam"))]
    assert tails == [[9, 9, 0, 0, 0]] * 3 + [[9] * 5] * 3
    with pytest.raises(StoreError, match="disagree"):
        ChunkDataset(tmp_path / "raw*")


def test_statistics_of_relative_actions(tmp_path):
    action = np.random.default_rng(0).normal(size=(30, 2)).astype("f4")
    store = write_store(tmp_path / "s", {"action": action}, 4, ENDS)
    dataset = ChunkDataset(store, windows={"action": range(3)})

    def relative(batch):
        return {"action": batch["action"] - batch["action"][:, :1]}

    expected = relative(default_collate(list(dataset)))["action"]
    figures = dataset.stats("action", transform=relative)["action"]
    torch.testing.assert_close(figures["std"], expected.std((0, 1), correction=0))
    by_step = dataset.stats("action", transform=relative, last_axes=2)["action"]
    torch.testing.assert_close(by_step["max"], expected.amax(0))
    with pytest.raises(ValueError, match="0 values called 'state'"):
        dataset.stats("state", transform=relative)
