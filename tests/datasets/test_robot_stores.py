"""The seven outside robot stores, through the loader."""

import numpy as np
import pytest

from fastpipe import ChunkLoader, StoreError
from fastpipe.engine.groups import memory_for_whole_bands

pytestmark = pytest.mark.filterwarnings("ignore::fastpipe.FastpipeWarning")


def assert_loads_as(source, expected, **arguments):
    dataset = ChunkLoader(source, **arguments).dataset
    for memory in ("1GiB", memory_for_whole_bands(dataset.fields, dataset.index)):
        loader = ChunkLoader(dataset, 5, shuffle=True, memory=memory)
        order, batches = list(loader.sampler), list(loader)
        assert set(batches[0]) == set(expected)
        for name, values in expected.items():
            assert len(order) == len(values)
            if values.dtype.kind == "S":
                assert [row for batch in batches for row in batch[name]] == values[order].tolist()
            else:
                got = np.concatenate([batch[name] for batch in batches])
                assert got.dtype == values.dtype
                lossy = values.dtype == np.uint8 and "camera" in name and "head" not in name
                np.testing.assert_allclose(got, values[order].astype(float), rtol=0, atol=2 * lossy)


@pytest.mark.parametrize(
    "name", ["pusht.zarr", "real_jpeg2k.zarr", "umi_jpegxl.zarr.zip", "dp3.zarr", "jpeg_bytes.zarr"]
)
def test_replay_buffers(outside_data, name):
    if "jpeg2k" in name or "jpegxl" in name:
        pytest.importorskip("imagecodecs")
    stores = outside_data / "robot-stores"
    saved = np.load(stores / f"{name.split('.')[0]}.expected.npz")
    assert_loads_as(stores / name, {k[5:]: saved[k] for k in saved if k.startswith("data/")})


def test_one_group_per_episode(outside_data):
    stores = outside_data / "robot-stores"
    saved = np.load(stores / "per_episode.expected.npz")
    expected = {
        name: np.concatenate([saved[f"data/episode_{n}/{name}"] for n in (0, 1, 2, 10)])
        for name in ("action", "rgb_0", "ts_pose_fb_0")
    }
    episodes = stores / "per_episode.zarr/data/episode_*"
    with pytest.raises(StoreError, match="'wrench_0' may be a stream at another rate"):
        ChunkLoader(episodes)
    assert_loads_as(episodes, expected, keys=list(expected))


def test_one_padded_store_per_episode(outside_data):
    stores = outside_data / "robot-stores"
    saved = np.load(stores / "v3_episodes.expected.npz")
    expected = {
        name: np.concatenate(
            [saved[f"episode_{n}.zarr/{name}"][:rows] for n, rows in enumerate([13, 4, 27])]
        )
        for name in ("actions", "state", "images.front_1")
    }
    assert_loads_as(stores / "v3_episodes/*.zarr", expected, length_attribute="total_frames")


@pytest.mark.parametrize("name", ["cam_vlen", "cam_fixed"])
def test_byte_strings_under_a_window_are_batch_first(outside_data, name):
    stores = outside_data / "robot-stores"
    frames = np.load(stores / "jpeg_bytes.expected.npz")[f"data/{name}"].tolist()
    arguments = {"keys": name, "windows": {name: [-1, 0]}, "pad": True, "pad_mode": "zeros"}
    batch = next(iter(ChunkLoader(stores / "jpeg_bytes.zarr", 3, **arguments)))
    assert batch == [[b"", frames[0]], frames[0:2], frames[1:3]]
