import copy
import errno
import json
import logging
import os
import shutil
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    FastpipeWarning,
    ImageFiles,
    PreloadedDataset,
    StoreError,
    open_arrays,
    to_zarr,
)
from fastpipe.batches.nested import leaves
from fastpipe.convert.draft import Draft
from fastpipe.convert.stamp import stamp_of
from tests.convert.datasets import Pictures, assert_same_samples, snapshot
from tests.processes import run_fresh

pytestmark = [
    pytest.mark.usefixtures("small_chunks"),
    pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning"),
]


def fail(path, at=83, error=OSError, **arguments):
    with pytest.raises(error, match="unreadable"):
        to_zarr(Pictures(fail_at=at, error=error), path, batch_size=5, **arguments)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_run_opens_nowhere_and_a_rerun_carries_on(tmp_path, out, error):
    fail(out, error=error)
    assert not out.exists()
    with pytest.raises((FileNotFoundError, StoreError)):
        ChunkDataset(tmp_path / "out.zarr.partial")
    with pytest.raises(StoreError, match="unfinished"):
        ChunkDataset(tmp_path / "out.zarr.partial/store")

    computed = []

    def count(batch):
        computed.append(len(batch[0]))
        return batch

    assert_same_samples(to_zarr(Pictures(), out, batch_size=5, transform=count), Pictures())
    assert sum(computed) == 8 * 5 + 20  # the checked batches, and the rest
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("batch_size", [3, 90])
def test_a_rerun_may_have_another_batch_size(out, batch_size):
    fail(out)
    assert_same_samples(to_zarr(Pictures(), out, batch_size=batch_size), Pictures())


def test_a_zarr_dataset_with_text_resumes(tmp_path, out, robot):
    source = ChunkDataset(robot, ["state"], with_index=True)

    def name_rows(batch, stop=60):
        if batch["row_index"][-1] >= stop:
            raise OSError("unreadable")
        return {"state": batch["state"], "name": [f"row {row}" for row in batch["row_index"]]}

    with pytest.raises(OSError, match="unreadable"):
        to_zarr(source, out, batch_size=7, transform=lambda batch: name_rows(batch, 40))
    written = to_zarr(source, out, batch_size=7, transform=name_rows)
    expected = [{"state": source[row]["state"], "name": f"row {row}"} for row in range(60)]
    assert_same_samples(written, expected)
    assert written.episode_ends.tolist() == source.episode_ends.tolist()


def test_a_killed_run_carries_on(out):
    script = f"""
import os, fastpipe
from fastpipe.convert import writer
from tests.convert.datasets import Pictures
writer._ROUND_BYTES = 1
class Dying(Pictures):
    def __getitem__(self, index):
        return os._exit(9) if index == 83 else super().__getitem__(index)
fastpipe.to_zarr(Dying(), {str(out)!r}, batch_size=5)
"""
    assert run_fresh("-c", script)[0] == [9]
    assert not out.exists()
    source = Pictures()
    assert_same_samples(to_zarr(source, out, batch_size=5), Pictures())
    assert len(set(source.reads)) < 90


@pytest.mark.parametrize("change", ["weights", "last row", "length", "dtype", "damage"])
def test_rows_that_differ_are_never_mixed_in(tmp_path, out, change):
    fail(out)
    source = Pictures(101 if change == "length" else 100, seed=int(change == "weights"))
    if change == "last row":
        source.images[79, 0, 0, 0] ^= 1
    elif change == "dtype":
        source.images = source.images.view(np.int8)
    elif change == "damage":
        for file in (tmp_path / "out.zarr.partial/store/data/1").rglob("0"):
            file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(FastpipeWarning, match="80 rows .* starts again"):
        assert_same_samples(to_zarr(source, out, batch_size=5), source)


class Files:
    """Reads a number from each of its files."""

    def __init__(self, folder, values):
        self.files = [str(folder / f"{row}.txt") for row in range(len(values))]
        for file, value in zip(map(Path, self.files), map(str, values), strict=True):
            if not file.exists() or file.read_text() != value:
                file.write_text(value)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return int(Path(self.files[index]).read_text())


def array_at(where, values):
    """An array that is written only where it differs."""
    array = zarr.open_array(where, mode="a", shape=(12,), chunks=(2,), dtype="i8", fill_value=-1)
    for row in np.flatnonzero(array[:] != values):
        array[row] = values[row]
    return array


def stored_in(folder, values):
    array_at(str(folder / "x"), values)
    return folder / "x"


def images_in(folder, values):
    files = [folder / f"{row}.png" for row in range(len(values))]
    for file, value in zip(files, values, strict=True):
        image = pytest.importorskip("PIL.Image").new("L", (1, 1), value)
        if not file.exists() or value != int(file.stem):
            image.save(file)
    return ImageFiles(files, resize=(1, 1))


class Annotated:
    """Keeps its values in an object that is no dataset, as torchvision's COCO datasets do."""

    def __init__(self, rows):
        self.annotations = SimpleNamespace(rows=rows, log=logging.getLogger(__name__))

    def __len__(self):
        return len(self.annotations.rows)

    def __getitem__(self, index):
        return self.annotations.rows[index].value


