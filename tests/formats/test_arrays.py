"""`open_arrays`, against numpy and against the libraries that it stands in for."""

import os
import pickle
from collections import Counter
from itertools import pairwise

import numcodecs
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from fastpipe import StoreError, open_arrays
from fastpipe.formats import cache, contiguous, npy
from fastpipe.formats.arrays import large_reads
from fastpipe.formats.arrays.selection import parts_of
from fastpipe.formats.cache import CACHE
from tests.datasets.stores import write_array, write_group, write_store
from tests.formats.helpers import assert_same, write_v2
from tests.processes import open_files

VALUES = np.arange(11 * 7 * 5, dtype="i4").reshape(11, 7, 5)
CHUNKS = (4, 3, 2)


@pytest.fixture(scope="module")
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture(scope="module", params=["zarr", "hdf5", "npy"])
def array(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "x"
    if request.param == "zarr":
        write_array(path, VALUES, CHUNKS)
    elif request.param == "npy":
        np.save(path := path.with_suffix(".npy"), VALUES)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("x", data=VALUES, chunks=CHUNKS, compression="gzip")
        path /= "x"
    return open_arrays(path)


@pytest.fixture
def chunks_read(monkeypatch):
    """Each position that is decoded through the cache."""
    counts, get = Counter(), CACHE.get

    def counting(name, decode, room):
        return get(name, lambda: (counts.update([name[1]]), decode())[1], room)

    CACHE.clear()
    monkeypatch.setattr(CACHE, "get", counting)
    return counts


def along(size):
    numbers = st.integers(-size, size - 1)
    return st.one_of(
        numbers,
        st.slices(size + 3),
        st.lists(numbers, max_size=3),
        npst.arrays("i2", (2, 1), elements=numbers),
        npst.arrays(bool, size),
    )


BASIC = npst.basic_indices(VALUES.shape, allow_newaxis=True)
MIXED = st.one_of(
    along(11),
    st.tuples(along(11), along(7)),
    st.tuples(along(11), along(7), along(5)),
    st.tuples(along(11), st.sampled_from([..., None]), along(5)),
)


def indexed_as_stored(index):
    """By numpy, but integers beside a lone list of places do not move that list's axis."""
    items = index if isinstance(index, tuple) else (index,)
    if [np.ndim(item) for item in items if np.ndim(item)] != [1]:
        return VALUES[index]
    kept = VALUES[tuple(slice(None) if np.ndim(item) else item for item in items)]
    others = (item for item in items if not isinstance(item, int))
    return kept[tuple(item if np.ndim(item) or item is ... else slice(None) for item in others)]


@settings(max_examples=80)
@given(st.one_of(BASIC, MIXED))
def test_indexing_equals_numpys(array, index):
    try:
        expected = indexed_as_stored(index)
    except IndexError:
        with pytest.raises(IndexError):
            array[index]
        return
    found = array[index]
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)
    if isinstance(found, np.ndarray):
        torch.from_numpy(found).fill_(-1)  # it is the caller's: later examples would show it


@pytest.mark.parametrize("channels", [[0, 1, 2], np.arange(5) != 1], ids=["list", "mask"])
@pytest.mark.parametrize("between", [slice(None), slice(2, 5), ...], ids=str)
def test_choosing_channels_of_a_frame_keeps_them_last(array, h5py, between, channels):
    """numpy would put them first, unlike h5py and zarr."""
    with h5py.File("memory", "w", driver="core", backing_store=False) as file:
        expected = file.create_dataset("x", data=VALUES)[4, between, channels]
    for row in (4, torch.tensor(4)):
        np.testing.assert_array_equal(array[row, between, channels], expected, strict=True)


@given(st.slices(20), st.booleans())
def test_bands_of_unequal_lengths_are_found(wanted, as_array):
    starts, places = [0, 1, 6, 8, 15], sorted(range(20)[wanted])
    asked = range(20)[wanted][:: 1 if (wanted.step or 1) > 0 else -1]
    bands, found = np.split(np.arange(20), starts[1:]), np.zeros(len(places), int)
    for part in parts_of(np.array(places, int) if as_array else asked, starts):
        found[part.placed] = bands[part.chunk][part.taken]
    assert found.tolist() == places


