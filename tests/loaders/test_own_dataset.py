"""fastpipe.DataLoader, beyond the promises that it shares with the other loaders."""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    Subset,
    default_collate,
    get_worker_info,
    random_split,
)

import fastpipe
from fastpipe import DataLoader, FastpipeWarning, open_arrays
from fastpipe.formats.cache import CACHE
from tests.datasets.stores import write_array, write_group, write_store
from tests.loaders import own_datasets as own
from tests.processes import FRESH, needs_fork

pytestmark = pytest.mark.filterwarnings(
    "error::fastpipe.FastpipeWarning", "ignore:.*too few to mix well", "ignore:.*To be faster"
)
h5py = pytest.importorskip("h5py")
FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
READERS = {"here": {}, "threads": {"threads": 2}, "fork": FORK}
each_reader = pytest.mark.parametrize("readers", READERS.values(), ids=READERS)
EPISODE_ROWS = 80


def open_zarr(path):
    return zarr.open(str(path), mode="r")


def write_everything(folder, episodes):
    rng, rows = np.random.default_rng(0), episodes * EPISODE_ROWS
    images = rng.integers(0, 256, (rows, 16, 16, 3), "u1")
    arrays = {"image": images, "pose": rng.random((rows, 3), "f4")}
    ends = np.arange(1, episodes + 1) * EPISODE_ROWS
    write_store(folder / "robot", arrays, {"image": 10, "pose": 100}, ends)
    for number, frames in enumerate(np.split(images, episodes)):
        with h5py.File(folder / f"episode_{number:02}.hdf5", "w") as file:
            file.attrs["sim"], file["action"] = True, rng.random((EPISODE_ROWS, 2))
            file.create_dataset(
                "observations/images/top", data=frames, chunks=(10, 8, 16, 3), compression="gzip"
            )
    scales = {"multiscales": [{"datasets": [{"path": "0"}]}]}
    volume = rng.integers(0, 999, (1, 2, 16 * episodes, 16, 16), "i2")
    write_array(write_group(folder / "ome", scales) / "0", volume, (1, 1, 8, 8, 8))
    labels = write_group(write_group(folder / "ome/labels") / "cells")
    write_array(labels / "0", volume[:, :1] % 5, (1, 1, 8, 8, 8))
    starts = np.r_[0, rng.integers(1, 100, rows).cumsum()]
    write_store(folder / "text", {"tokens": rng.integers(1, 99, starts[-1]), "starts": starts}, 800)
    return folder


def datasets_in(folder, open_group=open_arrays, open_file=open_arrays):
    return {
        "replay": own.ReplayWindows(open_group, folder / "robot"),
        "interpolated": own.Interpolated(open_group, folder / "robot"),
        "goals": own.Goals(open_group, folder / "robot"),
        "files": own.EpisodeFiles(open_file, folder, EPISODE_ROWS),
        "patches": own.Patches(open_group, folder / "ome"),
        "documents": own.Documents(open_group, folder / "text"),
    }


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_everything(tmp_path_factory.mktemp("small"), episodes=2)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_everything(tmp_path_factory.mktemp("large"), episodes=20)


@pytest.fixture(scope="module")
def as_before(small):
    """Some samples of each dataset, as zarr and h5py give them."""
    return {
        name: {index: dataset[index] for index in range(0, len(dataset), 5)}
        for name, dataset in datasets_in(small, open_zarr, h5py.File).items()
    }


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def assert_same_samples(batch, expected):
    for place, index in enumerate(batch["index"].tolist()):
        for name, (value,) in default_collate([expected.get(index, {})]).items():
            found = batch[name][place]
            if name == "tokens":
                found = found[found > 0]
            assert found.dtype == value.dtype and torch.equal(found, value), (index, name)


