import json
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

pytest.importorskip("av")
pytest.importorskip("pyarrow")

from fastpipe import (
    ChunkLoader,
    LeRobotDataset,
    Normalize,
    PreloadedDataset,
    PreloadedLoader,
    StoreError,
    to_zarr,
)
from fastpipe.cli.main import main
from fastpipe.formats.lerobot import statistics
from tests.formats import lerobot_sets as sets
from tests.formats.lerobot_sets import CAMERA, rows_spelled, write_dataset

SIZES = "16MiB", "1GiB"
WAYS = {
    "indexing": lambda data, _: default_collate([data[at] for at in range(len(data))]),
    "chunks": lambda data, _: next(iter(ChunkLoader(data, len(data)))),
    "preloaded": lambda data, _: next(iter(PreloadedLoader(data, len(data), device="cpu"))),
    "to_zarr": lambda data, path: next(iter(ChunkLoader(to_zarr(data, path), len(data)))),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("lerobot"))


def as_stored(frames):
    return (frames * 255).round().byte().movedim(-3, -1)


@pytest.mark.parametrize(("encoding", "has_pairs"), [("h264-plain", True), ("mpeg4", False)])
def test_only_pairs_of_frames_are_kept_near_each_other(tmp_path, encoding, has_pairs):
    filmed = dict.fromkeys(range(60), range(40))
    root = write_dataset(tmp_path, "v2.1", [40] * 60, encoding, filmed)
    dataset = LeRobotDataset("me/pick", root, keys=[CAMERA])
    small, large = (list(ChunkLoader(dataset, 32, True, seed=0, memory=m).sampler) for m in SIZES)
    assert small == large and sorted(small) == list(range(2400))
    gaps = np.abs(np.diff(np.argsort(small).reshape(-1, 2)))
    assert np.median(gaps) > 150 and (gaps.max() < 800) == has_pairs


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["v3-av1", "v3-images"])
def test_every_sample_equals_lerobots(outside_data, tmp_path, name, way):
    offsets = {"action": range(-1, 7), "observation.state": [-1, 0], CAMERA: [-2, 0]}
    dataset = LeRobotDataset(
        name,
        outside_data / "lerobot" / name,
        delta_timestamps={key: [n / 30 for n in steps] for key, steps in offsets.items()},
        return_uint8=True,
    )
    batch = WAYS[way](dataset, tmp_path / "copy")
    expected = dict(np.load(outside_data / f"lerobot/{name}.expected.npz"))
    assert list(batch.pop("task")) == expected.pop("task").tolist()
    expected = {key: torch.from_numpy(values) for key, values in expected.items()}
    for key in dataset.meta.image_keys:
        expected[key] = expected[key] / 255
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("offset", [0, -2])
def test_types_and_axes_are_lerobots(root, tmp_path, way, offset):
    times = {CAMERA: [offset / 30], "action": [0], "next.done": [0, 1 / 30]}
    dataset = LeRobotDataset("me/pick", root, [3, 1], delta_timestamps=times)
    batch = WAYS[way](dataset, tmp_path / "copy")
    assert {
        key: (value.dtype, value.shape[1:]) for key, value in batch.items() if key != "task"
    } == {
        CAMERA: (torch.float32, (3, 64, 80)),
        f"{CAMERA}_is_pad": (torch.bool, (1,)),
        "action": (torch.float32, (1, 2)),
        "action_is_pad": (torch.bool, (1,)),
        "next.done": (torch.bool, (2,)),
        "next.done_is_pad": (torch.bool, (2,)),
        "timestamp": (torch.float32, ()),
        **dict.fromkeys(
            ["gripper", "frame_index", "episode_index", "index", "task_index"], (torch.int64, ())
        ),
    }
    assert batch["index"].tolist() == [*range(13, 33), *range(42, 58)]
    back = batch["frame_index"].clamp(max=-offset)
    assert rows_spelled(as_stored(batch[CAMERA])) == (batch["index"] - back).tolist()
    assert batch[f"{CAMERA}_is_pad"][:, 0].tolist() == (back < -offset).tolist()
    assert torch.equal(batch[CAMERA], as_stored(batch[CAMERA]).movedim(-1, 1) / 255)
    assert set(batch["task"]) == {sets.TASKS[1]}


