"""Stores that other projects and other implementations wrote."""

import hashlib
import json

import numpy as np
import pytest
import zarr

from fastpipe import StoreError
from fastpipe.formats import open_sources
from tests.formats.helpers import assert_same, needs_zarr_3, read, read_all

pytestmark = pytest.mark.filterwarnings("ignore:.*no chunk at all")


def test_every_array_of_the_manifest(outside_data):
    manifest = json.loads((outside_data / "zarr-files/manifest.json").read_bytes())
    assert manifest
    for entry in manifest:
        data = read(outside_data / "zarr-files" / entry["path"])
        found = list(data.shape), data.dtype.name, hashlib.sha256(data.tobytes()).hexdigest()
        assert found == (entry["shape"], entry["dtype"], entry["sha256"]), entry["path"]


@needs_zarr_3
@pytest.mark.filterwarnings("ignore")
def test_the_rest_is_right_or_refused_by_name(outside_data):
    root = outside_data / "zarr-files"
    listed = {root / entry["path"] for entry in json.loads((root / "manifest.json").read_bytes())}
    for file in [*root.rglob(".zarray"), *root.rglob("zarr.json")]:
        if file.parent in listed or json.loads(file.read_bytes()).get("node_type") == "group":
            continue
        try:
            data = read(file.parent)
        except StoreError as error:
            assert any(
                f"'{name}" in str(error) for name in ("optional", "zfpy", "pcodec", "numcodecs.")
            ), error
            continue
        try:
            expected = zarr.open_array(file.parent, mode="r")[...]
        except (ValueError, KeyError, TypeError, RuntimeError):
            continue
        if expected.dtype.kind in "mM":
            expected = expected.astype("i8")
        assert data.tolist() == expected.tolist(), file


@pytest.mark.parametrize(
    "name",
    [
        "pusht.zarr",
        "real_jpeg2k.zarr",
        "umi_jpegxl.zarr.zip",
        "dp3.zarr",
        "jpeg_bytes.zarr",
        "per_episode.zarr",
        "v3_episodes/*.zarr",
    ],
)
def test_robot_stores(outside_data, name):
    root, found = outside_data / "robot-stores", {}
    for source in open_sources(root / name):
        prefix = source.name.replace("\\", "/").rpartition("/")[2] + "/" if "*" in name else ""
        found |= {prefix + path: source.open_array(path) for path in source.array_shapes()}
    with np.load(root / (name.split("/")[0].split(".")[0] + ".expected.npz")) as expected:
        assert sorted(found) == sorted(expected)
        for path, array in found.items():
            data = read_all(array)
            if data.dtype.hasobject:
                assert data.tolist() == expected[path].tolist()
            elif any("jpeg" in step.name for step in array.decoder.steps):  # lossy, and builds vary
                assert np.abs(data.astype(int) - expected[path]).max() <= 1
            else:
                assert_same(data, expected[path])