@pytest.mark.parametrize("shuffle", [True, "chunks"])
@pytest.mark.parametrize("readers", [{"threads": 2}, FORK], ids=["threads", "fork"])
def test_two_changed_lines_give_the_same_samples(small, as_before, readers, shuffle):
    for name, dataset in datasets_in(small).items():
        loader = DataLoader(
            dataset, 16, shuffle, collate_fn=own.padding_tokens, memory=100_000, **readers
        )
        batches = list(loader)
        assert sorted(indices(batches)) == list(range(len(dataset)))
        for batch in batches:
            assert_same_samples(batch, as_before[name])


def test_spawned_workers_give_them_too(small, as_before):
    """All in one loader, since each such worker must import fastpipe."""
    datasets = datasets_in(small)
    firsts = accumulate(map(len, datasets.values()), initial=0)
    wanted = [[at + i for i in as_before[name]] for name, at in zip(datasets, firsts, strict=False)]
    loader = DataLoader(
        ConcatDataset(datasets.values()),
        batch_sampler=wanted,
        num_workers=1,
        collate_fn=own.padding_tokens,
        multiprocessing_context=FRESH,
    )
    assert "1 processes" in repr(loader)
    for batch, expected in zip(loader, as_before.values(), strict=True):
        assert batch["index"].tolist() == list(expected)
        assert_same_samples(batch, expected)


def with_bytes_decoded(samples):
    worker = get_worker_info()
    return [s["index"] for s in samples], worker and worker.id, CACHE.decoded_bytes


def decodings(dataset, memory, shuffle="chunks", **readers):
    """Bytes decoded in a shuffled epoch, over those of one in order."""
    decoded = []
    for arguments in ({}, {"shuffle": shuffle, "memory": memory, **readers}):
        CACHE.clear()
        batches = list(DataLoader(dataset, 8, seed=1, collate_fn=with_bytes_decoded, **arguments))
        decoded.append(sum({worker: count for _, worker, count in batches}.values()))
    spread = np.median([np.ptp(batch) for batch, _, _ in batches]) / len(dataset)
    assert spread > 0.3  # the batches are mixed
    return decoded[1] / decoded[0]


@pytest.mark.parametrize(
    ("name", "memory", "readers"),
    [
        pytest.param("replay", 400_000, FORK, marks=needs_fork),
        ("interpolated", 400_000, {"threads": 2}),
        ("goals", 400_000, {}),
        pytest.param("files", 400_000, FORK, marks=needs_fork),
        ("patches", 200_000, {}),
        ("documents", 200_000, {}),
    ],
)
def test_each_chunk_is_decoded_about_once(large, name, memory, readers):
    assert decodings(datasets_in(large)[name], memory, **readers) < 1.5


