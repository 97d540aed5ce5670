"""Damage gets an error that names the array, the chunk and the cause: never a wrong value."""

import errno
import os
import shutil
import sys
import zipfile

import imagecodecs.numcodecs as image_codecs
import numcodecs
import numpy as np
import pytest

from fastpipe import StoreError
from fastpipe.formats import open_sources
from fastpipe.native import calls
from tests.formats.helpers import (
    BYTES,
    CRC32C,
    GZIP,
    assert_same,
    edit_json,
    flip,
    open_array,
    read,
    read_all,
    sharding,
    values,
    write_v2,
    write_v3,
    zip_folder,
)

DATA = values((3, 24, 32, 3), most=20)
CODECS = {
    "raw": None,
    "blosc": numcodecs.Blosc("zstd"),
    "blosc as is": numcodecs.Blosc(clevel=0),
    "zstd": numcodecs.Zstd(),
    "zstd, as on Windows": numcodecs.Zstd(),
    "blosc, as on Windows": numcodecs.Blosc("zstd"),
    "lz4": numcodecs.LZ4(),
    "gzip": numcodecs.GZip(),
    "zlib": numcodecs.Zlib(),
    "bz2": numcodecs.BZ2(),
    "lzma": numcodecs.LZMA(preset=0),
    "shuffle": numcodecs.Shuffle(4),
    "crc32": numcodecs.CRC32(),
    "fletcher32": numcodecs.Fletcher32(),
    "base64": numcodecs.Base64(),
    "jpeg2k": image_codecs.Jpeg2k(),
    "jpegxl": image_codecs.Jpegxl(lossless=True, effort=1),
    "jpeg": image_codecs.Jpeg(),
    "png": image_codecs.Png(),
}
IMAGES = ("jpeg2k", "jpegxl", "jpeg", "png")


def assert_refused(source, message, error=StoreError, path=""):
    for fetch in (False, True):
        with pytest.raises(error, match=message):
            read_all(open_array(source, path), fetch)


