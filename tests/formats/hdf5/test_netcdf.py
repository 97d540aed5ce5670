"""What netCDF-4 means by its HDF5."""

import h5py
import numpy as np
import pytest

from fastpipe import ChunkDataset, ChunkLoader, StoreError, open_arrays

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable.         0"


def write(path, dimensions, **variables):
    """A variable is (dimensions, values, attributes). The first dimension is unlimited."""

    def create(name, axes, values, attributes=()):
        values = np.asarray(values)
        most = [
            None if axis == dimensions[0] else n for axis, n in zip(axes, values.shape, strict=True)
        ]
        array = file.create_dataset(name, data=values, maxshape=most)
        array.attrs.update(attributes, _Netcdf4Coordinates=0)
        return array

    with h5py.File(path, "w") as file:
        for name in dimensions:
            if variables.get(name, [[]])[0] == [name]:
                create(name, *variables.pop(name)).make_scale(name)
            else:
                create(name, [name], np.zeros(int(name != dimensions[0]), ">f4")).make_scale(
                    PLACEHOLDER
                )
        for name, variable in variables.items():
            array = create("_nc4_non_coord_" * (name in dimensions) + name, *variable)
            for axis, dimension in zip(array.dims, variable[0], strict=True):
                axis.attach_scale(file[dimension])
    return path


def everything(path, **arguments):
    (batch,) = ChunkLoader(path, 99, **arguments)
    return batch


def test_a_dimension_is_no_variable_but_may_share_a_name_with_one(path):
    write(path, ["time", "x"], rain=(["time"], [5, 6]), x=(["time"], [7, 8]))
    assert {name: v.tolist() for name, v in everything(path).items()} == {
        "rain": [5, 6],
        "x": [7, 8],
    }
    with pytest.raises(ValueError, match=r"no array 'time'.*Choices: 'rain', 'x'\."):
        ChunkDataset(path, ["rain", "time"])
    assert list(open_arrays(path)) == ["_nc4_non_coord_x", "rain", "time", "x"]


@pytest.mark.parametrize("time", [{}, {"time": (["time"], [0.0, 1])}], ids=["bare", "coordinate"])
def test_a_short_variable_is_missing_in_the_last_rows(path, time):
    rain, hail = (["time"], np.int16([1, 2, 3]), {"_FillValue": -9}), (["time"], [1.0])
    write(path, ["time"], heat=(["time"], np.ones(5)), rain=rain, hail=hail, **time)
    batch = everything(path)
    np.testing.assert_array_equal(batch["rain"], [1, 2, 3, np.nan, np.nan])
    np.testing.assert_array_equal(batch["hail"], [1] + [np.nan] * 4)
    assert everything(path, keys="rain", decode_cf=False).tolist() == [1, 2, 3, -9, -9]
    assert open_arrays(path)["rain"].shape == (3,)
    with pytest.raises(StoreError, match="never written"):
        ChunkDataset(path, "rain", missing="raise")


def test_default_fill_values_are_missing_wherever_the_result_is_floats(path):
    shorts = np.int16([2, -32767])
    write(
        path,
        ["time"],
        floats=(["time"], np.float32([1, 9.969209968386869e36])),
        packed=(["time"], shorts, {"scale_factor": np.float32([0.5])}),
        own_fill=(["time"], shorts, {"_FillValue": np.int16([2])}),
        labels=(["time"], shorts),
    )
    batch = everything(path)
    np.testing.assert_array_equal([batch["floats"], batch["packed"]], [[1, np.nan]] * 2)
    np.testing.assert_array_equal(batch["own_fill"], [np.nan, -32767])
    np.testing.assert_array_equal(batch["labels"], shorts, strict=True)


def test_characters_come_as_text(path):
    words = ["é".encode(), b"", b"abc"]
    letters = ["station", "string3"], np.array(words).view("S1").reshape(3, 3)
    write(path, letters[0], raw=letters, text=(*letters, {"_Encoding": "utf-8"}))
    assert everything(path) == {"raw": words, "text": ["é", "", "abc"]}


def test_real_files_open_with_their_data_variables(outside_data):
    expected = {
        "kerchunk/air.nc": ["air", "time"],
        "pyfive/issue23_A.nc": ["lat", "lat_bnds", "q"],
        "pyfive/issue23_B.nc": ["tas", "time", "time_bnds"],
        "pyfive/netcdf4_classic.nc": ["var1", "var2"],
    }
    for name, keys in expected.items():
        assert list(ChunkDataset([outside_data / "hdf5" / name] * 2)[0]) == keys
    first = ChunkDataset(outside_data / "hdf5/kerchunk/air.nc")[0]
    assert first["time"] == np.datetime64("2014-10-01", "ns").astype("i8")
    assert 200 < first["air"].min() < first["air"].max() < 320