class Augmented(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return {"index": index, "image": self.inner[index]["image"].flip(1)}


def test_so_it_is_through_our_dataset_and_a_random_split(large):
    inner = fastpipe.ChunkDataset(large / "robot", ["image"])
    train, _ = random_split(Augmented(inner), [0.5, 0.5], torch.Generator().manual_seed(0))
    assert decodings(train, 400_000) < 1.5
    assert decodings(train, 400_000, True) < 4
    loader = DataLoader(train, 400, True, memory=400_000)
    planned = [train.indices[position] for position in loader.sampler]
    assert indices(loader) == planned and sorted(planned) == sorted(train.indices)


def test_the_shuffle_is_exact_where_chunks_are_no_reason(large, tmp_path):
    exact = list(DataLoader(range(1600), 8, True, seed=3).sampler)
    frames = {"image": np.zeros((1600, 3000), "u1")}
    np.save(tmp_path / "image.npy", frames["image"])
    for dataset, memory in [
        (own.Goals(open_arrays, large / "robot"), "1GiB"),
        (fastpipe.ChunkDataset(tmp_path), 400_000),
    ]:
        assert list(DataLoader(dataset, 8, "chunks", seed=3, memory=memory).sampler) == exact


def test_a_saved_state_resumes_with_other_workers_and_memory(large):
    saved = json.loads((Path(__file__).parent / "fixtures/own_state_v1.json").read_text())
    loader = DataLoader(own.Goals(open_arrays, large / "robot"), 8, True, memory="1GiB")
    loader.load_state_dict(saved["state"])
    rest = list(loader.sampler)
    assert rest[:40] == saved["next"]
    assert sorted(saved["seen"] + rest) == list(range(1600))


@pytest.mark.parametrize("shuffle", [True, "chunks"])
@needs_fork
def test_workers_resume_on_another_world_size(large, shuffle):
    def make(rank, ranks):
        arguments = {"seed": 0, "memory": 400_000, "rank": rank, "world_size": ranks, **FORK}
        return DataLoader(own.Goals(open_arrays, large / "robot"), 50, shuffle, **arguments)

    before = [make(rank, 2) for rank in range(2)]
    seen = [index for loader in before for index in indices(islice(loader, 3))]
    for rank in range(3):
        loader = make(rank, 3)
        loader.load_state_dict(before[0].state_dict())
        seen += indices(loader)
    assert set(seen) == set(range(1600)) and len(seen) == 1602


def draws(loader):
    return torch.cat([values for _, values in loader])


@needs_fork
def test_draws_in_processes_differ_and_repeat():
    def make(**arguments):
        return DataLoader(own.Draws(), 4, True, **FORK, **{"seed": 1, **arguments})

    loader, killed, resumed = make(), make(persistent_workers=True), make()
    epochs = [draws(loader), draws(loader)]
    others = [draws(make(seed=2)), draws(make(rank=1, world_size=2))]
    everything = torch.cat(epochs + others)
    assert len(everything.unique()) == everything.numel()
    assert torch.equal(draws(killed), epochs[0])
    before = draws(islice(killed, 3))
    resumed.load_state_dict(killed.state_dict())
    assert torch.equal(torch.cat([before, draws(resumed)]), epochs[1])


def test_the_default_seed_follows_torch_and_the_probe_leaves_no_trace():
    def run(seed, through_loader):
        for seed_it in (random.seed, np.random.seed, torch.manual_seed):
            seed_it(seed)
        dataset = own.Draws()
        loader = DataLoader(dataset, 24, "chunks")
        if not through_loader:
            return torch.from_numpy(np.stack([dataset[0][1] for _ in range(24)]))
        return next(iter(loader))

    assert torch.equal(run(1, True)[0], run(1, True)[0])
    assert not torch.equal(run(1, True)[0], run(2, True)[0])
    assert torch.equal(run(1, True)[1], run(1, False))


class Faulty(Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 17:
            self.fault()
        return index


def divide_by_zero():
    return 1 / 0


def readers_alive():
    threads = [thread for thread in threading.enumerate() if "fastpipe-read" in thread.name]
    return {*threads, *multiprocessing.active_children()}


@each_reader
def test_an_error_arrives_with_its_traceback_and_sample(readers):
    before, delivered = readers_alive(), []
    with pytest.raises(ZeroDivisionError) as caught:
        delivered.extend(DataLoader(Faulty(divide_by_zero), 4, **readers))
    text = "".join(traceback.format_exception(caught.value))
    assert "dataset[17]" in text and "return 1 / 0" in text
    assert len(delivered) == 4 and readers_alive() <= before
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(Faulty(iter(()).__next__), 4, **readers))


@needs_fork
def test_a_killed_worker_raises_and_the_next_pass_works(tmp_path):
    def die_once():
        if (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    loader = DataLoader(Faulty(die_once), 4, collate_fn=list, **FORK, persistent_workers=True)
    assert len(list(loader)) == 10
    (tmp_path / "armed").touch()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(loader)
    assert len(list(loader)) == 10


@each_reader
def test_nothing_is_left_after_a_break(readers):
    gc.collect()
    before, limit = readers_alive(), CACHE.limit
    loader = DataLoader(range(100), 2, True, memory=12345, **readers)
    for _ in loader:
        break
    assert readers_alive() <= before and CACHE.limit == limit


class Where(Dataset):
    mark = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return os.getpid(), self.mark or 0


def mark_dataset(number):
    get_worker_info().dataset.mark = number + 10


def test_torchs_arguments_mean_the_same():
    before = readers_alive()
    method = "fork" if hasattr(os, "fork") else "spawn"
    arguments = None, False, None, None, 2, None, False, False, 90, mark_dataset, method
    with DataLoader(Where(), *arguments, persistent_workers=True) as loader:
        first = list(loader)
        assert [mark for _, mark in first] == [10, 11, 10, 11]
        next(iter(loader))
        assert list(loader) == first
    assert readers_alive() <= before
    assert list(DataLoader([], 4, True)) == []
    growing = DataLoader([1, 2])
    growing.dataset.append(3)
    with pytest.raises(ValueError, match="now has 3"):
        list(growing)
    with pytest.raises(TypeError, match="Give a path to ChunkLoader"):
        DataLoader("robot.zarr")


def test_threads_serve_a_notebook_on_windows(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    monkeypatch.setattr(Where, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Where", Where, raising=False)
    spawning = {"num_workers": 2, "multiprocessing_context": "spawn"}
    assert next(iter(DataLoader(Where(), **spawning)))[0] == os.getpid()
    with pytest.warns(FastpipeWarning, match="Pass threads="):
        assert list(DataLoader(range(4), 2, collate_fn=lambda s: sum(s), **spawning)) == [1, 5]


@pytest.mark.parametrize("line", ["zarr.open", "h5py.File"])
def test_raw_arrays_are_warned_of_once(small, line):
    with h5py.File(small / "episode_00.hdf5") as file:
        array = open_zarr(small / "robot")["data/image"]
        rows = Subset(array if line == "zarr.open" else file["observations/images/top"], range(9))
        loader = DataLoader(rows, 2, True)
        with pytest.warns(FastpipeWarning, match=rf"Change {line}.* to fastpipe.open_arrays\(path"):
            next(iter(loader))
        next(iter(loader))


class Scattered(own.Goals):
    def __getitem__(self, index):
        return super().__getitem__(index * 761 % len(self))


@pytest.mark.parametrize("readers", [{}, FORK], ids=["here", "fork"])
def test_a_dataset_that_jumps_is_warned_of_once(large, readers):
    loader = DataLoader(
        Scattered(open_arrays, large / "robot"), 64, True, memory=200_000, **readers
    )
    with pytest.warns(
        FastpipeWarning, match="decoded .* times.*larger memory=.*neighbouring"
    ) as caught:
        list(loader)
    assert sum("To be faster" in str(warning.message) for warning in caught) == 1


def test_the_memory_that_a_warning_names_is_enough(large):
    dataset = own.Interpolated(open_arrays, large / "robot")
    with pytest.warns(FastpipeWarning, match="too few to mix well") as caught:
        next(iter(DataLoader(dataset, 8, "chunks", memory=100_000)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        next(iter(DataLoader(dataset, 8, "chunks", memory=str(caught[0].message).split('"')[1])))


def test_ranks_whose_probes_would_differ_lose_no_sample(tmp_path):
    rows = open_arrays(write_store(tmp_path / "s", {"x": np.zeros((4000, 64))}, 20))["x"]

    class Unseeded(Dataset):
        def __init__(self, seed):
            self.draw = np.random.default_rng(seed).integers  # out of the loader's reach

        def __len__(self):
            return 3000

        def __getitem__(self, index):
            rows[index : index + self.draw(1, 900)]
            return index

    seen = []
    for rank in range(4):
        loader = DataLoader(
            Unseeded(rank), 50, "chunks", seed=0, memory="1MiB", rank=rank, world_size=4
        )
        with pytest.warns(FastpipeWarning, match="same reads on every rank"):
            seen += loader.sampler
    assert sorted(seen) == list(range(3000))


@pytest.mark.skipif(sys.platform == "darwin", reason="torch's OpenMP may be hidden there")
def test_reading_threads_start_no_teams_and_leave_the_users_threads_theirs():
    def count(_):
        return torch.get_num_threads()

    torch.set_num_threads(3)
    assert set(fastpipe.DataLoader(range(8), 2, collate_fn=count, threads=2)) == {1}
    with ThreadPoolExecutor(1) as later:
        assert later.submit(count, None).result() == torch.get_num_threads() == 3