@pytest.mark.parametrize("index", [11, -12, (0, 7), [0, 11], (0, 0, 0, 0), 1.0, "x", [True]])
def test_a_bad_index_is_an_index_error(array, index):
    with pytest.raises(IndexError):
        array[index]


def test_an_array_looks_like_one(array):
    assert (array.shape, array.dtype, len(array), array.ndim) == (VALUES.shape, "i4", 11, 3)
    np.testing.assert_array_equal(np.asarray(array), VALUES, strict=True)
    np.testing.assert_array_equal(list(array), VALUES)
    np.testing.assert_array_equal(array[torch.tensor(3)], VALUES[3], strict=True)
    np.testing.assert_array_equal(array.astype("f4")[2:], VALUES[2:].astype("f4"), strict=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[4], VALUES[4])
    with pytest.raises(TypeError, match="only reads"):
        array[0] = 1


ROWS = np.arange(300 * 6 * 4).reshape(300, 6, 4).astype(">i4")


@pytest.fixture(params=["npy", "fortran", "npz", "raw", "small chunks", "tiles", "hdf5"])
def long_array(request, tmp_path, monkeypatch):
    """Read in pieces of about 50 rows, on threads."""
    monkeypatch.setattr(large_reads, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(large_reads, "_GAP_BYTES", 200)
    monkeypatch.setattr(large_reads, "_THREADED_BYTES", 0)
    monkeypatch.setattr(contiguous, "_BAND_BYTES", 300)
    monkeypatch.setattr(npy, "_RUN_BYTES", 8)
    kind, path = request.param, tmp_path / "x"
    if kind in ("npy", "fortran"):
        np.save(path := path.with_suffix(".npy"), np.array(ROWS, order="CF"[kind == "fortran"]))
    elif kind == "npz":
        np.savez(path, x=ROWS)
        return open_arrays(path.with_suffix(".npz"))["x"]
    elif kind == "hdf5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["x"] = ROWS
        path /= "x"
    else:
        chunks = (3, 4, 3) if kind == "tiles" else (3, 6, 4)
        write_v2(path, ROWS, chunks, None if kind == "raw" else numcodecs.Zstd())
    return open_arrays(path)


def test_many_rows_are_read_past_the_cache(long_array, chunks_read):
    scattered = [*range(5, 40), 130, 131, 140, 299, 7]
    for index in np.s_[:, 7:290, ::2, 200:3:-3, 1::7, scattered, :]:
        assert_same(long_array[index], ROWS[index])
    assert not chunks_read
    for index in np.s_[(..., 1), (slice(9, 200, 5), slice(1, 5, 2)), (scattered, 2), ::-1]:
        assert_same(long_array[index], ROWS[index])
    assert_same(long_array[4:250, :, [3, 0]], ROWS[4:250, :, [3, 0]])


def test_a_large_read_fills_absent_chunks_and_refuses_damaged_ones(tmp_path):
    path, expected = write_v2(tmp_path / "x", ROWS, (3, 6, 4), fill_value=-1), ROWS.copy()
    (path / "10.0.0").unlink()
    expected[30:33] = -1
    assert_same(open_arrays(path)[31:], expected[31:])
    (path / "20.0.0").write_bytes(b"short")
    with pytest.raises(StoreError, match=r"chunk 20\.0\.0"):
        open_arrays(path)[:]


def test_only_what_outgrows_the_cache_is_decoded_past_it(tmp_path, chunks_read):
    data = np.arange(200_000).astype("u1").reshape(20, -1)
    array = open_arrays(write_v2(tmp_path / "x", data, (1, 10_000), numcodecs.Zstd()))
    with CACHE.limited_to(150_000):
        assert_same(array[:], data)
        assert not chunks_read
        assert_same(array[:12], data[:12])
        assert len(chunks_read) == 12


def test_only_the_touched_chunks_are_decoded_and_only_once(tmp_path, chunks_read):
    write_array(write_group(tmp_path) / "x", VALUES, CHUNKS)
    for _ in range(2):
        with open_arrays(tmp_path) as root:
            root["x"][[0, 10], 3:5, ::4]
    assert chunks_read == dict.fromkeys([(0, 1, 0), (0, 1, 2), (2, 1, 0), (2, 1, 2)], 1)


def test_the_cache_is_bounded(tmp_path, chunks_read):
    write_array(tmp_path / "x", np.zeros((8, 10_000), "u1"), 1)
    with CACHE.limited_to(35_000):
        for row in (0, 1, 2, 0, 3, 0, 1):
            open_arrays(tmp_path / "x")[row]
    assert chunks_read == {(0, 0): 1, (1, 0): 2, (2, 0): 1, (3, 0): 1}


def test_huge_chunks_are_held_only_until_small_ones_fill_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "DEFAULT_BYTES", 100_000)
    monkeypatch.setattr(CACHE, "limit", 100_000)
    write_array(tmp_path / "huge", np.zeros((8, 500_000), "u1"), 1)
    write_array(tmp_path / "small", np.zeros((20, 10_000), "u1"), 1)

    def held_after(name):
        list(open_arrays(tmp_path / name))
        return sum(entry.value.nbytes for entry in CACHE._entries.values())

    CACHE.clear()
    assert [held_after(name) for name in ("huge", "small", "huge")] == [4e6, 90_000, 4e6]
    with CACHE.limited_to(1_100_000):
        assert sum(entry.value.nbytes for entry in CACHE._entries.values()) == 1e6


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("slab_bytes", [8, 44, 60, 1000])
def test_a_patch_of_a_raw_volume_is_read_by_itself(
    tmp_path, monkeypatch, chunks_read, order, slab_bytes
):
    monkeypatch.setattr(contiguous, "_LARGE_BAND_BYTES", 4096)
    monkeypatch.setattr(contiguous, "_SLAB_BYTES", slab_bytes)
    data = np.arange(3 * 40 * 7 * 5).reshape(3, 40, 7, 5).astype(">i4", order=order)
    np.save(tmp_path / "x.npy", data)
    volume = open_arrays(tmp_path / "x.npy")
    assert np.array_equal(volume[1, 20:22, 2:4, 3], data[1, 20:22, 2:4, 3])
    assert 0 < len(chunks_read) * np.prod(volume.chunks) < data[0].size
    assert np.array_equal(volume[:], data)


