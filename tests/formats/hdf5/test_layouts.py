"""The robot projects' files, opened as they are."""

import json
import multiprocessing
import os
import pickle
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    MultiCameraPipeline,
    PreloadedLoader,
    StoreError,
    open_arrays,
    to_zarr,
)
from fastpipe.formats import open_sources
from tests.formats.hdf5 import writers
from tests.formats.hdf5.writers import LENGTHS, frames, rows
from tests.processes import FRESH, open_files, open_paths

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
ENDS = np.cumsum(LENGTHS).tolist()
ROBOMIMIC = Path(__file__).parent / "fixtures" / "robomimic_windows.json"


def joined(make, *shape, extra=0):
    return np.concatenate([make(n, size + extra, *shape)[:size] for n, size in enumerate(LENGTHS)])


def everything(dataset):
    [batch] = ChunkLoader(dataset, len(dataset))
    return batch


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return writers.robomimic(tmp_path_factory.mktemp("demos") / "demos.hdf5", compression="gzip")


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}, {"compression": "lzf"}], ids=str)
def test_robomimic_and_its_kin(path, storage):
    dataset = ChunkDataset(writers.robomimic(path, **storage))
    batch = everything(dataset)
    assert list(batch) == ["actions", "dones", "obs/agentview_image", "obs/eef_pos"]
    assert dataset.episode_ends.tolist() == ENDS
    assert np.array_equal(batch["actions"], joined(rows, 7))
    assert np.array_equal(batch["obs/agentview_image"], joined(frames))


def test_samples_and_masks_equal_those_of_robomimics_own_dataset(demos):
    """The fixture has what SequenceDataset 0.3.0 gave for this file: a value names its row."""
    for case in json.loads(ROBOMIMIC.read_text()):
        before, after = case["frame_stack"] - 1, case["seq_length"] - 1
        dataset = ChunkDataset(
            demos,
            {"actions": "actions", "obs": {"eef_pos": "obs/eef_pos"}},
            windows={"*": range(-before, after + 1)},
            pad=(before * case["pad_frame_stack"], after * case["pad_seq_length"]),
        )
        batch = everything(dataset.select_episodes(case["filter_by_attribute"]))
        assert batch["actions"][..., 0].tolist() == case["rows"]
        assert batch["obs"]["eef_pos"][..., 0].tolist() == case["rows"]
        assert (~batch["obs"]["eef_pos_is_pad"]).tolist() == case["pad_mask"]


def test_attributes_of_an_episode_and_of_the_groups_above(demos):
    wanted = {"success": "@success", "problem": "@problem_info"}
    dataset = ChunkDataset(demos, ["dones"], episode_keys=wanted, length_attribute="num_samples")
    batch = everything(dataset)
    assert batch["success"].tolist() == np.repeat(np.arange(12) % 3 > 0, LENGTHS).tolist()
    assert json.loads(batch["problem"][-1]) == {"language_instruction": "öffne die Tür"}


def test_maniskill_loses_only_the_observation_after_its_last_action(path):
    batch = everything(ChunkDataset(writers.maniskill(path)))
    assert np.array_equal(batch["obs/rgb"], joined(frames, extra=1))
    assert np.array_equal(batch["env_states/actors/cube"], joined(rows, 13))
    assert np.array_equal(batch["actions"], joined(rows, 7))
    as_stored = open_sources(path)[0].as_stored()
    assert as_stored.open_array("traj_0/obs/rgb").shape[0] == LENGTHS[0] + 1


def test_minari_loses_only_its_final_observation(path):
    with h5py.File(path, "w") as file:
        for number, length in enumerate(LENGTHS):
            episode = file.create_group(f"episode_{number}")
            episode["actions/arm"] = episode["rewards"] = rows(number, length)
            episode["observations/goal"] = episode["infos/step"] = rows(number, length + 1)
    batch = everything(ChunkDataset(path))
    assert len(batch) == 4 and all(np.array_equal(value, joined(rows)) for value in batch.values())


