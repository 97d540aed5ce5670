"""Whatever h5py reads, we read alike."""

import ctypes
import itertools
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpipe import ChunkDataset, ChunkLoader, StoreError
from fastpipe.formats import open_sources
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.hdf5 import chunked, handles
from fastpipe.native import calls
from tests.formats.helpers import assert_same, open_array, read, read_all, values

DTYPES = ("u1", "<i2", ">i2", "<f2", "<f4", ">f4", ">f8", "<u8", "?", "<c8", ">c16", "S5")
FILTERS = {
    "gzip": lambda settings: settings.set_deflate(1),
    "lzf": lambda settings: settings.set_filter(32000, h5py.h5z.FLAG_OPTIONAL),
    "shuffle": lambda settings: settings.set_shuffle(),
    "fletcher32": lambda settings: settings.set_fletcher32(),
}


def loaded(source, key):
    """By the engine, and so by the native core where there is one."""
    batches = list(ChunkLoader(source, 1000, keys=key, threads=1, decode_cf=False))
    return np.concatenate([np.asarray(batch) for batch in batches])


def by_chunks(array):
    out, sides = np.empty(array.shape, array.dtype), array.chunk_shape
    counts = [-(-length // side) for length, side in zip(array.shape, sides, strict=True)]
    for position in itertools.product(*map(range, counts)):
        box = tuple(slice(at * n, at * n + n) for at, n in zip(position, sides, strict=True))
        out[box] = array.read_chunk(position)
    return out


@pytest.mark.filterwarnings("ignore")
def test_the_files_of_other_projects(outside_data):
    pytest.importorskip("hdf5plugin")
    count = 0
    for path in sorted(outside_data.glob("hdf5/*/*.[hn]*")):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            for name in names:
                if isinstance(file[name], h5py.Dataset) and file[name].dtype.kind in "biufc":
                    expected = np.asarray(file[name])
                    as_stored = open_sources(path)[0].as_stored()
                    assert_same(read_all(as_stored.open_array(name)), expected)
                    is_placeholder = "not a netCDF variable" in str(file[name].attrs.get("NAME"))
                    if expected.ndim and expected.size and not is_placeholder:
                        assert_same(loaded(path, name), expected)
                    count += 1
    assert count > 70


@settings(max_examples=80)
@given(st.data())
def test_shapes_chunks_and_filters(tmp_path_factory, data):
    path, draw = tmp_path_factory.mktemp("drawn") / "x.h5", data.draw
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=4)))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    # Some chunks then do not compress, and lzf skips them.
    stored = values(shape, dtype, most=draw(st.sampled_from([2, 3, 2**15])))
    creation, options = h5py.h5p.create(h5py.h5p.DATASET_CREATE), {}
    if draw(st.integers(0, 4)):
        options["chunks"] = tuple(draw(st.integers(1, length)) for length in shape)
        options["maxshape"] = tuple(draw(st.sampled_from([n, n + 3, None])) for n in shape)
        for name in draw(st.lists(st.sampled_from(list(FILTERS)), unique=True)):
            FILTERS[name](creation)
    if dtype.kind in "iuf":
        options["fillvalue"] = draw(st.sampled_from([None, 7]))
    written = tuple(slice(draw(st.integers(0, n)) * draw(st.booleans()), None) for n in shape)
    userblock = draw(st.sampled_from([None, 512, 8192]))
    libver = draw(st.sampled_from(["earliest", "latest"]))
    with h5py.File(path, "w", libver=libver, userblock_size=userblock) as file:
        array = file.create_dataset("x", shape, dtype, dcpl=creation, **options)
        if stored[written].size:
            array[written] = stored[written]
    with h5py.File(path) as file:
        expected = file["x"][...]
    array = open_array(path, "x")
    assert_same(read_all(array), expected)
    assert_same(by_chunks(array), expected)
    if isinstance(array, Fetchable):
        assert_same(read_all(array, fetch=True), expected)
    if dtype.kind != "S":
        assert_same(loaded(path, "x"), expected)


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (3, 4)},
        {"chunks": (3, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (3, 4), "compression": "lzf"},
    ],
    ids=str,
)
def test_once_indexed_the_usual_storage_needs_no_h5py(path, storage, monkeypatch):
    stored = values((10, 9), "f4", most=3)
    userblock = 512 * (h5py.version.hdf5_version_tuple >= (1, 14, 4))  # older ones misplace chunks
    with h5py.File(path, "w", userblock_size=userblock) as file:
        file.create_dataset("x", data=stored, **storage)
    array = open_array(path, "x")
    if "lzf" in storage.values() and calls.core is None:
        pytest.skip("without the native core, h5py decodes lzf")
    assert array.chunk_map() is not None and array.storage().is_tuned
    monkeypatch.setattr(handles, "_lock", None)
    assert_same(read_all(array), stored)