def test_many_compressed_archives_share_one_temporary_file(tmp_path):
    before = open_files()
    for number, value in [*enumerate(range(20)), (0, 99)]:
        np.savez_compressed(tmp_path / f"{number}.npz", x=np.full(3, value))
        assert open_arrays(tmp_path / f"{number}.npz")["x"][1] == value
    assert open_files() <= before + 1


def test_an_hdf5_file_is_shown_as_h5py_shows_it(tmp_path, h5py):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file.attrs["sim"] = True
        for name in ("demo_0", "demo_10", "demo_2"):
            file[f"data/{name}/actions"] = np.ones((len(name), 2))
            file[f"data/{name}"].attrs["model"] = name
        file["data/demo_0/actions"].attrs["scale"] = [1.0, 2.0]
        file["rate"], file["task"], file["words"] = 30, "pick", ["a", "bé"]
        file["none"] = np.zeros((0, 3))
        file.create_group("empty")

    def describe(root):
        seen = {"": dict(root.attrs), "text": root["words"].asstr()[:].tolist()}

        def note(path, node):
            held = list(node.keys()) if hasattr(node, "keys") else (node.shape, node[()])
            seen[path] = node.name, held, dict(node.attrs)

        root.visititems(note)
        return seen

    with h5py.File(tmp_path / "demos.hdf5") as file, open_arrays(tmp_path / "demos.hdf5") as root:
        assert list(describe(root)) == list(describe(file))
        np.testing.assert_equal(describe(root), describe(file))
        assert root["data"]["/rate"][()] == 30
        assert "data/demo_2" in root and "data/demo_3" not in root and "rate/x" not in root
        assert open_arrays(file["data"])["demo_2/actions"].shape == (6, 2)
        with pytest.raises(KeyError, match="Did you mean 'actions'"):
            root["data/demo_0/action"]


def test_a_zarr_group_is_shown_as_stored(tmp_path):
    write_store(tmp_path, {"x": VALUES}, CHUNKS, ends=[11], attributes={"names": ["a"]})
    write_group(tmp_path / "empty", {"why": 1})
    times = np.array(["2020-01-01", "2021-06-30"], "M8[s]")
    write_array(tmp_path / "time", times, 1)
    root = open_arrays(tmp_path)
    assert (sorted(root.group_keys()), [*root.array_keys()]) == (
        ["data", "empty", "meta"],
        ["time"],
    )
    assert (len(root["empty"]), root["empty"].attrs.asdict()) == (0, {"why": 1})
    assert root["data"]["x"].chunks == CHUNKS and root.get("x") is None
    np.testing.assert_array_equal(root["time"][:], times, strict=True)
    root.attrs["names"].append("b")
    assert root.attrs == {"names": ["a"]}