@dataclass(slots=True)
class Row:
    value: int


class Relabelled(ChunkDataset):
    def __init__(self, folder, values):
        super().__init__(stored_in(folder, range(12)))
        self.values = values

    def __getitem__(self, index):
        return self.values[index]


MEMORY = {}
EDITED = {
    "list": lambda _, values: values,
    "tensor": lambda _, values: Subset(TensorDataset(torch.tensor(values)), range(12)),
    "files": Files,
    "a plain object": lambda _, values: Annotated([*map(Row, values)]),
    "a subclass's list": Relabelled,
    "preloaded": lambda _, values: PreloadedDataset(torch.tensor(values), "cpu"),
    "images": images_in,
    "store": stored_in,
    "store in memory": lambda _, values: ChunkDataset(array_at(MEMORY, values)),
    "zarr array": lambda folder, values: {"x": array_at(str(folder / "x"), values)},
    "open_arrays": lambda folder, values: (open_arrays(stored_in(folder, values)),),
}


@pytest.mark.parametrize("kind", EDITED)
def test_an_edit_to_a_row_that_is_not_recomputed_is_noticed(tmp_path, out, monkeypatch, kind):
    monkeypatch.setattr("fastpipe.convert.resuming._CHECKED_BATCHES", 1)
    values = [*range(12)]

    def write(stop):
        def until(batch):
            numbers = leaves(batch)[0].reshape(2, -1)[:, 0].long()
            if numbers[0] >= stop:
                raise OSError("unreadable")
            return numbers

        return to_zarr(EDITED[kind](tmp_path, values), out, batch_size=2, transform=until)

    for stop in (6, 8):  # the second run carries on, with no warning
        with pytest.raises(OSError, match="unreadable"):
            write(stop)
    values[3] = 33
    with pytest.warns(FastpipeWarning, match="8 rows .* starts again"):
        assert_same_samples(write(99), values)


CAT, DOG = np.eye(2)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([[1, 2], [3]], [[1], [2, 3]]),
        ([None, 1], [1, None]),
        ({"a.png": 1}, {"b.png": 1}),
        ([CAT, DOG, CAT], [CAT, DOG, DOG]),
    ],
    ids=["ragged", "gaps", "keys", "repeats"],
)
def test_labels_that_only_move_change_the_stamp(out, before, after):
    stamps = [stamp_of(OwnDataset(it), out) for it in (before, copy.deepcopy(before), after)]
    assert stamps[0] == stamps[1] != stamps[2]


@pytest.mark.parametrize(("chunk", "stored"), [(3, None), (3, b""), (11, b"")])
def test_a_rerun_keeps_no_lost_or_damaged_chunk(tmp_path, out, monkeypatch, chunk, stored):
    monkeypatch.setattr("fastpipe.convert.resuming._CHECKED_BATCHES", 2)
    fail(out)
    folder = tmp_path / "out.zarr.partial/store/data/0"
    file = folder / (f"c/{chunk}/0/0/0" if (folder / "c").exists() else f"{chunk}.0.0.0")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink() if stored is None else file.write_bytes(stored)
    with pytest.warns(FastpipeWarning, match="starts again"):
        assert_same_samples(to_zarr(Pictures(), out, batch_size=5), Pictures())


def test_a_replacement_reaches_the_disk_before_the_old_store_goes(tmp_path, out, monkeypatch):
    to_zarr(Pictures(seed=1), out)
    before, synced = snapshot(out), set()

    def sync(descriptor):
        assert snapshot(out) == before
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", sync)
    to_zarr(Pictures(), out, overwrite=True)
    assert synced >= {path.stat().st_ino for path in out.rglob("*") if path.is_file()}


def test_a_failed_write_loses_no_row(out, monkeypatch):
    write, calls = zarr.Array.__setitem__, []

    def fill_the_disk(array, rows, values):
        calls.append(rows)
        if len(calls) == 8:
            raise OSError(errno.ENOSPC, "disk full")
        write(array, rows, values)

    monkeypatch.setattr(zarr.Array, "__setitem__", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        to_zarr(Pictures(), out, batch_size=5)
    assert_same_samples(to_zarr(Pictures(), out, batch_size=5), Pictures())


def test_a_store_survives_until_its_replacement_is_whole(tmp_path, out):
    to_zarr(Pictures(seed=1), out)
    before = snapshot(out)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        to_zarr(Pictures(), out)
    fail(out, overwrite=True)
    assert snapshot(out) == before
    assert_same_samples(to_zarr(Pictures(), out, overwrite=True), Pictures())
    assert list(tmp_path.iterdir()) == [out]


def test_a_failed_swap_puts_the_old_store_back(out, monkeypatch):
    to_zarr(Pictures(seed=1), out)
    before, rename = snapshot(out), Path.rename

    def refuse_new_store(path, target):
        if (path.name, target) == ("store", out):
            raise PermissionError("in use")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="close any program"):
        patch.setattr(Path, "rename", refuse_new_store)
        to_zarr(Pictures(), out, overwrite=True)
    assert snapshot(out) == before
    assert_same_samples(to_zarr(Pictures(), out, overwrite=True), Pictures())


