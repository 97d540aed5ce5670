import shutil
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import DataLoader, IterableDataset

from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, StoreError, to_zarr
from fastpipe.convert import writer
from tests.convert.datasets import Pictures, assert_same_samples, snapshot

pytestmark = pytest.mark.filterwarnings(
    "error::fastpipe.FastpipeWarning", "error:.*Zarr V3 specification"
)


def stream(dataset):
    return (dataset[index] for index in range(len(dataset)))


class Iterated(IterableDataset):
    """Its length is only an estimate, as WebDataset's may be."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return stream(self.dataset)

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("kind", "length", "batch_size"),
    [(stream, 45, 7), (Iterated, 21, 7), (stream, 1, 64), (lambda x: DataLoader(x, None), 7, 7)],
)
def test_a_stream_gives_its_samples(out, small_chunks, kind, length, batch_size):
    source = Pictures(length)
    written = to_zarr(kind(source), out, batch_size=batch_size)
    assert source.reads == [*range(length)]
    assert_same_samples(written, source)
    np.testing.assert_array_equal(zarr.open_group(str(out), mode="r")["data/0"][:], source.images)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_a_generator_may_reuse_its_buffers(out, transform):
    def reusing():
        sample = {"x": np.zeros(2), "y": torch.zeros(()), "name": ""}
        for number in range(10):
            sample["x"][:], sample["name"] = number, str(number)
            sample["y"].fill_(-number)
            yield sample

    (batch,) = ChunkLoader(to_zarr(reusing(), out, batch_size=4, transform=transform), 10)
    assert batch["x"][:, 0].tolist() == (-batch["y"]).tolist() == [*range(10)]
    assert list(batch["name"]) == [*"0123456789"]


@pytest.mark.parametrize("mark", ["is_first", "step/is_last", "number", "file", "a list"])
def test_episodes_are_marked_in_the_stream(out, monkeypatch, mark):
    monkeypatch.setattr("fastpipe.convert.columns.CHUNK_BYTES", 4096)
    ends = []

    def steps():
        for number, length in enumerate([3, 1, 1, 4]):
            for step in range(length):
                flags = {"is_first": step == 0, "step": {"is_last": step == length - 1}}
                yield {"number": 7 - number, "file": f"{number % 2}.mcap", **flags}
            ends.append(sum(ends[-1:]) + length)

    written = to_zarr(steps(), out, batch_size=4, episodes=ends if mark == "a list" else mark)
    assert written.episode_ends.tolist() == [3, 4, 5, 9]


@pytest.mark.parametrize(
    ("samples", "arguments", "error", "message"),
    [
        ([], {}, ValueError, "stream is empty"),
        ([np.zeros(2)] * 5 + [np.zeros(1)], {}, ValueError, r"dataset\[5\] has shape \(1,\)"),
        ([0] * 5 + [0.5], {}, ValueError, r"dataset\[5\] is float64, and int64"),
        ([{"a": 1}] * 5 + [{"b": 1}], {}, ValueError, "same structure"),
        ([1] * 5 + [None], {}, TypeError, r"dataset\[5\] is a NoneType"),
        ([1, 2, 3], {"episodes": [2, 4]}, ValueError, "finish at the number of rows, 3"),
        ([{"a": 1}], {"episodes": "b"}, ValueError, "episodes must name"),
        ([1.0], {"transform": torch.nn.Dropout()}, ValueError, "training mode"),
    ],
)
def test_a_wrong_stream_is_explained_and_leaves_nothing(out, samples, arguments, error, message):
    with pytest.raises(error, match=message):
        to_zarr(iter(samples), out, batch_size=2, **arguments)
    assert not list(out.parent.iterdir())


def test_a_call_that_is_refused_uses_up_no_sample(tmp_path, out, robot):
    samples = iter(range(3))
    with pytest.raises(ValueError, match="each worker would give all"):
        to_zarr(samples, out, num_workers=2)
    with pytest.raises(FileExistsError):
        to_zarr(samples, robot)
    assert list(samples) == [0, 1, 2]
    for batches in (DataLoader([1, 2]), ChunkLoader(robot), iter(ChunkLoader(robot))):
        with pytest.raises(TypeError, match=r"pass its \.dataset"):
            to_zarr(batches, out)
    with pytest.raises(TypeError, match="a generator function's result"):
        to_zarr(stream, out)


@pytest.mark.parametrize("kind", [stream, Iterated, lambda x: islice(map(dict, x), 9)])
def test_the_store_that_a_stream_reads_is_not_replaced(out, robot, kind):
    shutil.copytree(robot, out)
    with pytest.raises(ValueError, match="which the dataset reads"):
        to_zarr(kind(ChunkDataset(out)), out, overwrite=True)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_stream_changes_nothing(tmp_path, out, robot, small_chunks, error):
    shutil.copytree(robot, out)
    before = snapshot(tmp_path)
    with pytest.raises(error, match="unreadable"):
        to_zarr(stream(Pictures(fail_at=43, error=error)), out, batch_size=5, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("kind", [stream, list])
def test_what_a_killed_stream_leaves_neither_opens_nor_is_kept(
    tmp_path, out, small_chunks, kind, monkeypatch
):
    turn, write_round = threading.Lock(), writer.Writer._write_round

    def in_turn(*arguments):
        with turn:  # Windows cannot replace a file that is being copied
            write_round(*arguments)

    def copying(samples):
        """The copy is what a kill at that moment would leave."""
        yield from samples
        while not list(tmp_path.glob("first.partial/store/data/0/[c0]*")):
            yield samples[0]
        with turn, pytest.raises(StoreError, match="unfinished"):
            ChunkDataset(tmp_path / "first.partial/store")
        assert not (tmp_path / "first").exists()
        unsettled = shutil.ignore_patterns("*.partial")
        with turn:
            shutil.copytree(tmp_path / "first.partial", f"{out}.partial", ignore=unsettled)

    monkeypatch.setattr(writer.Writer, "_write_round", in_turn)
    to_zarr(copying(list(stream(Pictures(45)))), tmp_path / "first", batch_size=5)
    other = list(stream(Pictures(9, seed=1)))
    assert_same_samples(to_zarr(kind(other), out), other)
    assert not (tmp_path / "out.zarr.partial").exists()


def test_a_stream_keeps_no_rows_of_an_earlier_run(out):
    with pytest.raises(OSError, match="unreadable"):
        to_zarr(Pictures(20, fail_at=13), out, batch_size=5, allow_random=True)
    with pytest.warns(FastpipeWarning, match="10 rows .* starts again"):
        assert_same_samples(to_zarr(stream(Pictures(20)), out, batch_size=5), Pictures(20))


def test_memory_is_bounded(out, monkeypatch):
    monkeypatch.setattr("fastpipe.convert.writer._ROUND_BYTES", 2**21)
    tracemalloc.start()
    try:
        written = to_zarr((bytes(2**19) for _ in range(100)), out, batch_size=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(written) == 100 and peak < 25 * 2**20  # of 50 MiB
