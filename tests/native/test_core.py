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

from fastpipe import ChunkDataset, StoreError, open_arrays
from fastpipe.formats.codecs.step import CodecStep
from fastpipe.formats.reading import Load, Reader, carry_out
from fastpipe.native import calls as native
from fastpipe.native import decoding_path
from tests.formats.helpers import (
    BIG,
    BYTES,
    CRC32C,
    GZIP,
    ZSTD,
    flip,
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


def write(folder, data, chunks, draw, hdf5=HDF5):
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
                "x", data=data, chunks=chunks, **draw(st.sampled_from(hdf5))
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


def read_runs(array, runs):
    """Runs of (band, first, count), laid in reverse order in memory that holds old data."""
    counts = np.array([count for _, _, count in runs])
    starts = np.cumsum(counts[::-1] + 1)[::-1] - counts
    table = np.column_stack([0 * counts, runs, starts, 0 * counts])
    out = np.empty((counts.sum() + len(runs) + 1, *array.shape[1:]), array.dtype)
    out.view("u1")[...] = 0xEE
    carry_out([], [Load(Reader([array], array.dtype), table, out)], bytearray(1))
    used = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
    assert (np.delete(out, used, axis=0).view("u1") == 0xEE).all()
    return out[used]


def load(array, page_rows):
    """Every band, in runs of so many rows."""
    lengths = [len(array.rows_of(band)) for band in range(array.band_count)]
    runs = [
        (band, first, min(page_rows, length - first))
        for band, length in enumerate(lengths)
        for first in range(0, length, page_rows)
    ]
    return read_runs(array, runs).tobytes()


@contextmanager
def without_python():
    with patch.object(Reader, "read_in_python", side_effect=AssertionError("the core declined")):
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
    if array.described():
        with without_python():
            assert load(array, page_rows) == expected
    else:  # a raw chunk that may be a Git LFS pointer
        assert np.prod(array.chunk_shape) * array.dtype.itemsize == 128
    with patch.object(native, "core", None):  # opened again, since that chooses who decodes lzf
        assert load(open_array(source, path), page_rows) == expected


@needs_core
@settings(max_examples=2 * EXAMPLES)
@given(arrays(), st.integers(1, 8), st.data())
def test_both_paths_make_the_same_of_damage(tmp_path_factory, made, page_rows, more):
    ours = [kind for kind in HDF5 if "lzf" not in kind.values()]  # without the core, lzf is h5py's
    source, path, files = write(tmp_path_factory.mktemp("a"), *made, more.draw, ours)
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
    carry_out([(arena, rows, out[1:-1])], [], bytearray(1))
    expected = [arena[row] if row >= 0 else [0xEE * (row == -1)] * width for row in [-1, *rows, -1]]
    assert np.array_equal(out, expected)


@needs_core
@pytest.mark.parametrize(
    "run", [[1, 0, 0, 4, 0], [-1, 0, 0, 4, 0], [0, 0, 0, 4, 5], [0, 0, 0, 4, -1], [0, 0, -1, 4, 0]]
)
def test_the_core_writes_nowhere_outside_its_arrays(tmp_path, run):
    array, out = open_array(write_v2(tmp_path, values((8, 3)), (4, 3))), np.zeros((8, 3), "u1")
    handles = np.array([array.described().handle], np.uint64)
    with pytest.raises(ValueError, match="outside"):
        native.run([], [(handles, np.array([[*run, 0]]), out)], bytearray(1))
    with pytest.raises(ValueError, match="outside"):
        carry_out([(out, np.array([8]), out[:1].copy())], [], bytearray(1))
    assert native.run([], [(handles, np.array([[0, 1, 2, 3, 0, 0]]), out)], bytearray(1)).all()


def test_a_stopped_job_reads_nothing(tmp_path):
    array, out = open_array(write_v2(tmp_path, values((8, 3)), (4, 3))), np.zeros((8, 3), "u1")
    job = [Load(Reader([array], array.dtype), np.array([[0, 0, 0, 4, 0, 0]]), out)]
    carry_out([], job, bytearray([1]))
    assert not out.any()
    carry_out([], job, bytearray(1))
    assert out[:4].all()


LARGE = {  # a codec, and how the core reads parts of its chunks
    "raw": (None, "ranges"),
    "blosc as is": (numcodecs.Blosc(clevel=0), "ranges"),
    "blosc lz4": (numcodecs.Blosc("lz4", blocksize=70_000), "blocks"),
    "blosc zstd, bits shuffled": (numcodecs.Blosc("zstd", 1, 2), "blocks"),
    "zstd": (numcodecs.Zstd(), "streamed"),
    "lz4": (numcodecs.LZ4(), "whole"),
}


def large_array(folder, name, width=10_007):
    """Chunks of 4.4 MB or more, whose rows cross the edges of Blosc's blocks."""
    data = values((500, 10_007), ">i2", most=4)
    return data, open_array(write_v2(folder, data, (440, width), LARGE[name][0]))


@needs_core
@pytest.mark.parametrize("width", [10_007, 5100])
@pytest.mark.parametrize("name", LARGE)
def test_parts_of_large_chunks(tmp_path, name, width):
    data, array = large_array(tmp_path, name, width)
    assert native.peek(array.described(), 0)[0] == LARGE[name][1]
    draw, lengths = np.random.default_rng(0), np.diff([*range(0, 500, array.band_rows), 500])
    for order in (sorted, list):  # the second time, runs overlap and go backwards
        runs = [
            (band, first, min(draw.integers(1, 3 if order is sorted else 70), length - first))
            for band, length in enumerate(lengths)
            for first in order(draw.permutation(np.r_[0 : length - 2 : 3, length - 1])[:20])
        ]
        rows = [b * array.band_rows + first + n for b, first, count in runs for n in range(count)]
        with without_python():
            assert np.array_equal(read_runs(array, runs), data[rows])
        with patch.object(native, "core", None):
            assert np.array_equal(read_runs(array, runs), data[rows])


@needs_core
def test_a_row_costs_only_its_own_blosc_blocks(tmp_path):
    data, array = large_array(tmp_path, "blosc lz4")
    stored = bytearray((tmp_path / "0.0").read_bytes())
    stored[20:24] = b"\xff" * 4  # the offset of the second block
    (tmp_path / "0.0").write_bytes(stored)
    assert np.array_equal(read_runs(array, [(0, 300, 2), (0, 439, 1)]), data[[300, 301, 439]])
    with pytest.raises(StoreError, match=r"chunk 0\.0"):
        read_runs(array, [(0, 0, 40)])


@needs_core
@pytest.mark.parametrize("name", [name for name in LARGE if name != "raw"])
@pytest.mark.parametrize("damage", ["cut", "extended", "start"])
def test_a_part_of_a_damaged_chunk_is_refused(tmp_path, name, damage):
    _, array = large_array(tmp_path, name)
    file = tmp_path / "0.0"
    if damage == "start":
        flip(file, 0, 0x40)
    else:
        file.write_bytes(file.read_bytes()[:-1] if damage == "cut" else file.read_bytes() + b"x")
    with pytest.raises(StoreError, match=r"chunk 0\.0"):
        read_runs(array, [(0, 3, 1)])


@needs_core
@pytest.mark.parametrize("place", ["folder", "deflated zip", "server"])
@pytest.mark.parametrize("chunks", [(4, 6), (4, 3)])
def test_every_way_of_reading_decodes_in_the_core(server, tmp_path, place, chunks):
    data = values((16, 6), "i2")
    source = write_v2(server.folder / "x", data, chunks, numcodecs.Zstd())
    if place != "folder":
        zipped = zip_folder(source, tmp_path / "x.zip", zipfile.ZIP_DEFLATED)
        source = f"{server.url}/x" if place == "server" else zipped
    with patch.object(CodecStep, "run", side_effect=AssertionError("Python decoded it")):
        assert np.array_equal(open_arrays(source)[2:9, 1], data[2:9, 1])
        assert np.array_equal(ChunkDataset(source)[5], data[5])
        assert load(open_array(source), 3) == data.tobytes()
