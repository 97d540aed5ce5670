"""Where Windows differs. These run everywhere, and `make test-windows` shows the difference."""

import io
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastpipe
from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, native, open_arrays, to_zarr
from fastpipe.batches.nested import leaves
from fastpipe.cli.main import main
from fastpipe.convert.stamp import stamp_of
from fastpipe.stores.globs import is_pattern
from fastpipe.stores.remote import transports
from tests.formats.helpers import BYTES, ZSTD, values, write_group, write_v2, write_v3, zip_folder

ROWS = values((8, 6))


def unpack_over(path, data):
    """As an archive's file of the same size and mtime would be, in the same inode."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_chunk_that_keeps_its_size_and_mtime_is_read_again(tmp_path):
    source = write_v3(tmp_path / "x", ROWS, (4, 6), [BYTES, ZSTD])

    def assert_reads(expected):
        assert np.array_equal(open_arrays(source)[:], expected)
        with ChunkLoader(source, 8, decoded_dir=tmp_path / "kept") as loader:
            assert np.array_equal(leaves(next(iter(loader)))[0], expected)

    assert_reads(ROWS)
    stamp = stamp_of(ChunkDataset(source), tmp_path / "out")
    unpack_over(source / "c/0/0", (source / "c/1/0").read_bytes())
    assert_reads(ROWS[[4, 5, 6, 7] * 2])
    assert stamp_of(ChunkDataset(source), tmp_path / "out") != stamp  # so to_zarr starts again


def test_only_stamps_know_of_ctime():
    files = Path(fastpipe.__file__).parent.rglob("*.py")
    assert [file.name for file in files if b"st_ctime" in file.read_bytes()] == ["stamps.py"]


@pytest.mark.parametrize("name", ["g", "g/x", "g*", "g.zip", "g.zip/x", "npy", "npy/*.npy"])
def test_the_prefix_of_long_paths(tmp_path, name):
    prefix = "\\\\?\\" if sys.platform == "win32" else ""
    assert not is_pattern("\\\\?\\C:\\data")
    root = Path(prefix + str(tmp_path))  # no longer, since Wine resolves only 260 characters
    write_v3(write_group(root / "g", 3) / "x", ROWS, (4, 6), [BYTES, ZSTD])
    if "zip" in name:
        zip_folder(root / "g", root / "g.zip")
    (root / "npy").mkdir()
    np.save(root / "npy/x.npy", ROWS)
    copy = to_zarr(ChunkDataset(root / name), root / "copy")
    with ChunkLoader(copy, 8, decoded_dir=root / "kept") as loader:
        assert np.array_equal(leaves(next(iter(loader)))[0], ROWS)
    assert list((root / "kept").glob("*/??/*"))


@pytest.mark.parametrize("words", [["inspect"], ["bench", "--seconds", "0.01"]])
def test_output_that_is_redirected_in_a_code_page(tmp_path, monkeypatch, words):
    source = write_v2(tmp_path / "数据", ROWS, (4, 6))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main([*words, str(source)]) == 0
    assert rb"\u6570\u636e" in sys.stdout.buffer.getvalue()


def test_a_store_with_read_only_parts_is_replaced(tmp_path):
    to_zarr(torch.zeros(4), tmp_path / "out")
    for path in (tmp_path / "out").rglob("*"):
        path.chmod(stat.S_IREAD | stat.S_IEXEC)
    assert to_zarr(torch.ones(4), tmp_path / "out", overwrite=True)[0] == 1
    assert os.listdir(tmp_path) == ["out"]


def test_an_old_file_that_cannot_be_deleted_stops_no_call(tmp_path, monkeypatch):
    def unless_in_use(path, unlink=os.unlink, **options):
        if os.path.basename(path) == "Thumbs.db":
            raise PermissionError("in use")
        unlink(path, **options)

    to_zarr(torch.zeros(4), tmp_path / "out")
    (tmp_path / "out/Thumbs.db").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unless_in_use)
        for value in (1, 2):
            with pytest.warns(FastpipeWarning, match="in use, and remain in .*out.partial"):
                assert to_zarr(torch.full([4], value), tmp_path / "out", overwrite=True)[0] == value
    assert to_zarr(torch.full([4], 3), tmp_path / "out", overwrite=True)[0] == 3
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.filterwarnings("ignore:Some old files are in use")
def test_a_store_that_was_open_is_replaced_once_it_is_closed(tmp_path):
    to_zarr(torch.zeros(4), tmp_path / "out")
    with next(path for path in (tmp_path / "out").rglob("*") if path.is_file()).open("rb"):
        try:
            to_zarr(torch.ones(4), tmp_path / "out", overwrite=True)
        except PermissionError as error:  # Windows moves no folder that holds an open file
            assert "close any program" in str(error) and ChunkDataset(tmp_path / "out")[0] == 0
    assert to_zarr(torch.ones(4), tmp_path / "out", overwrite=True)[0] == 1
    assert os.listdir(tmp_path) == ["out"]


def test_a_transport_outlives_its_module(monkeypatch):
    transport, inherited = transports.Transport(dict, (), {}, 1), transports._INHERITED
    transport._made = {os.getpid(): "own", -1: "the parent's"}
    for name in ("os", "_INHERITED"):  # as when Python exits
        monkeypatch.setattr(transports, name, None)
    del transport
    assert inherited.pop() == "the parent's" and "own" not in inherited


@pytest.mark.parametrize(("platform", "is_advised"), [("win32", False), ("darwin", True)])
def test_a_compiler_is_advised_only_where_it_would_help(monkeypatch, platform, is_advised):
    with monkeypatch.context() as patch:
        patch.delenv(native.SWITCH, raising=False)
        patch.setattr(native, "core", None)
        patch.setattr(sys, "platform", platform)
        assert ("compiler" in native.decoding_path()) == is_advised
