import errno
import os
import shutil
from collections import Counter
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import torch

from fastpipe import ChunkLoader, FastpipeWarning, StoreError
from fastpipe.formats import decoded_dir
from fastpipe.formats.decoded_dir import FOLDER
from fastpipe.formats.reading import Reader
from fastpipe.formats.zarr.array import ZarrArray
from fastpipe.native import calls
from fastpipe.stores.cache import disk_cache
from tests.formats.helpers import (
    BYTES,
    ZSTD,
    sharding,
    snapshot,
    values,
    write_v2,
    write_v3,
    zip_folder,
)
from tests.processes import run_fresh

DATA = values((64, 500))
ENTRY_BYTES = 4 * 500 + 8
pytestmark = pytest.mark.filterwarnings("ignore:.*to mix well")


@pytest.fixture
def store(tmp_path):
    return write_v2(tmp_path / "store", DATA, (4, 500), numcodecs.GZip())


@pytest.fixture
def decodings(monkeypatch):
    counts, new_band = Counter(), ZarrArray.new_band

    def counting(array, band, *rest):
        counts[band] += 1
        return new_band(array, band, *rest)

    monkeypatch.setattr(ZarrArray, "new_band", counting)
    return counts


def epoch(source, folder, **arguments):
    return torch.cat(list(ChunkLoader(source, 8, decoded_dir=folder / "kept", **arguments))).numpy()


def entries(folder):
    return sorted((folder / "kept" / FOLDER).glob("??/*"))


def test_later_runs_and_other_ranks_decode_nothing(store, tmp_path, decodings):
    streaming = {"shuffle": True, "seed": 0, "memory": 12_000}
    order = list(ChunkLoader(store, 8, **streaming).sampler)
    assert np.array_equal(epoch(store, tmp_path, **streaming), DATA[order])
    assert decodings == Counter(range(16))
    decodings.clear()
    assert np.array_equal(epoch(store, tmp_path, **streaming), DATA[order])
    assert np.array_equal(epoch(store, tmp_path, rank=1, world_size=2), DATA[32:])
    assert not decodings


@pytest.mark.parametrize("kind", ["folder", "shards", "zip", "hdf5"])
def test_a_changed_source_is_noticed_and_takes_no_more_room(tmp_path, kind):
    def write(data):
        if kind == "hdf5":
            with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
                file.create_dataset("x", data=data, chunks=(4, 500), shuffle=True)
            os.utime(tmp_path / "x.h5", (0, 0))  # as an archive would, and the size is the same
            return f"{tmp_path}/x.h5/x"
        codecs = [sharding((4, 500), [BYTES, ZSTD])] if kind == "shards" else [BYTES, ZSTD]
        path = write_v3(tmp_path / "x", data, (16 if kind == "shards" else 4, 500), codecs)
        return zip_folder(path, tmp_path / "x.zip") if kind == "zip" else path

    for data in (DATA, DATA[::-1]):
        assert np.array_equal(epoch(write(data), tmp_path), data)
        assert len(entries(tmp_path)) == 16


@pytest.mark.parametrize("kind", ["zarr", "hdf5"])
def test_uncompressed_chunks_are_not_copied(tmp_path, kind):
    source = tmp_path / "x"
    if kind == "zarr":
        write_v2(source, DATA, (4, 500))
    else:
        with pytest.importorskip("h5py").File(source, "w") as file:
            file.create_dataset("x", data=DATA, chunks=(4, 500))
        source /= "x"
    with pytest.warns(FastpipeWarning, match="no effect"):
        assert np.array_equal(epoch(source, tmp_path), DATA)
    assert not entries(tmp_path)


def test_other_settings_find_no_stale_values(tmp_path):
    store = write_v2(tmp_path / "x", DATA.astype("f4"), (4, 500), numcodecs.GZip())
    for scale in (2, 3):
        (store / ".zattrs").write_text(f'{{"scale_factor": {scale}}}')
        assert np.array_equal(epoch(store, tmp_path, decode_cf=True), DATA * np.float32(scale))
        assert np.array_equal(epoch(store, tmp_path, decode_cf=False), DATA)


