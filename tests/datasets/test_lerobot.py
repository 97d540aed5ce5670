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

from fastpipe import ChunkLoader, LeRobotDataset, Normalize, PreloadedLoader, to_zarr
from tests.formats import lerobot_sets as sets
from tests.formats.lerobot_sets import CAMERA, rows_spelled, write_dataset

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


@pytest.mark.parametrize("way", ["indexing", "chunks", "preloaded"])
@pytest.mark.parametrize("offset", [0, -2])
def test_types_and_axes_are_lerobots(root, way, offset):
    times = {CAMERA: [offset / 30], "action": [0], "next.done": [0, 1 / 30]}
    dataset = LeRobotDataset("me/pick", root, [3, 1], delta_timestamps=times)
    batch = WAYS[way](dataset, None)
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


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    """The first block is LeRobot's own, which the benchmarks compare with the second."""
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    write_dataset(tmp_path / "me/pick")
    page = (Path(__file__).parents[2] / "docs/lerobot.md").read_text(encoding="utf-8")
    _, plain, faster = re.findall(r"```py\n(.*?)```", page, re.S)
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