def test_a_swap_that_was_killed_halfway_is_undone(tmp_path, out):
    to_zarr(Pictures(seed=1), out)
    before = snapshot(out)
    fail(out, overwrite=True)
    out.rename(tmp_path / "out.zarr.partial/replaced")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        to_zarr(Pictures(), out)
    assert snapshot(out) == before


@pytest.mark.parametrize("name", ["file", "folder", "marked", "array", "busy"])
def test_nothing_but_a_zarr_store_is_replaced(tmp_path, name):
    zarr.open_group(str(tmp_path / "marked"), mode="w")
    zarr.open_array(str(tmp_path / "array"), mode="w", shape=(1,), dtype="u1")
    for file in (
        "file",
        "folder/notes",
        "marked/photos/cat.jpg",
        "array/1.jpg",
        "busy.partial/store/notes",
    ):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("precious")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError):
        to_zarr(Pictures(), tmp_path / name, overwrite=True)
    assert snapshot(tmp_path) == before


class OwnDataset:
    def __init__(self, reference):
        self.reference = reference

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


SOURCES = {
    "path": str,
    "dataset": ChunkDataset,
    "array": lambda path: ChunkDataset(path / "data/state"),
    "wrapped": lambda path: ConcatDataset([Subset(ChunkDataset(path), [0])]),
    "zarr array": lambda path: zarr.open_group(str(path), mode="r")["data/state"],
    "holds a group": lambda path: OwnDataset({"root": zarr.open_group(str(path), mode="r")}),
    "holds a path": lambda path: OwnDataset(str(path)),
    "holds many": lambda path: OwnDataset([*range(3000), path]),
    "open_arrays": lambda path: OwnDataset(open_arrays(path)),
    "a loader's samples": lambda path: (batch["state"][0] for batch in ChunkLoader(path, 1)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_writing_over_or_into_the_source_is_refused(tmp_path, robot, source, monkeypatch):
    path = shutil.copytree(robot, tmp_path / "robot.zarr")
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path)
    for target in (path, "robot.zarr/../robot.zarr/", path / "data/state", path / "data/state/new"):
        with pytest.raises(ValueError, match="which the dataset reads"):
            to_zarr(SOURCES[source](path), target, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_store_may_stand_inside_a_folder_of_images(tmp_path, out):
    assert len(to_zarr(OwnDataset(tmp_path), out)) == 3


def test_a_second_writer_is_refused(out, monkeypatch):
    monkeypatch.setattr("fastpipe.convert.draft._LOCK_SECONDS", 0)
    with Draft(out), pytest.raises(RuntimeError, match="rank 0 only"):
        to_zarr(Pictures(), out)


def test_a_newer_releases_draft_is_left_alone(tmp_path, out):
    fail(out)
    (tmp_path / "out.zarr.partial/progress.json").write_text(json.dumps({"version": 2}))
    before = snapshot(tmp_path)
    with pytest.raises(StoreError, match="newer fastpipe"):
        to_zarr(Pictures(), out)
    assert snapshot(tmp_path) == before


def test_free_space_is_checked_first(tmp_path, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(OSError, match=r"9\.6 KiB.* has 4\.0 KiB free"):
        to_zarr(Pictures(), out)
    assert not list(tmp_path.iterdir())
    with pytest.warns(FastpipeWarning, match="If the disk fills up"):
        to_zarr(torch.zeros(100, 90, dtype=torch.uint8), out)


@pytest.mark.parametrize("path", ["memory://out.zarr", "out.zarr.zip"])
def test_only_local_folders_are_written(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local folder"):
        to_zarr(Pictures(), path)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("traceable")
def test_memory_is_bounded(out, monkeypatch):
    monkeypatch.setattr("fastpipe.convert.columns.CHUNK_BYTES", 2**20)
    monkeypatch.setattr("fastpipe.convert.writer._ROUND_BYTES", 2**21)
    held = []

    def expand(batch):
        held.append(tracemalloc.get_traced_memory()[0])
        return [bytes(2**18) for _ in batch]

    tracemalloc.start()
    try:
        to_zarr(torch.arange(400), out, transform=expand, batch_size=4)
    finally:
        tracemalloc.stop()
    assert len(held) == 100 and max(held) < 25 * 2**20  # of 100 MiB


def test_a_cloud_path_is_neither_written_to_nor_downloaded(tmp_path, out):
    class CloudPath:
        """As a local path, cloudpathlib's is a copy in a temporary folder, made on demand."""

        def __str__(self):
            return "s3://bucket/a"

        def __fspath__(self):
            (tmp_path / "downloaded").touch()
            return str(tmp_path / "copy")

    with pytest.raises(ValueError, match="writes a local folder"):
        to_zarr([1, 2], CloudPath())
    dataset = torch.utils.data.TensorDataset(torch.arange(2))
    dataset.files = [CloudPath()]
    to_zarr(dataset, out)
    assert not (tmp_path / "downloaded").exists()