def test_a_group_like_an_episode_is_neither_taken_nor_left_unasked(path):
    with h5py.File(writers.robomimic(path, LENGTHS[:2]), "a") as file:
        file["data/stats/actions"] = np.zeros((2, 7))
    assert len(ChunkDataset(path)) == 21
    with h5py.File(path, "a") as file:
        file.copy("data/demo_0", "data/demo_0_aug")
    with pytest.raises(StoreError, match=r"'demo_0_aug' has the arrays .*data/demo_\*\[0-9\]"):
        ChunkDataset(path, "actions")
    assert len(ChunkDataset(path / "data/demo_*[0-9]")) == 21
    with_it = ChunkDataset(path / "data/demo_*")
    assert (len(with_it), len(with_it.select_episodes("train"))) == (30, 9)
    assert open_arrays(path)["data/demo_0_aug/actions"].shape == (9, 7)


@pytest.mark.parametrize("compress", [False, True])
def test_aloha(tmp_path, compress):
    pytest.importorskip("PIL")
    folder = writers.aloha(tmp_path / "task", compress)
    for stray in ("dataset_stats.pkl", "episode_0_video.mp4", "._episode_0.hdf5"):
        (folder / stray).write_bytes(b"\0stray")
    dataset = ChunkDataset(folder, windows={"action": range(5)}, pad=True, pad_mode="zeros")
    batch = everything(dataset)
    assert dataset.episode_ends.tolist() == ENDS and "compress_len" not in batch
    assert np.array_equal(batch["action"][:, 0], joined(rows, 14))
    images = batch["observations/images/cam_low"].numpy()
    if compress:
        expected = [jpeg for n, length in enumerate(LENGTHS) for jpeg in writers.jpegs(n, length)]
        assert [row.tobytes().rstrip(b"\0") for row in images] == expected
    else:
        assert np.array_equal(images, joined(frames))
    decoded = next(iter(MultiCameraPipeline(ChunkLoader(dataset, 4), "*/cam_*", device="cpu")))
    assert decoded["observations/images/cam_high"].shape == (4, 3, 24, 24)


def test_robotwin(tmp_path):
    pytest.importorskip("PIL")
    batch = everything(ChunkDataset(writers.robotwin(tmp_path / "data")))
    assert list(batch) == ["joint_action/vector", "observation/head_camera/rgb"]
    expected = [jpeg for n, length in enumerate(LENGTHS) for jpeg in writers.jpegs(n, length)]
    assert batch["observation/head_camera/rgb"] == expected


@pytest.mark.parametrize(
    "arrays, sources",
    [
        (["demo_0/x"], ["demo_0"]),
        (["10/x", "9/x", "stats/mean"], ["9", "10"]),
        (["data/run2/x", "data/run1/x", "ids"], ["data/run1", "data/run2"]),
        (["episode_1/x", "episode_0/x", "lengths"], ["episode_0", "episode_1"]),
        (["camera_0/x", "camera_1/x", "robot/x"], [""]),
        (["hand0/x", "hand1/x", "action"], [""]),
        (["hand0/x", "foot1/x"], [""]),
        (["layer1/x"], [""]),
        (["demo_0", "demo_1"], [""]),
        (["data/part0/x", "data/part1/x", "meta/episode_ends"], [""]),
    ],
    ids=str,
)
def test_which_groups_are_episodes(path, arrays, sources):
    with h5py.File(path, "w") as file:
        file.update(dict.fromkeys(arrays, np.arange(3)))
    assert [source.name[len(str(path)) + 1 :] for source in open_sources(path)] == sources


def test_diffusion_policys_layout(path):
    with h5py.File(path, "w") as file:
        file["data/action"], file["meta/episode_ends"] = joined(rows, 2), ENDS
    dataset = ChunkDataset(path)
    assert dataset.episode_ends.tolist() == ENDS and list(dataset[0]) == ["action"]