@pytest.mark.parametrize("name", CODECS)
def test_chunks_of_a_wrong_length(tmp_path, monkeypatch, name):
    if "Windows" in name:
        monkeypatch.setattr(calls, "core", None)
    codec = CODECS[name]
    path = write_v2(tmp_path / "cam", DATA, (1, 24, 32, 3), codec)
    if name != "jpeg":
        assert_same(read(path), DATA)
    good = (path / "1.0.0.0").read_bytes()
    others = [DATA[1, :20], np.concatenate([DATA[1], DATA[1]])]
    cases = [
        b"",
        good[:1],
        good[:15],
        good[:17],
        good[: len(good) // 2],
        good[:-20],
        good + bytes(2**21),
    ]
    cases += [bytes(codec.encode(other) if codec else other) for other in others]
    if name not in IMAGES:  # an image ends where it says, and its last bytes hold no pixel
        cases += [good[:-1]] + ([good + b"x"] if name != "base64" else [])
    for stored in cases:
        (path / "1.0.0.0").write_bytes(stored)
        assert_refused(path, r"cam, chunk 1\.0\.0\.0: \w")


@pytest.mark.parametrize("codec", [CRC32C, GZIP, {"name": "numcodecs.adler32"}])
def test_failed_checksums(tmp_path, codec):
    write_v3(tmp_path, DATA, (1, 24, 32, 3), [BYTES, codec])
    flip(tmp_path / "c/2/0/0/0", -5)
    assert_refused(tmp_path, "chunk c/2/0/0/0: .*check")


def test_damaged_strings(tmp_path):
    write_v2(tmp_path, np.array([b"abc", b"de"], object), (2,), None, [numcodecs.VLenBytes()])
    good = (tmp_path / "0").read_bytes()
    for stored in [b"", good[:-1], good + b"x", b"\xff" * 4 + good[4:], good[:4] + b"\xff" * 13]:
        (tmp_path / "0").write_bytes(stored)
        assert_refused(tmp_path, "chunk 0: ")


@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize("index_codecs", [(BYTES,), (BYTES, CRC32C)])
def test_damaged_shards(tmp_path, location, index_codecs):
    write_v3(
        tmp_path, values((8, 16)), (4, 16), [sharding((1, 16), [BYTES], index_codecs, location)]
    )
    shard = tmp_path / "c/1/0"
    good = shard.read_bytes()
    for stored in (b"", good[:10], good[:-1], good[:-16], good[1:]):
        shard.write_bytes(stored)
        assert_refused(tmp_path, "shard c/1/0, chunk")
    for position in range(0, 64, 4):
        shard.write_bytes(good)
        flip(shard, position + (0 if location == "start" else 64))
        assert_refused(tmp_path, "shard c/1/0, chunk")


def test_absent_chunks_with_missing_raise(tmp_path):
    data = np.array([1, 1, 1, 0], "u1")
    for number, codec in enumerate([sharding((1,)), sharding((2,), [sharding((1,))])]):
        path = write_v3(tmp_path / str(number), data, (4,), [codec])
        assert_same(read(path), data)
        with pytest.raises(StoreError, match=r"shard c/0, chunk \[\d\]: .*absent"):
            read(path, missing="raise")
    write_v2(tmp_path / "v2", data, (2,))
    (tmp_path / "v2/1").unlink()
    with pytest.raises(StoreError, match="chunk 1: it is absent"):
        read(tmp_path / "v2", missing="raise")


@pytest.mark.parametrize(("code", "kind"), [(errno.EACCES, PermissionError), (errno.EIO, OSError)])
def test_io_errors_are_never_fill(tmp_path, monkeypatch, code, kind):
    write_v2(tmp_path / "x", DATA, (1, 24, 32, 3))
    real_open = os.open

    def failing_open(path, *arguments, **options):
        if path.endswith("1.0.0.0"):
            raise OSError(code, os.strerror(code))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", failing_open)
    assert_refused(tmp_path / "x", rf"x, chunk 1\.0\.0\.0: {os.strerror(code)}", kind)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and named pipes")
def test_what_stands_in_a_chunks_place_is_never_fill(tmp_path):
    for number, make in enumerate([os.mkdir, os.mkfifo, lambda path: os.symlink("gone", path)]):
        path = write_v2(tmp_path / str(number), values((2,)), (1,))
        (path / "1").unlink()
        make(path / "1")
        assert_refused(path, "chunk 1: ", (OSError, StoreError))


def test_a_store_that_vanishes_is_never_fill(tmp_path):
    write_v2(tmp_path / "x", DATA, (1, 24, 32, 3))
    arrays = [
        open_array(tmp_path / "x"),
        open_array(zip_folder(tmp_path / "x", tmp_path / "x.zip")),
    ]
    shutil.rmtree(tmp_path / "x")
    (tmp_path / "x.zip").unlink()
    for array in arrays:
        with pytest.raises(OSError, match="deleted, moved or unmounted"):
            read_all(array)


@pytest.mark.filterwarnings("ignore:.*no chunk at all")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("sharded", [False, True])
def test_no_flipped_byte_of_a_zip_gives_a_wrong_value(tmp_path, method, sharded):
    data = values((4, 8))
    write_v3(tmp_path / "a", data, (2, 8), [sharding((1, 8))] if sharded else [BYTES])
    path = zip_folder(tmp_path / "a", tmp_path / "a.zip", method)
    good, refused = path.read_bytes(), 0
    for position in range(len(good)):
        flip(path, position, 1 << position % 8)
        try:
            assert_same(read(path), data)
        except (StoreError, FileNotFoundError) as error:
            assert "a.zip" in str(error)
            refused += 1
        flip(path, position, 1 << position % 8)
    assert path.read_bytes() == good
    assert refused > len(good) / 3
    path.write_bytes(good[:-30])
    assert_refused(path, "a.zip: it is not a zip, or is damaged")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "'pickle' is refused"),
        ({"dtype": "|O", "filters": [{"id": "pickle"}]}, "'pickle' is refused"),
        ({"dtype": "|O", "filters": [{"id": "json2"}]}, "'json2' are not supported"),
        ({"compressor": {"id": "squeeze"}}, "'squeeze' is not known"),
        ({"compressor": {"id": "imagecodecs_nothing"}}, "'imagecodecs_nothing' is not known"),
        ({"compressor": "zstd"}, 'should have an "id"'),
        ({"filters": [{"id": "delta"}]}, "'delta' has settings that are not valid"),
        ({"shape": [-1]}, "shape should list whole numbers"),
        ({"shape": [4.5]}, "shape should list whole numbers"),
        ({"chunks": [0]}, "chunks should list whole numbers from 1"),
        ({"chunks": [2, 2]}, "chunks has 2 axes, but the array has 1"),
        ({"dtype": [["a", "<i4"]]}, "data type .* is not supported"),
        ({"fill_value": 256}, "fill value 256 is not a valid uint8"),
        ({"fill_value": "NaN"}, "fill value 'NaN' is not a valid uint8"),
        ({"order": "K"}, "order should be"),
        ({"dimension_separator": "../"}, "separator"),
        ({"zarr_format": 4}, "zarr_format 4"),
    ],
)
def test_bad_v2_metadata(tmp_path, changes, message):
    path = write_v2(tmp_path / "x", values((4,)), (2,))
    edit_json(path / ".zarray", **changes)
    with pytest.raises(StoreError, match=f"x.*: .*{message}"):
        open_array(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codecs": [{"name": "numcodecs.pickle"}]}, "'pickle' is refused"),
        (
            {"codecs": [sharding((1,), [BYTES, {"name": "numcodecs.pickle"}])]},
            "'pickle' is refused",
        ),
        ({"codecs": [BYTES, {"name": "squeeze"}]}, "'squeeze' is not known"),
        ({"codecs": []}, "lack one that turns values into bytes"),
        ({"codecs": [BYTES, BYTES]}, "out of place"),
        ({"codecs": [{"name": "transpose", "configuration": {"order": [1]}}, BYTES]}, "transpose"),
        ({"codecs": [sharding((3,))]}, "do not divide"),
        ({"codecs": [sharding((1,), index_codecs=(BYTES, GZIP))]}, "may not compress"),
        ({"data_type": "bfloat16"}, "'bfloat16' is not supported"),
        ({"chunk_grid": {"name": "rectilinear"}}, "'rectilinear' is not supported"),
        ({"storage_transformers": [{"name": "x"}]}, "storage transformers"),
        ({"offset": {"must_understand": True}}, "'offset' is not known"),
    ],
)
def test_bad_v3_metadata(tmp_path, changes, message):
    path = write_v3(tmp_path / "x", values((4,)), (2,))
    edit_json(path / "zarr.json", **changes)
    with pytest.raises(StoreError, match=f"x: .*{message}"):
        open_array(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "should hold a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=["empty", "deep", "list", "pointer"],
)
def test_metadata_that_is_no_document(tmp_path, text, message):
    (tmp_path / ".zarray").write_bytes(text)
    with pytest.raises(StoreError, match=f".zarray: .*{message}"):
        open_sources(tmp_path)


def test_image_codecs_name_their_extra(tmp_path, monkeypatch):
    write_v2(tmp_path, DATA, (1, 23, 32, 3), CODECS["jpeg2k"])  # no other test made this decoder
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[images\]"'):
        open_array(tmp_path)
