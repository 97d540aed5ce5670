"""What other programs write: Zarr spelled their way, other formats, and pointers to files."""

import gzip
import io
import pickle
import sqlite3
import tarfile
import tracemalloc
import zipfile
from contextlib import closing

import numcodecs
import numpy as np
import pytest
import zarr

from fastpipe import FastpipeWarning, StoreError
from fastpipe.formats import open_sources
from fastpipe.stores import spill
from tests.formats.helpers import (
    BYTES,
    ZSTD,
    assert_same,
    edit_json,
    open_array,
    read,
    read_all,
    sharding,
    values,
    write_group,
    write_v2,
    write_v3,
    zip_folder,
)

DATA = values((16, 8), "i4")
needs_zarr_3_4 = pytest.mark.skipif(
    tuple(map(int, zarr.__version__.split(".")[:2])) < (3, 4), reason="needs zarr 3.4"
)


def make_pointer(file):
    size = file.stat().st_size
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'a' * 64}", f"size {size}"]
    file.write_bytes("\n".join([*lines, ""]).encode())


@pytest.mark.parametrize(
    ("chunks", "codecs"),
    [
        ((4, 8), [BYTES]),  # as long as its pointer
        ((1, 8), [BYTES]),
        ((8, 8), [BYTES]),
        ((8, 8), [BYTES, ZSTD]),
        ((8, 8), [sharding((4, 8))]),
        ((8, 8), [sharding((4, 8), location="start")]),
    ],
)
def test_a_pointer_in_place_of_a_chunk(server, chunks, codecs):
    make_pointer(write_v3(server.folder / "x", DATA, chunks, codecs) / "c/1/0")
    zipped = zip_folder(server.folder / "x", server.folder / "x.zip")
    for source in (server.folder / "x", zipped, f"{server.url}/x"):
        for fetch in (False, True):
            with pytest.raises(StoreError, match=r"c/1/0.*git lfs pull"):
                read_all(open_array(source), fetch)


@pytest.mark.parametrize("name", ["x.npy", "x.zip", "x.h5", "x"])
def test_a_pointer_in_place_of_a_file(server, name):
    (server.folder / name).touch()
    make_pointer(server.folder / name)
    for root in (server.folder, server.url):
        for source in (f"{root}/{name}", f"{root}/x*"):
            with pytest.raises((StoreError, FileNotFoundError), match="git lfs pull") as caught:
                open_sources(source)
            assert "damaged" not in str(caught.value)


GENERAL = "its own library, and pass a Dataset"


def write_others(folder):
    (folder / "a.gz").write_bytes(gzip.compress(b"x"))
    (folder / "a.pkl").write_bytes(pickle.dumps([DATA]))
    (folder / "a.parquet").write_bytes(b"PAR1" + bytes(64) + b"PAR1")
    (folder / "a.nc").write_bytes(b"CDF\x01" + bytes(64))
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.add(folder / "a.gz", "a.gz")
    with closing(sqlite3.connect(folder / "a.db")) as database:
        database.execute("create table t (x)")
    with zipfile.ZipFile(folder / "a.pt", "w") as archive:
        for name in ("a/data.pkl", "a/version", "a/data/0"):
            archive.writestr(name, b"3")
    kinds = ["gzip", GENERAL, "Parquet", "netCDF-3", "tar", GENERAL, GENERAL]
    return dict(zip(["gz", "pkl", "parquet", "nc", "tar", "db", "pt"], kinds, strict=True))


def test_other_formats_get_a_way_forward_and_are_never_called_damaged(server):
    folder = server.folder
    cases = [
        (f"{root}/a.{suffix}", kind)
        for suffix, kind in write_others(folder).items()
        for root in (folder, server.url)
    ]
    (folder / "tables").mkdir()
    (folder / "tables/a.csv").write_text("x,y\n1,2\n")
    (folder / "a.bin").write_bytes(bytes(range(256)))
    cases += [(folder / name, GENERAL) for name in ("tables", "tables/a.csv", "tables/*.csv")]
    for name in ("snapshots", "manifests"):
        (folder / "repository" / name).mkdir(parents=True)
    for source, kind in [*cases, (folder / "a.bin", GENERAL), (folder / "repository", "Icechunk")]:
        with pytest.raises((StoreError, FileNotFoundError), match=kind) as caught:
            open_sources(source)
        assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("missing", ["fill", "raise"])