@pytest.mark.parametrize("width", [15, 16, 21, 32, 53])
@pytest.mark.parametrize("channels", [1, 2])
def test_chunks_that_split_the_colours_as_h5py_guesses(path, width, channels):
    stored = values((7, 9, 53, 3), most=256)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=stored, chunks=(3, 4, width, channels), compression="gzip")
    assert_same(loaded(path, "x"), stored)


@pytest.mark.parametrize("name", ["Zstd", "Blosc", "LZ4", "BZip2", "Bitshuffle"])
def test_plug_in_filters(path, name):
    stored, plugin = values((50, 64), "i4", most=4), pytest.importorskip("hdf5plugin")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=stored, chunks=(16, 40), **getattr(plugin, name)())
    assert open_array(path, "x").storage().is_tuned == (name in ("Zstd", "Blosc"))
    assert_same(read(path, "x"), stored)
    assert_same(loaded(path, "x"), stored)


def test_what_only_h5py_reads(path, tmp_path, monkeypatch):
    stored = values((20, 3), "i2")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["x"] = stored
    with h5py.File(path, "w") as file:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=stored, dcpl=compact)
        file.create_dataset("scaled", data=stored, chunks=(8, 2), scaleoffset=0)
        raw = [(str(tmp_path / "raw"), 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("external", data=stored, external=raw)
        layout = h5py.VirtualLayout(stored.shape, stored.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "x", stored.shape)
        file.create_virtual_dataset("virtual", layout)
        for name, chunks in (("items", None), ("chunked items", (8,))):
            file.create_dataset(name, (20,), np.dtype(("i2", (3,))), chunks=chunks)[...] = stored
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        narrow.set_offset(3)
        file["type"] = narrow_type = h5py.Datatype(narrow).dtype
        h5py.h5d.create(file.id, b"12 bits", narrow, h5py.h5s.create_simple(stored.shape))
        file["12 bits"][...] = stored.astype(narrow_type)
        file["nothing"] = h5py.Empty("f4")
    [source] = open_sources(path)
    assert len(source.array_shapes()) == 7
    for name in source.array_shapes():
        array = source.open_array(name)
        assert not array.storage().is_tuned
        assert_same(read_all(array), stored)
        assert_same(by_chunks(array), stored)
        assert_same(loaded(path, name), stored)


def test_edge_chunks_that_a_writer_left_unfiltered(path):
    address = calls.entry_point("h5py.defs", "H5Pset_chunk_opts")
    if address is None:
        pytest.skip("h5py's HDF5 does not export the call that writes them")
    stored, creation = values((10, 9), "i4"), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((4, 4))
    creation.set_shuffle()
    assert (
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_uint)(address)(creation.id, 2) == 0
    )
    with h5py.File(path, "w", libver="latest") as file:
        space = h5py.h5s.create_simple(stored.shape)
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, space, creation)
        file["x"][...] = stored
        assert file["x"].id.read_direct_chunk((8, 0))[1][:16] == stored[8, :4].tobytes()
    assert_same(read(path, "x"), stored)
    assert_same(loaded(path, "x"), stored)


def test_an_array_that_grows_along_a_later_axis(path):
    """HDF5 lists its chunks at the wrong positions."""
    stored = values((4, 6), "i4")
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", data=stored, chunks=(2, 2), maxshape=(4, None))
        file.create_dataset("part", (4, 6), "i4", chunks=(2, 2), maxshape=(4, None))[:2] = 1
    assert_same(read(path, "x", missing="raise"), stored)
    assert_same(loaded(path, "x"), stored)
    with pytest.raises(StoreError, match="part: some of it was never written"):
        read(path, "part", missing="raise")


def test_lzf_beside_another_compressor(path):
    stored, creation = np.ones((8, 50), "u1"), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    FILTERS["lzf"](creation), FILTERS["gzip"](creation)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=stored, chunks=(4, 50), dcpl=creation)
    assert_same(loaded(path, "x"), stored)


def test_an_hdf5_that_cannot_list_chunks(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (8, 4), "i4", chunks=(2, 2), compression=1, fillvalue=7)[:4] = 1
        expected = file["x"][...]
    monkeypatch.setattr(chunked, "hasattr", lambda *_: False, raising=False)
    array = open_array(path, "x")
    assert_same(read_all(array, fetch=True), expected)
    assert_same(by_chunks(array), expected)
    assert_same(loaded(path, "x"), expected)
    assert array.chunk_map() is None
    with pytest.raises(StoreError, match="never written"):
        read(path, "x", missing="raise")


def test_opaque_items_come_as_bytes(path):
    items = [b"\xff\xd8\0\0", b"\0abc"]
    with h5py.File(path, "w") as file:
        file["jpeg"] = np.array(items, "V4")
    assert list(ChunkLoader(path, 2, keys="jpeg")) == [items]


def test_addresses_that_leave_out_the_userblock(path, monkeypatch):
    """As HDF5 gave them before 1.14.4."""
    stored = values((10, 9), "i4")
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", data=stored, chunks=(4, 4))
    array = open_array(path, "x")
    shifted = array._list_chunks() - (512, 0, 0)
    monkeypatch.setattr(array, "_list_chunks", lambda: shifted)
    assert_same(read_all(array), stored)
    assert array.chunk_map() is None


