"""HDF5 crashes a process that ends with one of our handles open."""

import subprocess
import sys

import pytest

h5py = pytest.importorskip("h5py")

PROGRAM = """
import atexit, contextlib, ctypes, sys, threading, time
path = sys.argv[1]
atexit.register(lambda: print(fastpipe.ChunkDataset(path)[1]["x"].item()))  # runs after ours
import fastpipe

file = fastpipe.ChunkDataset(path).table.sources[0]._entry.file
with file.opened("x") as array:  # as a traceback may hold one for ever
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))

def read_for_ever():
    while True:
        with contextlib.suppress(RuntimeError), file.opened("x"):
            time.sleep(0.01)
        time.sleep(0.001)

threading.Thread(target=read_for_ever, daemon=True).start()
time.sleep(0.05)
"""


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [5, 7]
    return tmp_path / "a.h5"


def test_a_process_ends_cleanly_whatever_still_reads(path):
    ended = subprocess.run([sys.executable, "-c", PROGRAM, path], capture_output=True, timeout=300)
    assert (ended.returncode, ended.stdout.strip(), ended.stderr) == (0, b"7", b"")


def test_a_failed_read_leaves_no_handle_open(path, monkeypatch):
    from fastpipe import ChunkDataset
    from fastpipe.formats.hdf5 import handles

    def fail(*_):
        raise OSError("planted")

    file = ChunkDataset(path).table.sources[0]._entry.file
    with pytest.raises(OSError, match="planted"), file.opened("x") as array:
        monkeypatch.setattr(handles, "_read_once", fail)
        array[:]
    assert not array.id.valid