def test_nested_chunks_with_no_separator_on_record(server, missing):
    root = write_v2(server.folder / "x", DATA, (4, 4))
    for chunk in list(root.glob("?.?")):
        (root / chunk.stem).mkdir(exist_ok=True)
        chunk.rename(root / chunk.name.replace(".", "/"))
    for source in (root, zip_folder(root, server.folder / "x.zip"), f"{server.url}/x"):
        assert_same(read_all(open_array(source, missing=missing), fetch=True), DATA)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "int32"},
        {"shape": [16.0, 8.0], "chunks": [4.0, 8]},
        {"compressor": {}},
        {"compressor": {"id": None}},
    ],
)
def test_other_spellings_of_v2(tmp_path, fields):
    edit_json(write_v2(tmp_path, DATA, (4, 8)) / ".zarray", **fields)
    assert_same(read(tmp_path), DATA)


def test_numbers_as_text_in_a_codec(tmp_path):
    write_v2(tmp_path, DATA, (4, 8), numcodecs.Zlib(), [numcodecs.Shuffle(4)])
    edit_json(tmp_path / ".zarray", filters=[{"id": "shuffle", "elementsize": "4"}])
    assert_same(read(tmp_path), DATA)
    edit_json(tmp_path / ".zarray", filters=[{"id": "shuffle", "elementsize": "0"}])
    with pytest.raises(StoreError, match="elementsize"):
        read(tmp_path)


def test_a_null_field_in_v3(tmp_path):
    assert_same(read(write_v3(tmp_path, DATA, (4, 8), consolidated_metadata=None)), DATA)


def test_absent_times_with_no_fill_value_are_not_a_time(tmp_path):
    write_v2(
        tmp_path, np.arange(4).astype("M8[s]").view("i8"), (2,), dtype="<M8[s]", fill_value=None
    )
    (tmp_path / "1").unlink()
    array = open_array(tmp_path)
    assert np.isnat(read_all(array).view(array.times)).tolist() == [False, False, True, True]
    assert (array.times, array.masked_value) == (np.dtype("M8[s]"), None)


def test_utf8_names_in_a_zip_that_does_not_flag_them(tmp_path):
    path = zip_folder(write_group(tmp_path / "g", camXXra=DATA), tmp_path / "g.zip")
    path.write_bytes(path.read_bytes().replace(b"camXXra", "caméra".encode()))
    assert_same(read(path, "caméra"), DATA)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
@pytest.mark.usefixtures("traceable")
def test_a_compressed_shard_is_never_held_whole(tmp_path, method):
    data = np.arange(1, 97, dtype="u1").repeat(2**17).reshape(96, -1)
    write_v3(tmp_path / "x", data, data.shape, [sharding((1, 2**17))])
    array = open_array(zip_folder(tmp_path / "x", tmp_path / "x.zip", method))
    tracemalloc.start()
    try:
        assert all((array.new_band(band) == band + 1).all() for band in (40, 0, 95))
        assert tracemalloc.get_traced_memory()[1] < 0.75 * data.nbytes
    finally:
        tracemalloc.stop()


def test_compressed_shards_past_the_room_on_disk(tmp_path, monkeypatch):
    write_v3(tmp_path / "x", DATA, (4, 8), [sharding((2, 8))])
    monkeypatch.setattr(spill, "MOST_BYTES", 400)
    monkeypatch.setattr(spill, "_ARRAYS_OF_A_SAMPLE", 1)
    monkeypatch.setattr(spill, "_IN_USE", {})
    array = open_array(zip_folder(tmp_path / "x", tmp_path / "x.zip", zipfile.ZIP_DEFLATED))
    with pytest.warns(FastpipeWarning, match="zip -0") as caught:
        for _ in range(2):
            assert_same(read_all(array), DATA)
    assert len(caught) == 1


@needs_zarr_3_4
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.filterwarnings("ignore:Combining")
def test_scale_offset_with_absent_chunks(tmp_path, dtype, is_sharded):
    layout = {"filters": [zarr.codecs.ScaleOffset(offset=10, scale=2)], "chunks": (2,)}
    if is_sharded:
        shards = zarr.codecs.ShardingCodec(chunk_shape=(2,))
        layout |= {"chunks": (8,), "serializer": shards, "compressors": None}
    stored = zarr.create_array(tmp_path, shape=(8,), dtype=dtype, fill_value=12, **layout)
    stored[:2] = [20, 30]
    assert read(tmp_path).tolist() == [20, 30, *[12] * 6]
    with pytest.raises(StoreError, match="absent"):
        read(tmp_path, missing="raise")


@needs_zarr_3_4
def test_a_zip_store_on_a_file_object(tmp_path):
    write_v3(write_group(tmp_path / "g", 3) / "x", DATA, (8, 8), [sharding((2, 8))])
    file = io.BytesIO(zip_folder(tmp_path / "g", tmp_path / "g.zip").read_bytes())
    group = zarr.open_group(zarr.storage.ZipStore(file), mode="r")
    assert open_sources(group)[0].array_shapes() == {"x": DATA.shape}
    assert_same(read(group, "x"), DATA)
