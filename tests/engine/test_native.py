"""The native core gives what the Python path gives, on sound and on damaged input."""

import os
import warnings
import zipfile
from contextlib import contextmanager
from unittest.mock import patch

import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpipe import StoreError
from fastpipe.datasets.fields import Column
from fastpipe.engine import native
from fastpipe.native import decoding_path
from tests.formats.helpers import (
    BIG,
    BYTES,
    CRC32C,
    GZIP,
    ZSTD,
    open_array,
    sharding,
    values,
    write_v2,
    write_v3,
    zip_folder,
)

needs_core = pytest.mark.skipif(native.core is None, reason=decoding_path())
EXAMPLES = int(os.environ.get("FASTPIPE_EXAMPLES", 150))
BLOSC = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": 1}}
AS_IS = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 0, "shuffle": 0}}
V3 = [[], [CRC32C], [ZSTD], [GZIP], [BLOSC], [AS_IS], [BLOSC, CRC32C], [CRC32C, ZSTD]]
V2 = [None, numcodecs.LZ4(), numcodecs.Zlib(1), numcodecs.Blosc("zstd")]
HDF5 = [
    {},
    {"compression": "gzip"},
    {"compression": "lzf", "shuffle": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"fletcher32": True},
]


@st.composite
def arrays(draw):
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=1, max_size=4)))
    chunks = [draw(st.integers(1, side + 1)) for side in shape]
    if draw(st.booleans()):
        chunks[1:] = shape[1:]
    dtype = draw(st.sampled_from(["u1", "<i2", "<f4", ">i4", "<f8", ">c8"]))
    return values(shape, dtype, draw(st.integers(0, 9)), draw(st.sampled_from([2, 100]))), chunks


def write(folder, data, chunks, draw):
    """The array's source and path, and the files that hold its chunks."""
    kind = draw(st.sampled_from(["v2", "v3", "shards", "zip", "npy", "hdf5"]))
    order = BYTES if data.dtype.isnative else BIG
    if kind == "npy":
        np.save(folder / "x.npy", data)
        return folder / "x.npy", "", []
    if kind == "hdf5":
        with pytest.importorskip("h5py").File(folder / "x.h5", "w") as file:
            chunks = tuple(map(min, chunks, data.shape))
            stored = file.create_dataset(
                "x", data=data, chunks=chunks, **draw(st.sampled_from(HDF5))
            )
            first = stored.id.get_chunk_info(0)
        return folder / "x.h5", "x", [(folder / "x.h5", first.byte_offset, first.size)]
    if kind == "v2":
        filters = [numcodecs.Shuffle(data.dtype.itemsize)] * draw(st.booleans())
        write_v2(folder / "x", data, chunks, draw(st.sampled_from(V2)), filters)
    else:
        codecs = [order, *draw(st.sampled_from(V3))]
        if kind == "shards":
            codecs = [sharding(chunks, codecs, location=draw(st.sampled_from(["start", "end"])))]
            chunks = [side * draw(st.integers(1, 3)) for side in chunks]
        write_v3(folder / "x", data, chunks, codecs)
    if kind == "zip":
        path = zip_folder(folder / "x", folder / "x.zip")
        return path, "", [(path, 0, path.stat().st_size)]
    files = [p for p in sorted((folder / "x").rglob("*")) if p.is_file() and p.name[0].isdigit()]
    return folder / "x", "", [(file, 0, file.stat().st_size) for file in files]


