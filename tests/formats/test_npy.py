import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpipe import ChunkDataset, ChunkLoader, PreloadedLoader, StoreError, to_zarr
from fastpipe.cli.main import main
from fastpipe.stores import spill
from fastpipe.stores.local.stamps import Stamp
from tests.formats.helpers import assert_same, open_array, read, read_all, snapshot, values


def save(folder, **arrays):
    folder.mkdir(exist_ok=True)
    for name, data in arrays.items():
        np.save(folder / name, data)
    return folder


@settings(max_examples=60)
@given(
    st.sampled_from([(), (0, 3), (5000,), (700, 3), (40, 20, 30), (3, 0), (1, 2, 3, 4)]),
    st.sampled_from(["?", "u1", ">i2", "<f2", ">f8", ">c8", "S3", ">U2"]),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_it_equals_numpy(tmp_path_factory, shape, dtype, order, version):
    path = tmp_path_factory.mktemp("a") / "known by content"
    data = np.array(values(shape, dtype), order=order)
    with path.open("wb") as file:
        np.lib.format.write_array(file, data, version)
    array = pickle.loads(pickle.dumps(open_array(path)))
    assert_same(read_all(array), data)
    assert_same(read_all(array, fetch=True), data)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [16, 3000])
def test_a_file_larger_than_memory_streams_well_shuffled(tmp_path, order, width):
    data = np.array(values((2_400_000 // width, width)), order=order)
    data[:, 0] = np.arange(len(data)) * 16 // len(data)
    folder = save(tmp_path / "set", x=data)
    before = snapshot(folder)
    memory = data.nbytes // 3 if order == "C" or width == 16 else 2 * data.nbytes // 3
    with pytest.warns(match="To be faster") if (order, width) == ("F", 3000) else np.errstate():
        loader = ChunkLoader(folder / "x.npy", 200, shuffle=True, memory=memory)
    wanted, batches = list(loader.sampler), list(loader)
    assert "once for all" not in repr(loader) and sorted(wanted) == list(range(len(data)))
    assert np.array_equal(torch.cat(batches), data[wanted])
    assert np.mean([len(batch[:, 0].unique()) for batch in batches]) > 15.5
    assert "shuffled exactly" in repr(loader)
    assert snapshot(folder) == before


def test_folders_globs_and_archives(tmp_path, capsys):
    for part in (2, 10):
        folder = save(tmp_path / f"run{part}", state=np.full((5, 2), part), action=np.arange(5))
        (folder / "._state.npy").write_bytes(b"left by macOS")
    np.savez(tmp_path / "run.npz", state=np.ones((5, 2)))
    dataset = ChunkDataset(f"{tmp_path}/run*[0-9]", windows={"action": [0, 1]})
    assert [int(sample["state"][0]) for sample in dataset] == [2] * 4 + [10] * 4
    assert dataset.episode_ends.tolist() == [5, 10]
    assert len(ChunkDataset(f"{tmp_path}/*/state.npy")) == 10
    assert ChunkDataset(tmp_path / "run.npz")[4]["state"].tolist() == [1, 1]
    for other in (ChunkLoader(to_zarr(dataset, tmp_path / "z"), 8), PreloadedLoader(dataset, 8)):
        assert next(iter(other))["action"].tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]] * 2
    assert main(["inspect", str(tmp_path / "run2"), "--verify"]) == 0
    assert "raw" in capsys.readouterr().out


@pytest.mark.parametrize("order", "CF")
def test_a_file_on_a_server(server, tmp_path, order):
    data = np.array(values((3000, 5, 40), ">i2"), order=order)
    save(server.folder / "set", x=data)
    for url in ("set/x.npy", "set/*.npy"):
        assert_same(read(f"{server.url}/{url}"), data)
    loader = ChunkLoader(f"{server.url}/set", 1000, cache_dir=tmp_path / "cache")
    assert np.array_equal(torch.cat([batch["x"] for batch in loader]), data)


@pytest.mark.parametrize(
    ("data", "kept", "cause"),
    [
        (np.array([{}, 1], object), None, "Python objects"),
        (np.zeros(3, "i4,f4"), None, "each field"),
        (np.zeros((9, 9)), -1, "cut short.*needs 776 bytes, and it has 775"),
        (np.zeros((9, 9)), 40, "header"),
    ],
)
def test_bad_files_are_named_with_their_cause(tmp_path, data, kept, cause):
    path = save(tmp_path, good=np.zeros(9), x=data) / "x.npy"
    path.write_bytes(path.read_bytes()[:kept])
    for source in (path, tmp_path, f"{tmp_path}/*.npy"):
        with pytest.raises(StoreError, match=rf"x\.npy.*{cause}"):
            ChunkDataset(source)


def test_an_empty_file_is_no_stray(tmp_path):
    (save(tmp_path, a=np.zeros(9)) / "b.npy").touch()
    with pytest.raises(StoreError, match=r"b\.npy"):
        ChunkDataset(f"{tmp_path}/*.npy")


@pytest.mark.parametrize("order", "CF")
def test_a_file_that_is_written_again_is_never_misread(tmp_path, order):
    path = save(tmp_path, x=np.zeros((600, 50), order=order)) / "x.npy"
    loader, written = ChunkLoader(path, 8), path.stat().st_mtime_ns
    np.save(path, np.ones((1200, 50), "f4"))
    os.utime(path, ns=(written + 100, written + 100))  # the least step on Windows
    with pytest.raises(StoreError, match=r"x\.npy.*changed"):
        next(iter(loader))


@pytest.mark.parametrize("order", "CF")
def test_a_swapped_file_is_refused_but_a_new_mode_or_link_is_not(tmp_path, order):
    data = np.zeros((600, 50), order=order)
    path = save(tmp_path, x=data, y=data + 1) / "x.npy"
    os.utime(tmp_path / "y.npy", ns=(0, path.stat().st_mtime_ns))
    dataset = ChunkDataset(path)
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    assert not next(iter(ChunkLoader(dataset, 600))).any()
    path.chmod(0o600)  # or Windows would not replace it
    while Stamp.of(str(tmp_path / "y.npy")).changed <= Stamp.of(str(path)).changed:
        (tmp_path / "y.npy").chmod(0o400)  # until a coarse clock has moved on
    os.replace(tmp_path / "y.npy", path)
    with pytest.raises(StoreError, match="has changed"):
        next(iter(ChunkLoader(dataset, 600)))


@pytest.mark.parametrize("rows", [100, 3000])
def test_a_fortran_file_is_never_mapped(tmp_path, monkeypatch, rows):
    """Reading a mapped file that has just been cut short kills the process."""
    data = np.asfortranarray(values((rows, 3, 5), ">i4"))
    array = open_array(save(tmp_path, x=data) / "x.npy")
    monkeypatch.delattr("mmap.mmap")
    assert_same(read_all(array), data)


def test_the_arrays_of_one_npz_are_inflated_once_and_only_if_read(tmp_path, monkeypatch):
    data = {name: values((3000, 400)) for name in ("x", "y", "unread")}
    np.savez_compressed(tmp_path / "a.npz", **data)
    usage, written, write = shutil.disk_usage(tmp_path)._replace(free=4e6), [], spill._write
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(spill, "_IN_USE", {})
    monkeypatch.setattr(spill, "_write", lambda *to: written.append(len(to[2])) or write(*to))
    dataset = ChunkDataset(tmp_path / "a.npz", ["x", "y"])
    assert open_array(tmp_path / "a.npz/unread.npy").shape == (3000, 400)
    for row in (2000, 5, 900):
        assert all(np.array_equal(dataset[row][name], data[name][row]) for name in "xy")
    assert sum(written) == 2 * (128 + data["x"].nbytes)
