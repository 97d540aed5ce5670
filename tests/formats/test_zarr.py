"""Valid stores give the right values."""

import json
import tracemalloc
import warnings

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpipe import FastpipeWarning
from fastpipe.formats import open_sources
from fastpipe.formats.zarr import shards
from fastpipe.native import calls
from fastpipe.stores.base import END
from fastpipe.stores.local import folder
from tests.formats.helpers import (
    BIG,
    BYTES,
    CRC32C,
    GZIP,
    IS_ZARR_3,
    ZSTD,
    assert_same,
    edit_json,
    needs_zarr_3,
    open_array,
    read,
    read_all,
    sharding,
    values,
    write_group,
    write_json,
    write_v2,
    write_v3,
    zip_folder,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no chunk at all")

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
COMPRESSORS = [
    None,
    numcodecs.Blosc("lz4"),
    numcodecs.Blosc("zstd", shuffle=2),
    numcodecs.Blosc(clevel=0),
    numcodecs.Zstd(),
    numcodecs.LZ4(),
    numcodecs.GZip(),
    numcodecs.Zlib(),
    numcodecs.BZ2(),
    numcodecs.LZMA(preset=0),
]


@st.composite
def layouts(draw, least_rank=0):
    shape = tuple(draw(st.lists(st.integers(1, 5), min_size=least_rank, max_size=3)))
    chunks = tuple(draw(st.sampled_from([n, n, 1, 2, 3, 7])) for n in shape)
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    data = np.asarray(values(shape, "i8", draw(st.integers(0, 9))) % 3).astype(dtype)
    return data, chunks


def fill_some(array, data, rows):
    """Rows after the first few stay unwritten, so that their chunks are absent."""
    region = (slice(0, rows),) if data.ndim else ()
    array[region] = data[region]


@settings(max_examples=120)
@given(
    layouts(),
    st.sampled_from(COMPRESSORS),
    st.sampled_from("CF"),
    st.sampled_from("<>"),
    st.sampled_from("./"),
    st.booleans(),
    st.integers(1, 5),
)
def test_v2_equals_zarr_python(
    tmp_path_factory, layout, compressor, order, endian, separator, shuffled, rows
):
    (data, chunks), path = layout, tmp_path_factory.mktemp("v2")
    array = zarr.create(
        data.shape,
        chunks=chunks,
        dtype=data.dtype.newbyteorder(endian),
        store=str(path),
        compressor=compressor,
        filters=[numcodecs.Shuffle(data.itemsize), numcodecs.CRC32()]
        if shuffled and order == "C" and data.ndim
        else None,
        order=order,
        fill_value=1,
        dimension_separator=separator,
        **({"zarr_format": 2} if IS_ZARR_3 else {}),
    )
    fill_some(array, data, rows)
    for fetch in (False, True):
        assert_same(read_all(open_array(path), fetch), np.asarray(array[...]))


@st.composite
def v3_codecs(draw, shape, depth=0):
    codecs = []
    if draw(st.booleans()):
        order = draw(st.permutations(range(len(shape))))
        codecs.append({"name": "transpose", "configuration": {"order": order}})
        shape = [shape[axis] for axis in order]
    if depth < 2 and draw(st.booleans()):
        inner = [draw(st.sampled_from([d for d in range(1, n + 1) if n % d == 0])) for n in shape]
        index = draw(st.sampled_from([(BYTES, CRC32C), (BYTES,), (BIG, CRC32C)]))
        location = draw(st.sampled_from(["start", "end"]))
        codecs.append(sharding(inner, draw(v3_codecs(inner, depth + 1)), index, location))
        return codecs + draw(st.sampled_from([[], [], [], [GZIP]]))
    codecs.append(draw(st.sampled_from([BYTES, BYTES, BIG])))
    return codecs + draw(st.lists(st.sampled_from([ZSTD, GZIP, CRC32C]), max_size=2))


@settings(max_examples=150)
@given(layouts(least_rank=1), st.data())
def test_v3_codec_chains_give_what_was_written(tmp_path_factory, layout, more):
    data, chunks = layout
    chunks = [2 * n if n < 4 else n for n in chunks]
    path = write_v3(tmp_path_factory.mktemp("v3"), data, chunks, more.draw(v3_codecs(chunks)))
    for fetch in (False, True):
        assert_same(read_all(open_array(path), fetch), data)


@needs_zarr_3
@settings(max_examples=50)
@given(
    layouts(),
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from(["default", "v2"]),
    st.sampled_from("./"),
    st.integers(1, 5),
)
def test_v3_equals_zarr_python(
    tmp_path_factory, layout, sharded, compressor, keys, separator, rows
):
    (data, chunks), path, codecs = layout, tmp_path_factory.mktemp("v3"), zarr.codecs
    array = zarr.create_array(
        str(path),
        shape=data.shape,
        dtype=data.dtype,
        chunks=chunks,
        shards=tuple(2 * n for n in chunks) if sharded and chunks else None,
        compressors=[
            None,
            codecs.BloscCodec(),
            codecs.ZstdCodec(checksum=True),
            codecs.GzipCodec(),
        ][compressor],
        chunk_key_encoding={"name": keys, "separator": separator},
        fill_value=1,
    )
    fill_some(array, data, rows)
    assert_same(read(path), np.asarray(array[...]))


FILTERS = [
    ("i4", numcodecs.Delta("i4", "i2")),
    ("f8", numcodecs.FixedScaleOffset(1, 2, "f8", "u1")),
    ("f4", numcodecs.Quantize(2, "f4", "f2")),
    ("f4", numcodecs.BitRound(10)),
    ("f8", numcodecs.AsType("u1", "f8")),
    ("?", numcodecs.PackBits()),
]


@pytest.mark.parametrize(("dtype", "codec"), FILTERS, ids=lambda value: str(value)[:12])
def test_filters(tmp_path, dtype, codec):
    data = (values((10, 3)) % 5 + (dtype != "?")).astype(dtype)
    write_v2(tmp_path / "v2", data, (5, 3), numcodecs.Blosc(), [codec])
    assert_same(read(tmp_path / "v2"), data)
    if IS_ZARR_3:
        settings = codec.get_config()
        named = {"name": "numcodecs." + settings.pop("id"), "configuration": settings}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            zarr.create_array(tmp_path / "v3", data=data, chunks=(5, 3), filters=[named])
        assert_same(read(tmp_path / "v3"), data)


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        ("float32", "0x7fc00001", np.array(0x7FC00001, "u4").view("f4")),
        ("float16", "-Infinity", -np.inf),
        ("float64", -0.0, -0.0),
        ("complex64", ["Infinity", 2], complex(np.inf, 2)),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("int8", -3.0, -3),
        ("bool", True, True),
    ],
)
def test_fill_values(tmp_path, dtype, fill, expected):
    write_v3(tmp_path, np.ones(2, dtype), (1,), fill_value=fill)
    (tmp_path / "c/1").unlink()
    assert read(tmp_path)[1:].tobytes() == np.array(expected, dtype).tobytes()


