"""Every way to name a source."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

from fastpipe import ChunkDataset, StoreError
from fastpipe.formats import open_sources
from tests.formats.helpers import (
    BYTES,
    IS_ZARR_3,
    ZSTD,
    assert_same,
    edit_json,
    open_array,
    read,
    read_all,
    sharding,
    snapshot,
    values,
    write_group,
    write_v2,
    write_v3,
    zip_folder,
)
from tests.processes import open_files

DATA = values((10, 3), "i2")


def first_values(source):
    return [read_all(opened.open_array("x"))[0] for opened in open_sources(source)]


@pytest.fixture
def episodes(tmp_path):
    root = write_group(tmp_path / "run[1].zarr")
    write_group(root / "data")
    for number in (10, 2, 1):
        write_group(root / f"data/episode_{number}", x=np.full(3, number))
    return root


def test_globs_sort_naturally_and_lists_keep_their_order(episodes, tmp_path):
    (episodes / "data/episode_notes.txt").write_text("not a store")
    assert first_values(episodes / "data/episode_*") == [1, 2, 10]
    assert first_values([episodes / "data/episode_2", str(episodes / "data/episode_1*")]) == [
        2,
        1,
        10,
    ]
    assert list(open_sources(episodes)[0].array_shapes()) == [
        f"data/episode_{n}/x" for n in (1, 2, 10)
    ]
    for number in (10, 2):
        zip_folder(episodes / f"data/episode_{number}", tmp_path / f"{number}.zip")
    assert first_values(tmp_path / "*.zip") == [2, 10]
    assert first_values(tmp_path / "*.zip/") == [2, 10]


def test_a_path_that_exists_is_never_a_glob(tmp_path):
    write_group(tmp_path / "a1", x=np.full(1, 1))
    write_group(tmp_path / "a[1]", x=np.full(1, 2))
    assert first_values(tmp_path / "a[1]") == [2]
    assert first_values((tmp_path / "a[1]").as_uri()) == [2]


@pytest.mark.parametrize("prefix", ["", "run.zarr/", "./"])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_paths_and_globs_inside_a_zip(episodes, tmp_path, method, prefix):
    write_v3(tmp_path / "sharded", DATA, (6, 3), [sharding((2, 3), [BYTES, ZSTD])])
    assert_same(read(zip_folder(tmp_path / "sharded", tmp_path / "s.zip", method, prefix)), DATA)
    path = zip_folder(episodes, tmp_path / "all.zip", method, prefix)
    assert first_values(path / "data/episode_*") == [1, 2, 10]
    assert first_values(path / prefix / "data/episode_2") == [2]
    assert open_sources(path / "data/episode_2/x")[0].is_array
    with pytest.raises(FileNotFoundError, match="data/nothing"):
        open_sources(path / "data/nothing")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zip_with_a_rewritten_key_and_varying_headers(tmp_path):
    write_v2(tmp_path / "a", np.arange(4, dtype="u1"), (1,))
    path = zip_folder(tmp_path / "a", tmp_path / "a.zip")
    with zipfile.ZipFile(path, "a") as archive:
        info = zipfile.ZipInfo("1")
        info.extra = b"\xfe\xca\x60\0" + bytes(0x60)
        archive.writestr(info, b"\x09")
        with archive.open("3", "w", force_zip64=True) as file:
            file.write(b"\x08")
    assert read(path).tolist() == [0, 9, 2, 8]


def test_mistakes_are_explained_and_create_nothing(episodes, tmp_path):
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    for source, error, message in [
        (tmp_path / "run1.zarr/data", FileNotFoundError, r"Did you mean .*run\[1\].zarr"),
        (tmp_path / "nothing*", FileNotFoundError, "no store matches"),
        (tmp_path / "empty", FileNotFoundError, "no zarr.json, .zgroup or .zarray"),
        (tmp_path / "*", FileNotFoundError, "empty"),
        (tmp_path, FileNotFoundError, r'the glob ".*/\*.zarr"'),
        (episodes / ".zgroup", StoreError, "name its folder"),
        (episodes / "data/episode_1/x/0", StoreError, "not a zip"),
        ("", FileNotFoundError, "empty"),
        ([], ValueError, "empty"),
        (DATA, TypeError, "not a ndarray"),
        ({"x": DATA}, TypeError, "not a dict"),
    ]:
        with pytest.raises(error, match=message):
            open_sources(source)
    assert snapshot(tmp_path) == before


def test_names_stay_inside_the_source(episodes):
    [source] = open_sources(episodes / "data/episode_1")
    assert source.has_array("x") and source.has_array("/x") and not source.has_group("x")
    assert not any(map(source.has_array, ["../episode_2/x", "x/0", "y", "", "x\0"]))


def test_percent_signs_and_zeros_in_an_arrays_name(tmp_path):
    write_group(tmp_path, **{"cam0 %d 5%": DATA})
    assert_same(read(tmp_path, "cam0 %d 5%", "raise"), DATA)


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    write_group(tmp_path / "a", x=DATA)
    monkeypatch.chdir(tmp_path)
    array = open_array("a", "x")
    monkeypatch.chdir(tmp_path / "a")
    assert_same(read_all(array), DATA)


def test_an_unreadable_array_is_listed_and_stops_nothing(tmp_path):
    write_group(tmp_path, good=DATA, odd=DATA, broken=DATA)
    edit_json(tmp_path / "odd/.zarray", compressor={"id": "unheard-of"})
    (tmp_path / "broken/.zarray").write_text("{")
    (tmp_path / "README.md").write_text("hello")
    assert open_sources(tmp_path)[0].array_shapes() == {
        "broken": None,
        "good": (10, 3),
        "odd": (10, 3),
    }
    assert_same(read(tmp_path, "good"), DATA)


def zarr_stores(folder):
    if IS_ZARR_3:
        kinds = zarr.storage
        yield from (kinds.MemoryStore(), kinds.LocalStore(folder / "a"))
        yield kinds.WrapperStore(kinds.LocalStore(folder / "b"))
        yield kinds.FsspecStore.from_url(f"memory://{folder.name}")
        yield kinds.ZipStore(folder / "c.zip", mode="w")
    else:
        yield from (zarr.MemoryStore(), zarr.KVStore({}), zarr.DirectoryStore(folder / "a"))
        yield zarr.LRUStoreCache(zarr.NestedDirectoryStore(folder / "b"), 1000)
        yield from (
            zarr.storage.FSStore(f"memory://{folder.name}"),
            zarr.storage.FSStore(str(folder / "d")),
        )
        yield zarr.ZipStore(folder / "c.zip", mode="w")


@pytest.mark.filterwarnings("ignore:Duplicate name", "ignore:.*deprecated")
def test_zarr_objects(tmp_path):
    for store in zarr_stores(tmp_path):
        inner = zarr.group(store).create_group("data")
        if IS_ZARR_3:
            array = inner.create_array("x", data=DATA, chunks=(2, 3), shards=(4, 3))
        else:
            array = inner.array("x", DATA, chunks=(2, 3))
        for source, path in [(store, "data/x"), (inner, "x"), (array, "")]:
            assert open_sources(source)[0].array_shapes() == {path: (10, 3)}, store
            assert_same(read(source, path), DATA)
        pickled = pickle.dumps(open_array(array))
        store.close()
        assert_same(read_all(pickle.loads(pickled)), DATA)  # a zip store's own pickle erases it


def test_a_plain_mapping(tmp_path):
    write_group(tmp_path, x=DATA)
    files = {
        path.relative_to(tmp_path).as_posix(): data
        for path, data in snapshot(tmp_path).items()
        if data
    }
    assert open_sources(files)[0].array_shapes() == {"x": (10, 3)}
    assert_same(read(files, "x"), DATA)


def check_in_child(array):
    assert_same(read_all(array), DATA)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_zip_on_many_threads_and_after_forks(tmp_path):
    write_v3(tmp_path / "a", DATA, (4, 3), [sharding((1, 3), [BYTES, ZSTD])])
    array = open_array(zip_folder(tmp_path / "a", tmp_path / "a.zip"))
    with ThreadPoolExecutor(8) as pool:
        reads = pool.map(check_in_child, [array] * 100)
        children = [
            multiprocessing.get_context("fork").Process(
                target=check_in_child, args=(array,), daemon=True
            )
            for _ in range(3)
        ]
        for child in children:
            child.start()
        list(reads)
    for child in children:
        child.join(30)
        assert child.exitcode == 0


def test_open_stores_hold_no_descriptor(tmp_path):
    for number in range(20):
        zip_folder(write_group(tmp_path / f"{number}.zarr", x=DATA), tmp_path / f"{number}.zip")
    before = open_files()
    arrays = [source.open_array("x") for source in open_sources(tmp_path / "*")]
    assert len([read_all(array) for array in arrays]) == 40
    assert open_files() <= before


def test_reading_a_folder_imports_neither_torch_nor_zarr(tmp_path):
    write_group(tmp_path, x=DATA)
    script = (
        "import sys; from fastpipe.formats import open_sources\n"
        "open_sources(sys.argv[1])[0].open_array('x').fetch([0])\n"
        "assert not {'torch', 'zarr', 'fsspec'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0


@pytest.mark.parametrize("fault", ["lost metadata", "no group", "other format"])
def test_data_that_is_no_part_of_its_group_is_not_left_out_unasked(tmp_path, fault):
    data = values((8, 2))
    root = write_group(tmp_path / "run", x=data)
    (root / "videos").mkdir()
    for name in ("videos/0.mp4", "README.md"):
        (root / name).write_text("no Zarr data")
    if fault == "lost metadata":
        (write_v2(root / "cam", data, (4, 2)) / ".zarray").unlink()
    elif fault == "no group":
        write_v2(root / "cam/left", data, (4, 2))
    else:
        write_v3(root / "cam", data, (4, 2))
    for source in (root, zip_folder(root, tmp_path / "run.zip")):
        with pytest.raises(StoreError, match=r"cam holds Zarr data.*keys="):
            ChunkDataset(source)
        assert len(ChunkDataset(source, ["x"])) == 8