def test_several_files_make_a_group(tmp_path, h5py):
    for number in range(2):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["action"] = np.full(3, number)
    root = open_arrays(tmp_path)
    assert list(root) == ["episode_0.hdf5", "episode_1.hdf5"]
    assert root["episode_1.hdf5/action"][:].tolist() == [1, 1, 1]


def test_what_is_written_again_is_read_again(tmp_path, h5py):
    def read(name):
        return open_arrays(tmp_path / name)["x"][:].tolist()

    (tmp_path / "npy").mkdir()
    for values in ([1, 2], [3, 4, 5]):
        np.save(tmp_path / "npy/x.npy", values)
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["x"] = values
        assert read("npy") == read("x.h5") == values
    stored = zarr.open_group(str(tmp_path / "z"), mode="w").zeros(name="x", shape=(2,), chunks=(1,))
    stored[:] = 1
    assert read("z") == [1, 1]
    stored[1] = 7
    assert read("z") == [1, 7]
    stored.append(np.array([9.0]))
    assert read("z") == [1, 7, 9]


@pytest.mark.parametrize("between", [[], ["middle.h5"]], ids=["direct", "nested"])
def test_a_virtual_array_follows_its_sources(tmp_path, h5py, between):
    for name, source in pairwise(["whole.h5", *between, "part.h5"]):
        layout = h5py.VirtualLayout((2,), "i8")
        layout[:] = h5py.VirtualSource(source, "x", (2,))
        with h5py.File(tmp_path / name, "w") as file:
            file.create_virtual_dataset("x", layout)
    for values in ([1, 2], [3, 4]):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file["x"] = values
        os.replace(tmp_path / "new.h5", tmp_path / "part.h5")
        assert open_arrays(tmp_path / "whole.h5")["x"][:].tolist() == values
    (tmp_path / "part.h5").unlink()
    with pytest.raises(StoreError, match=r"part\.h5, which is missing"):
        open_arrays(tmp_path / "whole.h5")["x"][:]


def test_a_virtual_array_follows_a_numbered_series_of_files(tmp_path, h5py):
    unlimited, settings = (h5py.h5s.UNLIMITED,), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space = h5py.h5s.create_simple((0,), unlimited)
    space.select_hyperslab((0,), unlimited, (2,), (2,))
    settings.set_virtual(space, b"5%%-%b.h5", b"x", h5py.h5s.create_simple((2,)))
    with h5py.File(tmp_path / "whole.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT64, space, settings)
    for number, value, expected in [(0, 1, [1, 1]), (1, 2, [1, 1, 2, 2]), (0, 3, [3, 3, 2, 2])]:
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file["x"] = [value] * 2
        os.replace(tmp_path / "new.h5", tmp_path / f"5%-{number}.h5")
        assert open_arrays(tmp_path / "whole.h5")["x"][:].tolist() == expected


def test_an_array_that_is_held_never_mixes_two_versions_of_its_file(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 1000)))
    held = open_arrays(tmp_path / "x.npy")
    assert not held[0].any()
    np.save(tmp_path / "x.npy", np.ones((3, 1000)))
    with pytest.raises(StoreError, match="open it again"):
        held[1]


def test_a_remote_store_is_read(server, tmp_path):
    write_store(tmp_path / "served/s", {"x": VALUES}, CHUNKS)
    np.testing.assert_array_equal(open_arrays(f"{server.url}/s")["x"][2:9, 1], VALUES[2:9, 1])


def test_a_remote_file_that_turns_out_to_have_changed_is_read_afresh(server):
    np.save(server.folder / "x.npy", np.zeros((2, 2**16)))
    held = open_arrays(f"{server.url}/x.npy")
    assert not held[0].any()
    np.save(server.folder / "x.npy", np.ones((3, 2**16)))
    assert held[1].all() and held[0].all() and len(open_arrays(f"{server.url}/x.npy")) == 3