def test_null_fill_is_zero(tmp_path):
    write_v2(tmp_path, np.ones(2, "f4"), (1,), fill_value=None)
    (tmp_path / "1").unlink()
    assert read(tmp_path).tolist() == [1, 0]


def test_strings_and_times(tmp_path):
    encoded = np.array([b"ab\0", b"", b"\xff\xd8c", b"d", b"e"], object)
    write_v2(tmp_path / "bytes", encoded, (2,), numcodecs.Zstd(), [numcodecs.VLenBytes()])
    (tmp_path / "bytes/2").unlink()
    assert read(tmp_path / "bytes").tolist() == [*encoded[:4], b""]
    text = np.array(["é", "", "pick up", "x"], object)
    write_v2(tmp_path / "text", text, (2,), numcodecs.Blosc(), [numcodecs.VLenUTF8()])
    assert read(tmp_path / "text").tolist() == text.tolist()
    for number, fixed in enumerate([encoded.astype("S4"), text.astype(">U7")]):
        assert_same(read(write_v2(tmp_path / str(number), fixed, (2,))), fixed)
    write_v2(tmp_path / "time", np.array([5, -7], ">i8"), (2,), dtype=">M8[ns]")
    assert_same(read(tmp_path / "time"), np.array([5, -7], "i8"))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(tmp_path, shape):
    assert read(write_v2(tmp_path, np.zeros(shape), (2, 2))).shape == shape