def test_items_of_variable_length(path):
    blobs = [bytes(range(count)) for count in range(40)]
    with h5py.File(path, "w") as file:
        file.create_dataset("text", data=[f"é{n}" for n in range(40)], chunks=(7,), compression=1)
        file.create_dataset("ascii", data=[b"a"] * 40, dtype=h5py.string_dtype("ascii"))
        for name, kind in (("jpeg", "u1"), ("ragged", "f4")):
            array = file.create_dataset(name, (40,), h5py.vlen_dtype(kind))
            for at, blob in enumerate(blobs):
                array[at] = np.frombuffer(blob, "u1")
        file["scalar"] = "één"
    [batch] = ChunkLoader(path, 40, keys=["text", "ascii", "jpeg"])
    assert batch == {"text": [f"é{n}" for n in range(40)], "ascii": [b"a"] * 40, "jpeg": blobs}
    assert read(path, "scalar")[()] == "één"
    with pytest.raises(StoreError, match=r"ragged: it holds lists of float32.*keys="):
        ChunkDataset(path, "ragged")
    as_stored = open_sources(path)[0].as_stored()
    assert as_stored.open_array("text").read_all()[3] == "é3".encode()
    assert as_stored.open_array("ragged").read_all()[3].tolist() == [0, 1, 2]


def test_links_are_followed_and_never_walked_in_a_circle(path, tmp_path):
    stored = values((6, 2), "f4")
    (tmp_path / "parts").mkdir()
    with h5py.File(tmp_path / "parts" / "a.h5", "w", userblock_size=1024) as file:
        file["group/x"], file["group/same"] = stored, h5py.SoftLink("x")
    with h5py.File(path, "w") as file:
        file["far"] = h5py.ExternalLink("parts/a.h5", "/group")
        file["moved"] = h5py.ExternalLink(f"/no/such/folder/{path.name}", "near/x")
        file["near/x"], file["near/up"] = h5py.SoftLink("/far/x"), file["/"]
    [source] = open_sources(path)
    assert {"far/same", "far/x", "moved", "near/x"} == set(source.array_shapes())
    for name in source.array_shapes():
        assert_same(loaded(path, name), stored)
    assert source.open_array("far/x").chunk_map().where.path.endswith("a.h5")


def test_a_time_of_day_without_colons_is_not_taken_for_hours(path):
    with h5py.File(path, "w") as file:
        file["time"] = np.arange(3)
        file["time"].attrs["units"] = "hours since 2000-01-01T060000"
    with pytest.raises(StoreError, match=r"time counts 'hours since 2000-01-01T060000'"):
        ChunkDataset(path, "time", decode_cf=True)


def test_an_external_file_that_is_cut_short(path, tmp_path):
    """HDF5 would read zeros past its end."""
    stored, parts = values((10, 4)), [tmp_path / "first", tmp_path / "second"]
    with h5py.File(path, "w") as file:
        external = [(str(parts[0]), 3, 16), (str(parts[1]), 5, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", data=stored, external=external)
    assert_same(read(path, "x"), stored)
    for part, size in ((parts[1], 28), (parts[0], 18)):
        part.write_bytes(part.read_bytes()[:-1])
        with pytest.raises(StoreError, match=rf"h5/x: .*{part.name}.* {size} bytes.* {size + 1}"):
            read(path, "x")
    parts[0].unlink()
    with pytest.raises(StoreError, match=r"h5/x: .*first, which is missing"):
        read(path, "x")


def test_attributes_and_dimensions(path):
    with h5py.File(path, "w") as file:
        file.attrs.update(title=np.bytes_("é".encode()), steps=np.int32([5]), box=np.eye(2))
        file.attrs.update(names=["a", "b"], none=h5py.Empty("f4"))
        file["time"], file["air"], file["lat"] = np.arange(4.0), np.ones((4, 3)), np.arange(3.0)
        file["air"].attrs["scale_factor"] = np.float32([0.5])
        for axis, name in enumerate(["time", "lat"]):
            file[name].make_scale(name)
            file["air"].dims[axis].attach_scale(file[name])
    [source] = open_sources(path)
    expected = {
        "title": "é",
        "steps": 5,
        "box": [[1, 0], [0, 1]],
        "names": ["a", "b"],
        "none": None,
    }
    assert dict(source.attributes) == expected
    assert source.as_stored().attributes["steps"].tolist() == [5]
    assert [source.dimension_names(name) for name in ("air", "lat")] == [("time", "lat"), ("lat",)]
    assert not source.open_array("time").attributes
    [(name, scale)] = source.open_array("air").attributes.items()
    assert (name, scale, type(scale)) == ("scale_factor", 0.5, np.float32)


def test_a_file_in_a_zip(path, tmp_path):
    stored = values((30, 4), "f4")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=stored, chunks=(7, 2), compression="gzip")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "demos.hdf5")
    assert_same(loaded(tmp_path / "a.zip", "x"), stored)