def test_a_transformed_copy_of_one_video_frame_has_no_time_axis(root):
    dataset = LeRobotDataset("me/pick", root, [1], delta_timestamps={CAMERA: [0]}, keys=[CAMERA])
    assert PreloadedDataset(dataset, transform=dict, device="cpu")[0][CAMERA].shape == (3, 64, 80)


def test_keys_and_resize_show_in_samples_and_features(root):
    times = {"action": [0, 0.1], "gripper": [0]}
    dataset = LeRobotDataset(
        "me/pick", root, "val", delta_timestamps=times, keys=[CAMERA, "action"], resize=(32, 40)
    )
    dataset = pickle.loads(pickle.dumps(dataset))
    assert (dataset.fps, dataset.num_episodes, dataset.num_frames) == (30, 1, 16)
    assert {key: value["shape"] for key, value in dataset.features.items()} == {
        CAMERA: (32, 40, 3),
        "action": (2,),
    }
    assert list(dataset[0]) == [CAMERA, "action", "action_is_pad"]
    assert dataset[0][CAMERA].shape == (3, 32, 40)
    assert rows_spelled(as_stored(dataset[3][CAMERA])) == 45


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"action": [0.05]}, "between frames"),
        ({"actions": [0]}, "Did you mean 'action'"),
        ({"action": 0.1}, "must list seconds"),
        ({"action": [float("nan")]}, "must list seconds"),
        ([0.1], "must be a dict"),
    ],
)
def test_bad_delta_timestamps_are_refused(root, times, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LeRobotDataset("me/pick", root, delta_timestamps=times)


def test_tolerance_is_how_far_a_time_may_lie_from_its_frame(root):
    dataset = LeRobotDataset("me/pick", root, delta_timestamps={"index": [0.07]}, tolerance_s=0.01)
    assert dataset[0]["index"].tolist() == [2]


@pytest.mark.parametrize("way", ["indexing", "chunks"])
@pytest.mark.parametrize("width", [80, 9])
def test_image_transforms_draw_for_each_sample_and_see_its_whole_window(root, way, width):
    def dimmed(frames):
        return frames[..., :width] * torch.rand(())

    times = {CAMERA: [-1 / 30, 0]}
    plain = WAYS["chunks"](LeRobotDataset("me/pick", root, [2], delta_timestamps=times), None)
    dataset = LeRobotDataset("me/pick", root, [2], delta_timestamps=times, image_transforms=dimmed)
    loader = ChunkLoader(dataset, 9)
    torch.manual_seed(0)
    batch = next(iter(loader)) if way == "chunks" else WAYS[way](dataset, None)
    torch.manual_seed(0)
    assert torch.equal(batch[CAMERA], torch.stack([*map(dimmed, plain[CAMERA])]))
    assert torch.equal(batch["action"], plain["action"])


@pytest.mark.parametrize("way", ["preloaded", "to_zarr"])
def test_a_copy_keeps_fixed_image_transforms_and_refuses_random_ones(root, tmp_path, way):
    dataset = LeRobotDataset("me/pick", root, [2], keys=[CAMERA], image_transforms=torch.rand_like)
    with pytest.raises(ValueError, match="random"):
        WAYS[way](dataset, tmp_path / "a")
    dataset.image_transforms = torch.neg
    assert torch.equal(WAYS[way](dataset, tmp_path / "b")[CAMERA][3], dataset[3][CAMERA])
    assert dataset[3][CAMERA].min() == -1


def test_an_image_transform_cannot_end_the_epoch(root):
    dataset = LeRobotDataset("me/pick", root, image_transforms=lambda _: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ChunkLoader(dataset, 8))


@pytest.mark.parametrize("encoding", ["depth", "images"])
def test_depth_comes_in_the_chosen_unit_and_is_not_augmented(tmp_path, encoding):
    root = write_dataset(tmp_path, "v2.1", (3,), encoding)
    if encoding == "images":
        cells = [sets.png(sets.depth_codes(row)) for row in range(3)]
        sets.change_table(sets.v2_table(root, 0), sets.with_column(CAMERA, cells))
    settings = {"is_depth_map": True, "depth_unit": "mm"}
    sets.change_info(root, lambda info: info["features"][CAMERA].update(info=settings))
    millimetres = LeRobotDataset("me/pick", root)[1][CAMERA]
    dataset = LeRobotDataset("me/pick", root, depth_output_unit="m", image_transforms=torch.neg)
    metres = WAYS["chunks"](dataset, None)[CAMERA][1]
    torch.testing.assert_close(metres, millimetres / 1000, rtol=0, atol=5.1e-4)
    stats = with_stats(root, CAMERA, {"max": [4000]}, depth_output_unit="m", trust_stats=True)
    assert stats["max"].tolist() == [4]


def test_a_turned_video_comes_as_the_named_backend_gives_it(tmp_path):
    root = write_dataset(tmp_path / "a", "v2.1", (13,))
    coded = LeRobotDataset("me/pick", root)[5][CAMERA]
    sets.mark_as_turned(sets.v2_video(root, 0), 0, 1, -1, 0)
    for backend, expected in (("torchcodec", coded.rot90(-1, (1, 2))), ("pyav", coded)):
        dataset = LeRobotDataset("me/pick", root, [0], video_backend=backend)
        batch = next(iter(ChunkLoader(dataset, 13, decoded_dir=tmp_path / "decoded")))
        assert torch.equal(batch[CAMERA][5], expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"force_cache_sync": True},
        {"repo_type": "bucket", "root": None},
        {"video_backend": "decord"},
        {"depth_output_unit": "cm"},
        {"image_transforms": [abs]},
        {"episode_filter": lambda episode: False},
        {"streaming_encoding": True},
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(root, arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        LeRobotDataset("me/pick", **{"root": root} | arguments)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_meta_leads_a_sampler_to_the_chosen_episodes_samples(tmp_path, version):
    root = write_dataset(tmp_path / "inner", version)
    if version == "v3.0":
        scrambled = sets.with_column("dataset_from_index", [9, 0, 40, 20])
        sets.change_table(sets.v3_episodes(root), scrambled)
    whole = LeRobotDataset("me/pick", str(tmp_path), subfolder="inner")
    assert whole.episodes is None and whole.absolute_to_relative_idx is None
    meta = whole.meta
    assert (meta.repo_id, meta.root, meta.has_language_columns) == ("me/pick", root, False)
    assert meta.tasks.get(1) == sets.TASKS[1] and meta.tasks.index == sets.TASKS
    assert meta.episodes["tasks"] == [[task] for task in sets.TASKS * 2]
    chosen = LeRobotDataset("me/pick", root, [3, 0, 1])
    long = LeRobotDataset("me/pick", root, [3, 0], episode_filter=lambda it: it["length"] > 15)
    parts = chosen, long, whole.select_episodes([2]), whole.split(0.25)[0]
    assert [part.episodes for part in parts] == [[3, 0, 1], [3], [2], [0, 1, 2]]
    for part in parts:
        for episode in map(part.meta.episodes.__getitem__, part.episodes):
            rows = range(episode["dataset_from_index"], episode["dataset_to_index"])
            batch = default_collate([part[part.absolute_to_relative_idx[row]] for row in rows])
            assert batch["frame_index"].tolist() == list(range(episode["length"]))
            assert batch["episode_index"].unique().tolist() == [episode["episode_index"]]


def test_meta_does_not_mislead_a_trainer(tmp_path):
    root = write_dataset(tmp_path)
    sets.change_table(sets.v3_episodes(root), lambda table: table.take([0, 2, 3]))
    language = {"language_events": {"dtype": "language", "shape": [1]}}
    sets.change_info(root, lambda info: info["features"].update(language))
    meta = LeRobotDataset("me/pick", root).meta
    for name, cause in (("episodes", "without gaps"), ("has_language_columns", "language_events")):
        with pytest.raises(ValueError, match=cause):
            getattr(meta, name)
    assert not LeRobotDataset("me/pick", root, keys=["action"]).meta.has_language_columns


@pytest.mark.parametrize("return_uint8", [False, True])
def test_pooled_and_computed_statistics_suit_the_samples(tmp_path, return_uint8):
    root = write_dataset(tmp_path, "v2.1")
    whole, lines = WAYS["chunks"](LeRobotDataset("me/pick", root), None), []
    for number in range(4):
        own, stats = whole["episode_index"] == number, {}
        for name, axes in (("action", (0,)), (CAMERA, (0, 2, 3))):
            values = whole[name][own].double().numpy()
            stats[name] = {
                figure: getattr(values, figure)(axes, keepdims=True)[0].tolist()
                for figure in ("mean", "std", "min", "max")
            } | {"count": [len(values)]}
        lines.append({"episode_index": number, "stats": stats})
    sets.write_lines(root / "meta/episodes_stats.jsonl", lines)
    (root / "meta/stats.json").write_text(json.dumps({"action": {"mean": [9, 9]}}))
    dataset = LeRobotDataset("me/pick", root, return_uint8=return_uint8)
    raw = WAYS["chunks"](dataset, None)
    batch = Normalize(dataset.stored_stats(["action", CAMERA]))(raw)
    for values in (batch["action"].T, batch[CAMERA].movedim(1, 0).flatten(1)):
        assert values.mean(1).abs().max() < 1e-4
        assert (values.std(1, correction=0) - 1).abs().max() < 1e-4
    assert dataset.meta.stats["action"]["max"].tolist() == [28.5, 0]
    torch.testing.assert_close(dataset.stats(CAMERA)[CAMERA]["mean"], raw[CAMERA].float().mean(0))
    with pytest.raises(ValueError, match=r"no statistics of 'gripper'; stats\(\)"):
        dataset.stored_stats("gripper")


def figures_of(values):
    figures = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    quantiles = {f"q{n:02d}": np.quantile(values, n / 100, 0) for n in (1, 50, 99)}
    return figures | quantiles | {"count": np.array([len(values)])}


def with_stats(root, name, figures, **arguments):
    stats = {name: {figure: np.asarray(value).tolist() for figure, value in figures.items()}}
    (root / "meta/stats.json").write_text(json.dumps(stats))
    return LeRobotDataset("me/pick", root, **arguments).meta.stats[name]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("many"), "v2.0", [2] * 40)


ACTIONS = np.c_[np.arange(80), -np.arange(80)] / 2
TRUE = figures_of(ACTIONS)


@pytest.mark.parametrize("sampled", [30, 200])
@pytest.mark.parametrize(
    "stored",
    [
        TRUE,
        figures_of(ACTIONS * 57.3),  # in degrees
        figures_of(np.r_[ACTIONS, ACTIONS[:4] * 50]),  # with episodes that are gone
        figures_of(ACTIONS[:70]),  # from before the last were added
        TRUE | {"std": TRUE["std"] / 50},
        TRUE | {"mean": [np.nan, 0]},
        TRUE | {"q50": ACTIONS[1]},  # the least of the episodes'
        figures_of(ACTIONS[:, [0, 1, 1]]),
    ],
)
def test_false_statistics_are_measured(many, monkeypatch, sampled, stored):
    monkeypatch.setattr(statistics, "_TABLE_BANDS", sampled)
    found = with_stats(many, "action", stored)
    assert found.keys() == TRUE.keys()
    for name, values in TRUE.items():
        is_estimate = sampled < 40 and name[0] == "q" and stored is not TRUE
        np.testing.assert_allclose(found[name], values, 1e-9, 4 if is_estimate else 0)


def test_statistics_of_other_actions_are_used_only_if_meant(many):
    relative = figures_of(ACTIONS / 20 - [1, -1])
    with pytest.raises(ValueError, match=r"relative actions.*trust_stats=True"):
        with_stats(many, "action", relative)
    for trust, expected in ((True, relative), (False, TRUE)):
        found = with_stats(many, "action", relative, trust_stats=trust)
        np.testing.assert_allclose(found["mean"], expected["mean"])


def test_a_cameras_impossible_std_is_measured(tmp_path):
    root = write_dataset(tmp_path)
    frames = WAYS["chunks"](LeRobotDataset("me/pick", root), None)[CAMERA].double()
    true = figures_of(frames.movedim(1, -1).reshape(-1, 3, 1, 1).numpy())
    assert np.array_equal(with_stats(root, CAMERA, true)["std"], true["std"])
    found = with_stats(root, CAMERA, true | {"std": np.full((3, 1, 1), 0.006)})
    np.testing.assert_allclose(found["std"], true["std"], 0.05)


def test_only_listed_episodes_are_pooled_and_a_partial_download_keeps_them_all(tmp_path):
    root = write_dataset(tmp_path, "v2.1", [20] * 4)
    lines = [
        {"episode_index": number, "stats": {"action": statistics_of}}
        for number, rows in [*enumerate(np.split(ACTIONS, 4)), (1, ACTIONS[20:40]), (9, -ACTIONS)]
        for statistics_of in [{n: v.tolist() for n, v in figures_of(rows).items() if n[0] != "q"}]
    ]
    sets.write_lines(root / "meta/episodes_stats.jsonl", lines)
    for episode in (0, 2, 3):
        sets.v2_table(root, episode).unlink()
    for name, values in LeRobotDataset("me/pick", root, [1]).meta.stats["action"].items():
        np.testing.assert_allclose(values, TRUE[name])


@pytest.mark.parametrize(("name", "episodes"), [("g1-v2.1", [1, 2]), ("v3-av1", None)])
def test_the_true_figures_of_real_datasets_are_kept(outside_data, name, episodes):
    checked, stored = (
        LeRobotDataset(
            name, outside_data / "lerobot" / name, episodes, trust_stats=trust
        ).meta.stats
        for trust in (None, True)
    )
    assert checked.keys() == stored.keys()
    for feature, figures in stored.items():
        for figure in ("min", "max", "mean", "std", "count"):
            np.testing.assert_allclose(checked[feature][figure], figures[figure], 1e-5, 1e-6)


@pytest.mark.parametrize("lost", ["end", "first file"])
def test_a_short_episode_list_serves_only_episodes_that_are_named(tmp_path, lost):
    root = write_dataset(tmp_path)
    kept = [0, 1] if lost == "end" else [2, 3]
    sets.change_table(listed := sets.v3_episodes(root), lambda table: table.take(kept))
    listed.rename(listed.with_stem("file-000" if lost == "end" else "file-001"))
    for episodes in (None, "train"):
        with pytest.raises(StoreError, match=r"lists 2 of the 4 episodes.*episodes="):
            LeRobotDataset("me/pick", root, episodes)
    assert main(["inspect", "--verify", str(root)]) == 1
    batch = WAYS["chunks"](LeRobotDataset("me/pick", root, kept), None)
    assert batch["episode_index"].unique().tolist() == kept
    assert rows_spelled(as_stored(batch[CAMERA])) == batch["index"].tolist()


@pytest.mark.parametrize("cache", [None, "lerobot/hub", "hub"])
def test_a_repo_is_found_where_lerobot_keeps_it(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("HF_HOME", str(tmp_path := tmp_path / "my home"))
    for name in ("HF_LEROBOT_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path / "lerobot/me/pick"
    with pytest.raises(FileNotFoundError) as caught:
        LeRobotDataset("me/pick")
    command = shlex.split(str(caught.value).partition("run: ")[2])
    assert command[:3] == ["hf", "download", "me/pick"] and command[-1] == str(folder)
    if cache:
        repository = tmp_path / cache / "datasets--me--pick"
        folder = repository / "snapshots/b"
        write_dataset(repository / "snapshots/a", lengths=(13,))
        (repository / "refs").mkdir()
        (repository / "refs/v3.0").write_text("b")
    write_dataset(folder)
    assert len(LeRobotDataset("me/pick")) == 58
    with pytest.raises(FileNotFoundError, match=r"Revision v2\.1 .*--revision v2\.1"):
        LeRobotDataset("me/pick", revision="v2.1")
    if cache:
        assert [len(LeRobotDataset("me/pick", revision=name)) for name in ("a", "v3.0")] == [13, 58]


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    """The other two blocks need LeRobot, and are run by test_lerobot_train.py."""
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    write_dataset(tmp_path / "me/pick")
    page = (Path(__file__).parents[2] / "docs/lerobot.md").read_text(encoding="utf-8")
    _, plain, _, faster = re.findall(r"```py\n(.*?)```", page, re.S)
    exec(plain, made := {})
    assert next(iter(made["loader"]))["action"].shape == (8, 10, 2)
    for _ in range(2):
        exec(faster.replace("/scratch", tmp_path.as_posix()), made)
        for batch in made["loader"]:
            assert (
                rows_spelled(batch[CAMERA].movedim(1, -1)) == (2 * batch["action"][:, 0]).tolist()
            )
        # The second run has no way to decode, and so must find every frame on the disk.
        monkeypatch.setattr("fastpipe.formats.lerobot.cameras.decode_frames", None)
