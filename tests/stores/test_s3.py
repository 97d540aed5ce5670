"""Against a real S3 server, which .ci/with-s3 starts on loopback."""

import os
import traceback
import uuid

import pytest
import torch
import zarr

from fastpipe import ChunkLoader
from fastpipe.formats import open_sources
from tests.formats.helpers import (
    BYTES,
    ZSTD,
    assert_same,
    needs_zarr_3,
    open_array,
    read,
    read_all,
    sharding,
    values,
    write_group,
    write_v3,
    zip_folder,
)

ENDPOINT = os.environ.get("FASTPIPE_TEST_S3")
OPTIONS = {
    "endpoint_url": ENDPOINT,
    "key": "dummy-key-id",
    "secret": "dummy-secret",
    "client_kwargs": {"region_name": "us-east-1"},
}
DATA = values((40, 6), "i2")

pytestmark = pytest.mark.skipif(
    not ENDPOINT, reason="no S3 server: run the tests as `.ci/with-s3 make test`"
)


@pytest.fixture(scope="module")
def system():
    import s3fs

    return s3fs.S3FileSystem(**OPTIONS)


def upload(system, folder):
    bucket = f"test-{uuid.uuid4().hex}"
    system.mkdir(bucket)
    system.put(f"{folder}/", f"{bucket}/", recursive=True)
    return f"s3://{bucket}"


@pytest.fixture(scope="module")
def url(system, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    write_group(folder / "episode_2", 2, x=DATA)
    write_v3(
        write_group(folder / "episode_10", 3) / "x",
        DATA + 1,
        (16, 6),
        [sharding((2, 6), [BYTES, ZSTD])],
    )
    zip_folder(folder / "episode_2", folder / "all.zip")
    (write_group(folder / "sparse", x=DATA) / "x/1.0").unlink()
    return upload(system, folder)


def test_a_loader_over_a_glob_with_a_cache(url, tmp_path):
    loader = ChunkLoader(f"{url}/episode_*", 7, storage_options=OPTIONS, cache_dir=tmp_path)
    assert torch.cat([batch["x"] for batch in loader]).tolist() == [
        *DATA.tolist(),
        *(DATA + 1).tolist(),
    ]
    assert "dummy" not in repr([loader, loader.dataset, loader.state_dict()])
    assert list(tmp_path.glob("*/??/*"))


def test_a_zip_an_absent_chunk_and_a_mistyped_path(url):
    assert_same(read(f"{url}/all.zip", "x", **OPTIONS), DATA)
    expected = DATA.copy()
    expected[4:8] = 0
    assert_same(read(f"{url}/sparse", "x", **OPTIONS), expected)
    for mistyped in (f"{url}/episode_3", "s3://no-such-bucket/x"):
        with pytest.raises(FileNotFoundError, match=mistyped):
            open_sources(mistyped, OPTIONS)


def test_a_deleted_bucket_is_never_fill(system, tmp_path):
    url = upload(system, write_group(tmp_path, x=DATA))
    array = open_array(url, "x", **OPTIONS)
    system.rm(url, recursive=True)
    with pytest.raises(FileNotFoundError, match=r"chunk 0\.0: .*NoSuchBucket"):
        read_all(array)


def test_wrong_credentials_are_refused_and_not_shown(url):
    wrong = {**OPTIONS, "secret": "dummy-" + "mistake"}
    with pytest.raises(PermissionError, match="403") as caught:
        open_sources(f"{url}/episode_2", wrong)
    assert "dummy-" not in "".join(traceback.format_exception(caught.value))


@needs_zarr_3
def test_zarr_objects(url):

    group = zarr.open_group(f"{url}/episode_10", mode="r", storage_options=OPTIONS)
    assert_same(read(group, "x"), DATA + 1)
    obstore = pytest.importorskip("obstore.store")
    bucket = obstore.S3Store.from_url(
        f"{url}/episode_10",
        endpoint=ENDPOINT,
        region="us-east-1",
        access_key_id=OPTIONS["key"],
        secret_access_key=OPTIONS["secret"],
        client_options={"allow_http": True},
    )
    store = zarr.storage.ObjectStore(bucket, read_only=True)
    assert open_sources(store)[0].array_shapes() == {"x": (40, 6)}
    assert_same(read_all(open_array(store, "x"), fetch=True), DATA + 1)