def load(array, page_rows):
    """Every band, into pages that lie in reverse order in memory that holds old data."""
    column = Column("x", [array], np.array(array.shape[:1]))
    widest = -(-column.grid.longest_band // page_rows)
    starts = np.arange(array.band_count * widest)[::-1].reshape(-1, widest) * page_rows
    counts = [len(array.rows_of(band)) for band in range(array.band_count)]
    table = np.column_stack([[0] * len(counts), range(len(counts)), counts, starts])
    out = np.empty((starts.size * page_rows, *array.shape[1:]), array.dtype)
    out.view("u1")[...] = 0xEE
    native.carry_out(
        [], [native.Load(native.ColumnReader(column), table, out, page_rows)], bytearray(1)
    )
    rows = (starts[:, :, None] + np.arange(page_rows)).reshape(len(counts), -1)
    used = np.concatenate([own[:count] for own, count in zip(rows, counts, strict=True)])
    assert (np.delete(out, used, axis=0).view("u1") == 0xEE).all()
    return out[used].tobytes()


@contextmanager
def without_python():
    with patch.object(native, "_load", side_effect=AssertionError("the core declined")):
        yield


def outcome(source, path, page_rows):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return load(open_array(source, path), page_rows)
    except (StoreError, OSError) as error:
        return str(error)


def test_the_core_is_built_where_that_is_required():
    assert native.core is not None or not os.environ.get("FASTPIPE_STRICT_BUILD")
    assert (decoding_path() == "native core") == (native.core is not None)


@needs_core
@settings(max_examples=EXAMPLES)
@given(arrays(), st.integers(1, 8), st.data())
def test_the_core_alone_reads_sound_arrays(tmp_path_factory, made, page_rows, more):
    source, path, _ = write(tmp_path_factory.mktemp("a"), *made, more.draw)
    expected = made[0].astype(made[0].dtype.newbyteorder("=")).tobytes()
    array = open_array(source, path)
    if native.is_native(array):
        with without_python():
            assert load(array, page_rows) == expected
    else:  # a raw chunk that may be a Git LFS pointer
        assert np.prod(array.chunk_shape) * array.dtype.itemsize == 128
    with patch.object(native, "core", None):
        assert load(array, page_rows) == expected


@needs_core
@settings(max_examples=2 * EXAMPLES)
@given(arrays(), st.integers(1, 8), st.data())
def test_both_paths_make_the_same_of_damage(tmp_path_factory, made, page_rows, more):
    source, path, files = write(tmp_path_factory.mktemp("a"), *made, more.draw)
    if not files:
        return
    file, start, size = more.draw(st.sampled_from(files))
    data, at = bytearray(file.read_bytes()), start + more.draw(st.integers(0, size - 1))
    damage = more.draw(st.sampled_from(["flip", "flip", "cut", "extend", "delete"]))
    data[at] ^= 1 << more.draw(st.integers(0, 7)) if damage == "flip" else 0
    file.write_bytes(data[:at] if damage == "cut" else data + b"\0" * (damage == "extend"))
    if damage == "delete":
        file.unlink()
    natively = outcome(source, path, page_rows)
    with patch.object(native, "core", None):
        assert natively == outcome(source, path, page_rows)


@needs_core
def test_both_paths_heed_every_bit_of_an_uncompressed_blosc_header(tmp_path):
    write_v2(tmp_path, values((2, 1)), (1, 1), numcodecs.Blosc())
    file = tmp_path / "1.0"  # the second, by when Python expects such a chunk
    sound = file.read_bytes()
    for at, bit in np.ndindex(16, 8):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :])
        natively = outcome(tmp_path, "", 1)
        with patch.object(native, "core", None):
            assert natively == outcome(tmp_path, "", 1), (at, bit)


@needs_core
def test_both_paths_heed_every_byte_of_a_zip_entrys_header(tmp_path):
    write_v2(tmp_path / "x", values((1, 4)), (1, 4))
    file = zip_folder(tmp_path / "x", tmp_path / "x.zip")
    sound = file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        start = archive.getinfo("0.0").header_offset
    for at in range(start, start + 30):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        natively = outcome(file, "", 1)
        with patch.object(native, "core", None):
            assert natively == outcome(file, "", 1), at - start


@settings(max_examples=60)
@given(st.sampled_from([1, 3, 4, 8, 1030, 70_001]), st.integers(1, 40), st.integers(0, 99))
def test_a_take_copies_leaves_and_clears(width, count, seed):
    arena, rows = values((9, width), seed=seed), np.random.default_rng(seed).integers(-3, 9, count)
    out = np.full((count + 2, width), 0xEE, "u1")
    native.carry_out([native.Take(arena, rows, out[1:-1])], [], bytearray(1))
    expected = [arena[row] if row >= 0 else [0xEE * (row == -1)] * width for row in [-1, *rows, -1]]
    assert np.array_equal(out, expected)


@needs_core
@pytest.mark.parametrize(
    "entry", [[1, 0, 4, 0], [-1, 0, 4, 0], [0, 0, 4, 5], [0, 0, 4, -1], [0, 0, 5, 0]]
)
def test_the_core_writes_nowhere_outside_its_arrays(tmp_path, entry):
    array = open_array(write_v2(tmp_path, values((8, 3)), (4, 3)))
    reader, out = native.ColumnReader(Column("x", [array], np.array([8]))), np.zeros((8, 3), "u1")
    with pytest.raises(ValueError, match="outside"):
        native.carry_out([], [native.Load(reader, np.array([entry]), out, 4)], bytearray(1))
    with pytest.raises(ValueError, match="outside"):
        native.carry_out([native.Take(out, np.array([8]), out[:1].copy())], [], bytearray(1))


def test_a_stopped_job_reads_nothing(tmp_path):
    array = open_array(write_v2(tmp_path, values((8, 3)), (4, 3)))
    reader, out = native.ColumnReader(Column("x", [array], np.array([8]))), np.zeros((8, 3), "u1")
    job = [native.Load(reader, np.array([[0, 0, 4, 0]]), out, 4)]
    native.carry_out([], job, bytearray([1]))
    assert not out.any()
    native.carry_out([], job, bytearray(1))
    assert out[:4].all()