def test_every_way_to_name_a_source(demos, tmp_path):
    def firsts(source, keys="actions"):
        dataset = ChunkDataset(source, keys)
        return [int(dataset[end - 1][0]) // 1000 for end in dataset.episode_ends.tolist()]

    for name in ("b10", "b9"):
        (tmp_path / name).write_bytes(demos.read_bytes())
    assert firsts(tmp_path) == firsts(tmp_path / "b*") == [*range(12)] * 2
    assert firsts(demos / "data") == firsts(demos / "data/demo_*") == [*range(12)]
    assert firsts(tmp_path / "b*/data/demo_1?") == [10, 11, 10, 11]
    assert firsts([demos / "data/demo_3", demos / "data/demo_2"]) == [3, 2]
    assert firsts(demos / "data/demo_[45]/actions", None) == [4, 5]
    assert len(ChunkDataset(demos / "data/demo_[0-3]").select_episodes("valid")) == LENGTHS[1]
    with h5py.File(demos) as file:
        assert firsts(file) == firsts(file["data"]) == [*range(12)]
        assert firsts(file["data/demo_5/actions"], None) == [5]
    with pytest.raises(ValueError, match="has been closed"):
        ChunkDataset(file)
    with pytest.raises(FileNotFoundError, match=r"has nothing at 'dta/demo_0'.*'data'"):
        ChunkDataset(demos / "dta/demo_0")
    memory = h5py.File("memory", "w", driver="core", backing_store=False)
    with memory, pytest.raises(ValueError, match="no path on disk"):
        ChunkDataset(memory)


def test_the_rest_of_the_package_takes_it(demos, tmp_path):
    dataset = ChunkDataset(demos, ["actions", "obs/agentview_image"], windows={"actions": [0, 1]})
    expected = everything(dataset)
    [preloaded] = PreloadedLoader(dataset, len(dataset), device="cpu")
    to_zarr(dataset.unwindowed(), tmp_path / "copy.zarr")
    copied = everything(ChunkDataset(tmp_path / "copy.zarr", windows={"actions": [0, 1]}))
    for name, value in expected.items():
        assert torch.equal(preloaded[name], value) and torch.equal(copied[name], value)
    assert dataset.stats("actions")["actions"]["max"][0] == 11_013


def test_by_byte_range(server):
    writers.robomimic(server.folder / "demos.hdf5", compression="gzip")
    with h5py.File(server.folder / "demos.hdf5", "a") as file:
        file["unread"] = np.zeros(2**22, "u1")
        for number, length in enumerate(LENGTHS):
            file[f"data/demo_{number}/task"] = [f"task {number}"] * length
    batch = everything(ChunkDataset(f"{server.url}/demos.hdf5"))
    assert np.array_equal(batch["obs/agentview_image"], joined(frames))
    assert np.array_equal(batch["actions"], joined(rows, 7)) and batch["task"][-1] == "task 11"
    spans = [span[6:].split("-") for name, span in server.requests if name == "demos.hdf5"]
    assert sum(int(last) - int(first or 0) for first, last in spans) < 2**20
    writers.aloha(server.folder / "task", compress=False)
    for name in ("task", "task/*.hdf5"):
        assert ChunkDataset(f"{server.url}/{name}").episode_ends.tolist() == ENDS


def test_cache_dir_spares_the_second_download(server, tmp_path):
    writers.robomimic(server.folder / "demos.hdf5", compression="gzip")
    dataset = ChunkDataset(f"{server.url}/demos.hdf5", "obs/agentview_image")
    for _ in range(2):
        server.requests.clear()
        [batch] = ChunkLoader(dataset, len(dataset), cache_dir=tmp_path / "cache")
        assert np.array_equal(batch, joined(frames))
    assert not server.requests


def test_it_holds_no_descriptor_and_no_lock(tmp_path):
    folder = writers.aloha(tmp_path / "task", compress=False)
    before, dataset = open_files(), ChunkDataset(folder)
    everything(dataset)
    assert open_files() <= before
    assert not [path for path in open_paths() if path.endswith(".hdf5")]
    for options in ({"swmr": True}, {"locking": False}, {"mode": "r+"}):
        h5py.File(folder / "episode_11.hdf5", **options).close()


def test_beside_a_handle_that_was_opened_as_robomimic_does(demos):
    with h5py.File(demos, "r", swmr=True, libver="latest"):
        assert len(everything(ChunkDataset(demos, "actions"))) == ENDS[-1]


@pytest.mark.parametrize("method", ["fork", FRESH])
def test_in_worker_processes(demos, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    dataset = ChunkDataset(demos, "obs/agentview_image")  # its chunks are listed by the worker
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        batches = torch.utils.data.DataLoader(
            dataset, 50, num_workers=1, multiprocessing_context=method
        )
        assert np.array_equal(torch.cat(list(batches)), joined(frames))


def test_a_read_only_file_is_left_as_it_was(path):
    writers.robomimic(path, compression="gzip").chmod(0o444)
    before = path.read_bytes(), os.stat(path).st_mtime_ns
    everything(pickle.loads(pickle.dumps(ChunkDataset(path))))
    assert (path.read_bytes(), os.stat(path).st_mtime_ns) == before
