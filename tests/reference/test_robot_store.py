import numcodecs
import numpy as np
import pytest
import zarr

from fastpipe.formats.zarr.writing import CODECS, NEWEST_FORMAT
from fastpipe.reference import make_robot_store
from tests.reference.small import CAMERAS

NAMES = [*(f"data/{name}" for name in (*CAMERAS, "state", "action")), "meta/episode_ends"]
LAYOUTS = [
    *({"codec": codec, "zarr_format": 2 + index % 2} for index, codec in enumerate(CODECS)),
    {"chunk_frames": 7, "zarr_format": 2},
    {"chunk_frames": 4, "shard_frames": 12, "zarr_format": 3},
]


def read(path):
    group = zarr.open_group(str(path), mode="r")
    return {name: group[name][:] for name in NAMES}


def make_small(path, **arguments):
    return make_robot_store(path, 50, image_size=(9, 11), episode_frames=12, **arguments)


def test_the_layout_is_diffusion_policys(tmp_path):
    arrays = read(make_robot_store(tmp_path / "robot.zarr", frames=60, episode_frames=12))
    assert {(value.shape, value.dtype.name) for value in list(arrays.values())[:-1]} == {
        ((60, 128, 128, 3), "uint8"),
        ((60, 14), "float32"),
    }
    lengths = np.diff(arrays["meta/episode_ends"], prepend=0)
    assert lengths.sum() == 60 and lengths.min() >= 8 and len(set(lengths)) > 1
    frames = arrays["data/cam0"]
    assert 1.2 < frames.nbytes / len(numcodecs.Zstd(3).encode(frames)) < 2


def test_actions_say_where_each_marker_is(tmp_path):
    arrays = read(make_robot_store(tmp_path / "robot.zarr", 40, image_size=50, chunk_frames=7))
    for index, camera in enumerate(CAMERAS):
        is_marker = np.ptp(arrays[f"data/{camera}"], axis=-1) == 255
        corners = np.array([np.argwhere(frame).min(0) for frame in is_marker])
        expected = (arrays["data/action"][:, 2 * index : 2 * index + 2] + 1) * 20
        np.testing.assert_allclose(corners, expected, atol=0.501)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_values_do_not_depend_on_the_layout(tmp_path, monkeypatch, layout):
    if layout["zarr_format"] > NEWEST_FORMAT:
        pytest.skip("needs zarr 3")
    expected = read(make_small(tmp_path / "plain.zarr"))
    monkeypatch.setattr("fastpipe.reference.robot_store._BYTES_PER_TASK", 1)
    path = make_small(tmp_path / "other.zarr", **layout)
    np.testing.assert_equal(read(path), expected)
    assert (path / "zarr.json").exists() == (layout["zarr_format"] == 3)
    camera = zarr.open_group(str(path), mode="r")["data/cam0"]
    assert camera.chunks == (layout.get("chunk_frames", 100), 9, 11, 3)


def test_only_its_own_store_is_replaced(tmp_path):
    first = read(make_small(tmp_path / "own.zarr"))
    second = read(make_small(tmp_path / "own.zarr", seed=1))
    assert not np.array_equal(first["data/cam0"], second["data/cam0"])

    zarr.open_group(str(tmp_path / "theirs.zarr"), mode="w").attrs["owner"] = "someone"
    (tmp_path / "file").write_text("precious")
    before = sorted(tmp_path.rglob("*"))
    for path in (tmp_path / "theirs.zarr", tmp_path / "file", tmp_path):
        with pytest.raises(FileExistsError, match="did not make it"):
            make_small(path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "arguments",
    [
        {"frames": 0},
        {"image_size": 1},
        {"codec": "lzma"},
        {"zarr_format": 4},
        {"shard_frames": 150},
        {"shard_frames": 200, "zarr_format": 2},
    ],
)
def test_bad_arguments_are_named_and_write_nothing(tmp_path, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        make_robot_store(tmp_path / "robot.zarr", **arguments)
    assert not list(tmp_path.iterdir())