@pytest.mark.parametrize("kind", ["shards", "hdf5"])
def test_a_band_that_was_filled_in_does_not_pass_for_a_whole_one(tmp_path, kind):
    data = np.concatenate([DATA[:60], 0 * DATA[60:]])
    if kind == "shards":
        source = write_v3(tmp_path / "x", data, (16, 500), [sharding((4, 500), [BYTES, ZSTD])])
    else:
        with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", data.shape, "u1", chunks=(4, 500), shuffle=True)[:60] = data[
                :60
            ]
        source = f"{tmp_path}/x.h5/x"
    assert np.array_equal(epoch(source, tmp_path), data)
    with pytest.raises(StoreError, match='missing="raise"'):
        epoch(source, tmp_path, missing="raise")


def test_damaged_entries_are_decoded_again(store, tmp_path, decodings):
    epoch(store, tmp_path)
    cut, zeroed, flipped, swapped, other = entries(tmp_path)[:5]
    cut.write_bytes(cut.read_bytes()[:900])
    zeroed.write_bytes(bytes(ENTRY_BYTES))
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    swapped.write_bytes(other.read_bytes())
    decodings.clear()
    for _ in range(2):
        assert np.array_equal(epoch(store, tmp_path), DATA)
        assert decodings.total() == 4


def test_a_kill_in_mid_write_leaves_no_wrong_frame(store, tmp_path):
    program = (
        "import builtins, os, sys, fastpipe\n"
        "from fastpipe.stores.cache import disk_cache\n"
        "is_entry = lambda path, mode: mode == 'r+b' and not str(path).endswith('used')\n"
        "disk_cache.open = lambda *a: os._exit(9) if is_entry(*a) else builtins.open(*a)\n"
        "list(fastpipe.ChunkLoader(sys.argv[1], threads=0, decoded_dir=sys.argv[2]))\n"
    )
    assert run_fresh("-c", program, store, tmp_path / "kept")[0] == [9]
    assert len(entries(tmp_path)) == 1
    assert np.array_equal(epoch(store, tmp_path), DATA)


def test_when_full_it_keeps_what_it_has_until_that_goes_unused(store, tmp_path, monkeypatch):
    size = 10 * 4096 + 8  # each copy takes a whole block of the disk
    epoch(store, tmp_path, cache_size=size)
    kept = entries(tmp_path)
    decoded, read_band = [], ZarrArray.read_band
    monkeypatch.setattr(calls, "core", None)  # so that every decoding can be counted
    monkeypatch.setattr(ZarrArray, "read_band", lambda *a: decoded.append(a[1]) or read_band(*a))
    assert np.array_equal(epoch(store, tmp_path, cache_size=size), DATA)
    assert (entries(tmp_path), len(kept), len(decoded)) == (kept, 10, 6)
    for entry in kept:
        os.utime(entry, (0, 0))
    epoch(shutil.copytree(store, tmp_path / "another"), tmp_path, cache_size=size)
    assert len(entries(tmp_path)) == 10 and not set(kept) & set(entries(tmp_path))


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_is_told_once_and_costs_only_speed(store, tmp_path, monkeypatch, when):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    change = {"before": ("_LEFT_FREE", 2**62), "during": ("open", no_room)}[when]
    monkeypatch.setattr(disk_cache, *change, raising=False)
    with pytest.warns(FastpipeWarning, match="cannot write to the cache") as caught:
        assert np.array_equal(epoch(store, tmp_path, threads=1), DATA)
    assert len(caught) == 1 and not entries(tmp_path)


def test_it_is_never_put_inside_the_source(store):
    with pytest.raises(ValueError, match="decoded_dir"):
        epoch(store, store)
    assert not (store / "kept").exists()


@pytest.mark.parametrize("width", [500, 5000, 20_000])
def test_the_core_and_python_read_each_others_copies(tmp_path, monkeypatch, decodings, width):
    data = values((70, width))
    store = write_v2(tmp_path / "x", data, (40, width), numcodecs.GZip())
    with monkeypatch.context() as python:
        python.setattr(calls, "core", None)
        for _ in range(2):
            assert np.array_equal(epoch(store, tmp_path), data)
    if calls.core is not None:
        monkeypatch.delattr(Reader, "read_in_python")
        monkeypatch.delattr(decoded_dir.DecodedDir, "read_rows")
    assert np.array_equal(epoch(store, tmp_path), data)
    assert decodings == Counter(range(2))


def test_an_earlier_releases_folder_is_left_alone(store, tmp_path):
    old = Path(__file__).with_name("fixtures") / "fastpipe-decoded-v1"
    before = snapshot(shutil.copytree(old, tmp_path / "kept" / old.name))
    assert np.array_equal(epoch(store, tmp_path), DATA)
    assert snapshot(tmp_path / "kept" / old.name) == before