def streamed_zstd(data):
    """A frame that does not declare its size: one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


@pytest.mark.parametrize("portable", [False, True])
def test_chunks_of_several_frames_or_of_no_declared_size(tmp_path, monkeypatch, portable):
    if portable:
        monkeypatch.setattr(calls, "core", None)
    data = values((64,))
    raw, zstd, gzip = data.tobytes(), numcodecs.Zstd().encode, numcodecs.GZip().encode
    skipped = b"\x50\x2a\x4d\x18\x02\0\0\0xx"
    for codec, stored in [
        (numcodecs.Zstd(), streamed_zstd(raw)),
        (numcodecs.Zstd(), skipped + zstd(raw[:9]) + zstd(b"") + zstd(raw[9:])),
        (numcodecs.Zstd(), streamed_zstd(raw[:9]) + streamed_zstd(raw[9:])),
        (numcodecs.GZip(), bytes(gzip(raw[:9])) + bytes(gzip(raw[9:]))),
    ]:
        is_old = calls.core is None and numcodecs.__version__ < "0.16.2"
        if is_old and stored.startswith(streamed_zstd(raw[:9])):
            continue  # refused, which docs/stores.md says
        write_v2(tmp_path, data, (64,), codec)
        (tmp_path / "0").write_bytes(stored)
        assert_same(read(tmp_path), data)


@pytest.mark.parametrize("portable", [False, True])
def test_blosc_chunks_stored_as_is_beside_compressed_ones(tmp_path, monkeypatch, portable):
    if portable:  # what Windows runs
        monkeypatch.setattr(calls, "core", None)
    data = values((9, 4096), most=256)
    data[[2, 3, 6]] = 7
    write_v2(tmp_path / "v2", data, (1, 4096), numcodecs.Blosc())
    assert [(tmp_path / f"v2/{n}.0").read_bytes()[2] & 2 for n in (1, 2)] == [2, 0]
    write_v3(tmp_path / "v3", data, (9, 4096), [sharding((1, 4096), [BYTES, {"name": "blosc"}])])
    zip_folder(tmp_path / "v2", tmp_path / "v2.zip")
    zip_folder(tmp_path / "v3", tmp_path / "v3.zip")
    for name in ("v2", "v3", "v2.zip", "v3.zip"):
        assert_same(read(tmp_path / name), data)


@pytest.mark.skipif(calls.core is None, reason="needs the native core")
def test_blosc_stays_off_its_global_context(tmp_path, monkeypatch):
    data = values((4, 1000), most=3)
    write_v2(tmp_path, data, (4, 1000), numcodecs.Blosc())
    monkeypatch.setattr(numcodecs.blosc, "use_threads", True)
    monkeypatch.delattr(numcodecs.blosc, "decompress")  # would now take the global lock
    assert_same(read(tmp_path), data)


@pytest.mark.parametrize("compressor", [None, numcodecs.Blosc(), numcodecs.Zstd()])
def test_python_reads_rows_of_large_chunks_without_fresh_memory(
    tmp_path, monkeypatch, traceable, compressor
):
    monkeypatch.setattr(calls, "core", None)
    data, places, targets = values((14, 2**17)), np.array([3, 0, 3, 1]), np.array([2, 3, 0, 1])
    write_v2(tmp_path, data, (5, 2**17), compressor, dimension_separator=".")
    array, out = open_array(tmp_path), np.zeros((3, 4, 2**17), np.uint8)
    for band in (0, 2):  # the last chunk is cut, so it needs one more buffer
        array.read_rows(band, places, out[band], targets)
    tracemalloc.start()
    try:
        for band in range(3):
            array.read_rows(band, places, out[band], targets)
        assert tracemalloc.get_traced_memory()[1] < 2**16
    finally:
        tracemalloc.stop()
    assert_same(out[:, targets], data[places + np.array([[0], [5], [10]])])


def test_each_shard_index_is_read_once_into_a_bounded_cache(tmp_path, monkeypatch):
    data, reads, get = values((40, 2)), [], folder.FolderStore.get
    write_v3(tmp_path, data, (8, 2), [sharding((2, 2))])

    def note(store, key, wanted):
        if wanted.start == END:
            reads.append(key)
        return get(store, key, wanted)

    monkeypatch.setattr(folder.FolderStore, "get", note)
    array = open_array(tmp_path)
    assert (array.band_rows, [array.request_of(band) for band in (0, 3, 4)]) == (2, [0, 0, 1])
    read_all(array), read_all(array, fetch=True)
    assert reads == [f"c/{n}/0" for n in range(5)]
    monkeypatch.setattr(shards._INDEXES, "limit", 1500)
    assert_same(read(tmp_path), data)
    assert len(shards._INDEXES._entries) == 2


@pytest.mark.parametrize(("chunks", "dtype"), [((2100, 1000), "<f4"), ((3500, 600), ">f4")])
def test_huge_raw_chunks_are_read_in_slices(tmp_path, chunks, dtype):
    data = values((3700, 1000), dtype)
    write_v2(tmp_path / "a", data, chunks)
    for source in (tmp_path / "a", zip_folder(tmp_path / "a", tmp_path / "a.zip")):
        array = open_array(source)
        assert array.band_rows == 262  # saved loader states rely on this rule
        assert_same(read_all(array), data)
        assert_same(read_all(array, fetch=True), data)
    (tmp_path / "a/1.0").unlink()
    data[chunks[0] :, : chunks[1]] = 0
    assert_same(read(tmp_path / "a"), data)
    with open(tmp_path / "a/0.0", "ab") as file:
        file.write(b"x")
    with pytest.raises(ValueError, match=r"chunk 0\.0: it is too long"):
        read(tmp_path / "a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("version", [2, 3])
def test_metadata_saved_by_a_windows_editor(tmp_path, encoding, version):
    data = values((6, 2))
    write_group(tmp_path, version, x=data)
    if version == 2:
        write_json(tmp_path / ".zattrs", {"task": "café"})
    else:
        edit_json(tmp_path / "zarr.json", attributes={"task": "café"})
    for file in [*tmp_path.rglob(".z*"), *tmp_path.rglob("zarr.json")]:
        text = json.dumps(json.loads(file.read_bytes()), indent="\t", ensure_ascii=False)
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert open_sources(tmp_path)[0].attributes == {"task": "café"}
    assert_same(read(tmp_path, "x"), data)


@needs_zarr_3
@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("version", [2, 3])
def test_xarray(tmp_path, version):
    xarray = pytest.importorskip("xarray")
    data, times = values((5, 3), "f4"), np.arange(5).astype("M8[D]").astype("M8[ns]")
    coordinates = {"time": times, "joint": [10, 20, 30], "gain": 2.5}
    xarray.Dataset({"x": (("time", "joint"), data)}, coordinates).to_zarr(
        tmp_path, zarr_format=version, consolidated=True
    )
    [source] = open_sources(tmp_path)
    assert source.array_shapes() == {"gain": (), "joint": (3,), "time": (5,), "x": (5, 3)}
    assert source.dimension_names("x") == ("time", "joint")
    assert_same(read(tmp_path, "x"), data)
    assert read(tmp_path, "gain") == 2.5


@needs_zarr_3
def test_codecs_known_only_to_zarr_python(tmp_path):
    from tests.formats.plugins import Backwards, Doubled, Textual

    data = values((6, 3), "i4")
    zarr.create_array(
        tmp_path,
        data=data,
        chunks=(4, 3),
        filters=[Doubled()],
        serializer=Textual(),
        compressors=[Backwards(), zarr.codecs.BloscCodec()],
    )
    assert_same(read(tmp_path), data)
    chunk = tmp_path / "c/1/0"
    chunk.write_bytes(chunk.read_bytes()[:-3])
    with pytest.raises(ValueError, match="chunk c/1/0: it is truncated"):
        read(tmp_path)


def test_one_warning_for_an_array_with_no_chunk(tmp_path):
    for name in "ab":
        write_group(tmp_path / name, x=values((4,)), y=values((8,)))
        (tmp_path / name / "x/0").rename(tmp_path / name / "x/Thumbs.db")
        (tmp_path / name / "y/0").unlink()
    with pytest.warns(FastpipeWarning, match="a.x has no chunk at all") as caught:
        for source in open_sources(tmp_path / "*"):
            read_all(source.open_array("x")), read_all(source.open_array("y"))
    assert len(caught) == 1
