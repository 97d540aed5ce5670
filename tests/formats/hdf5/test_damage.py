"""Each fault is named, with its file and its array."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

from fastpipe import ChunkDataset, ChunkLoader, StoreError
from fastpipe.formats import open_sources
from tests.formats.hdf5 import writers
from tests.formats.helpers import flip, open_array, read, values


def load(source, **arguments):
    return list(ChunkLoader(source, 16, **arguments))


@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_a_cut_file(path, share):
    os.truncate(writers.robomimic(path), int(path.stat().st_size * share))
    with pytest.raises(StoreError, match=r"données\.h5: it is damaged or cut short"):
        ChunkDataset(path)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=str)
def test_a_file_that_changes_after_it_was_opened(path, storage):
    dataset = ChunkDataset(writers.robomimic(path, **storage), "obs/eef_pos")
    writers.robomimic(path, writers.LENGTHS[:5], **storage)
    with pytest.raises(StoreError, match=r"données\.h5/data/demo_0/obs/eef_pos.*has changed"):
        load(dataset)


@pytest.mark.parametrize(
    "storage, cause",
    [
        ({"fletcher32": True}, "fletcher32 checksum failed"),
        ({"compression": "gzip"}, "zlib could not decode"),
        ({"compression": "lzf"}, "lzf could not decode|filter returned failure"),
        ({"scaleoffset": 0, "compression": "gzip"}, "damaged or cut short"),
    ],
    ids=str,
)
def test_a_damaged_chunk(path, storage, cause):
    with h5py.File(path, "w") as file:
        stored = values((40, 64), "i4", most=3)
        array = file.create_dataset("x", data=stored, chunks=(10, 32), **storage)
        start = array.id.get_chunk_info_by_coord((20, 32)).byte_offset
    flip(path, start, 0x55)
    with pytest.raises(
        StoreError, match=rf"données\.h5/x, (chunk at \[20, 32\]|row 20).*({cause})"
    ):
        load(path)
    assert [found is True for found in open_array(path, "x").verify(2)] == [True, False]


def test_a_file_that_was_overwritten_under_the_users_own_handle(path, tmp_path):
    for name, rows in ((path, 30), (tmp_path / "new.h5", 20)):
        with h5py.File(name, "w") as file:
            file["x"] = np.arange(rows)
    with h5py.File(path, "r") as stale:
        assert len(stale["x"]) == 30
        path.write_bytes((tmp_path / "new.h5").read_bytes())
        assert len(ChunkDataset(path)) == 20


def test_a_file_that_is_being_written(path):
    with h5py.File(writers.robomimic(path), "a") as file:
        for source in (path, file):
            with pytest.raises(StoreError, match=r"données\.h5: it is open for writing"):
                ChunkDataset(source)


def test_a_file_whose_writer_died(path, tmp_path):
    with h5py.File(tmp_path / "live.h5", "w", libver="latest") as file:
        file["x"] = np.arange(5)
        file.flush()
        path.write_bytes((tmp_path / "live.h5").read_bytes())
    with pytest.raises(StoreError, match=r"données\.h5: it was left open for writing.*h5clear"):
        ChunkDataset(path)


def test_a_missing_plug_in_filter(path):
    with h5py.File(path, "w") as file:
        options = {"chunks": (4,), "compression": 40_000, "allow_unknown_filter": True}
        file.create_dataset("x", (4,), "u1", **options).id.write_direct_chunk((0,), b"abc")
        file["y"] = np.arange(4)
    with pytest.raises(StoreError, match=r"données\.h5/x: .*plug-in filter 40000.*hdf5plugin"):
        ChunkDataset(path)
    assert len(ChunkDataset(path, "y")) == 4


@pytest.mark.parametrize("keys", [None, ["actions", "obs/eef_pos"]])
def test_an_episode_that_lacks_a_key(path, keys):
    with h5py.File(writers.robomimic(path), "a") as file:
        del file["data/demo_7/obs/eef_pos"]
    with pytest.raises(StoreError, match=r"données\.h5/data/demo_7 has no array 'obs/eef_pos'"):
        ChunkDataset(path, keys)


@pytest.mark.parametrize("keys", [None, ["actions", "obs/eef_pos"]])
def test_an_episode_whose_arrays_disagree_in_length(path, keys):
    with h5py.File(writers.robomimic(path), "a") as file:
        del file["data/demo_7/obs/eef_pos"]
        file["data/demo_7/obs/eef_pos"] = np.zeros((12, 3))
    with pytest.raises(StoreError, match=r"données\.h5/data/demo_7/obs/eef_pos has 12 rows.* 11"):
        ChunkDataset(path, keys)


@pytest.mark.parametrize("storage", [{}, {"chunks": (4,)}, {"chunks": (4,), "scaleoffset": 0}])
def test_values_that_were_never_written(path, storage):
    with h5py.File(path, "w", userblock_size=512) as file:
        array = file.create_dataset("x", (8,), "i4", fillvalue=5, **storage)
        if storage:
            array[:4] = 5
    assert read(path, "x").tolist() == [5] * 8
    with pytest.raises(StoreError, match=r'données\.h5/x.*never written, and missing="raise"'):
        load(path, missing="raise")


def test_what_a_file_names_but_has_lost(path):
    with h5py.File(path, "w") as file:
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)  # h5py would read zeros
        file["far"], file["near"] = h5py.ExternalLink("gone.h5", "x"), h5py.SoftLink("/gone")
        file["circle"], file["fine"] = h5py.SoftLink("/circle"), np.arange(4)
    causes = {"virtual": r"gone\.h5", "far": r"gone\.h5", "near": "/gone", "circle": "in a circle"}
    for name, cause in causes.items():
        with pytest.raises(StoreError, match=rf"données\.h5/{name}.*{cause}"):
            ChunkDataset(path, name)
    assert len(ChunkDataset(path, "fine")) == 4


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty, damaged or not HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"CDF\x01\0\0", "netCDF-3"),
    ],
)
def test_a_folder_never_leaves_out_a_damaged_file(tmp_path, content, cause):
    folder = writers.aloha(tmp_path / "task", compress=False)
    (folder / "episode_3.hdf5").write_bytes(content)
    with pytest.raises(StoreError, match=rf"episode_3\.hdf5: .*{cause}"):
        ChunkDataset(folder)


def test_a_failing_server_is_not_called_damage(server):
    writers.robomimic(server.folder / "demos.hdf5", lengths=[200] * 3)
    source = open_sources(f"{server.url}/demos.hdf5/data/demo_0")[0]
    server.faults["demos.hdf5"] = [403] * 20
    with pytest.raises(PermissionError, match=r"demos\.hdf5/mask"):
        source.subsets()
    server.faults.clear()
    assert source.subsets()["train"].tolist() == [True]


def test_h5py_is_asked_for_only_once_a_file_is_hdf5(path):
    writers.robomimic(path, [3])
    code = (
        "import sys; sys.modules['h5py'] = None\n"
        "from fastpipe.formats import open_sources\n"
        "open_sources(sys.argv[1])"
    )
    run = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert 'pip install ".[hdf5]"' in run.stderr.splitlines()[-1]
