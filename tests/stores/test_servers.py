"""Servers, URLs and file systems as they really are."""

import gc
import multiprocessing
import os
import re
import sys
import threading
import time
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

from fastpipe import StoreError, open_arrays
from fastpipe.formats import open_sources
from fastpipe.formats.opening import options_of_path
from fastpipe.stores import network
from fastpipe.stores.remote import s3
from fastpipe.stores.remote import sigv4 as signing
from tests.formats.helpers import (
    assert_same,
    needs_zarr_3,
    open_array,
    read,
    read_all,
    sharding,
    values,
    write_group,
    write_v2,
    write_v3,
    zip_folder,
)

DATA = values((16, 6), "i2")


@pytest.fixture
def s3_options(server, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    region = {"region_name": "eu-west-2"}
    return {
        "key": "dummy-id",
        "secret": "dummy",
        "endpoint_url": server.url,
        "client_kwargs": region,
    }


def test_requests_in_flight_take_no_threads_and_can_be_cancelled(server):
    write_v2(server.folder, DATA, (1, 6))
    array = open_array(server.url)
    server.faults = {".0": ["stall"] * 16}
    futures = [array.fetch([band]) for band in range(16)]
    while server.faults[".0"]:
        time.sleep(0.01)
    ours = [thread.name for thread in threading.enumerate() if thread.name.startswith("fastpipe")]
    assert ours.count("fastpipe-network") == 1 and "fastpipe-request" not in ours
    assert all(future.cancel() for future in futures)
    assert_same(read_all(array, fetch=True), DATA)


def test_a_callback_may_fetch_but_not_wait(server):
    write_v2(server.folder, DATA, (8, 6))
    array, later, done = open_array(server.url), [], threading.Event()

    def go_on(_):
        later.append(array.fetch([1]))
        with pytest.raises(RuntimeError, match="never end"):
            array.new_band(1)
        done.set()

    server.meeting = meeting = threading.Barrier(2)
    array.fetch([0]).add_done_callback(go_on)
    while not meeting.n_waiting:
        time.sleep(0.01)
    server.meeting = None
    meeting.wait()
    assert done.wait(10)
    assert bytes(later[0].result()[0][1, 0]) == DATA[8:].tobytes()


def test_zips_that_differ_in_their_query_alone(server, tmp_path):
    zips = [
        zip_folder(write_v2(tmp_path / f"{n}", DATA + n, (16, 6)), tmp_path / f"{n}.zip")
        for n in (0, 1)
    ]
    zips[0].rename(server.folder / "run.zip")
    sources = open_sources([f"{server.url}/run.zip?id={n}" for n in (0, 1)])
    arrays = [s.open_array("").with_cache_dir(tmp_path / "cache", 10**6) for s in sources]
    assert_same(read_all(arrays[0]), DATA)
    server.targets.clear()
    assert_same(read_all(arrays[1]), DATA)
    assert server.targets == ["/run.zip?id=1"]


def test_a_new_signature_keeps_the_cache(server, tmp_path):
    zip_folder(write_v2(tmp_path / "a", DATA, (4, 6)), server.folder / "run.zip")
    for signature in "ab":
        array = open_array(f"{server.url}/run.zip?X-Amz-Signature={signature}")
        server.requests.clear()
        assert_same(read_all(array.with_cache_dir(tmp_path / "cache", 10**6)), DATA)
    assert server.requests == []


def test_a_signed_url_is_sent_as_written(server):
    np.save(server.folder / "a+b=~ é.npy", DATA)
    query = "?signature=a%2Fb%3a%7E+c&x=%3D"
    assert_same(read(f"{server.url}/a+b%3D%7E é.npy{query}"), DATA)
    assert set(server.targets) == {f"/a+b%3D%7E%20%C3%A9.npy{query}"}


def test_proxies_in_the_environment(server, monkeypatch):
    write_v2(server.folder / "127.0.0.1:9/x", DATA, (4, 6))
    write_v2(server.folder / "x", DATA + 1, (4, 6))
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "elsewhere")
    assert_same(read("http://127.0.0.1:9/x"), DATA)
    assert_same(read(f"{server.url}/x", client_kwargs={"trust_env": False}), DATA + 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert_same(read(f"{server.url}/x"), DATA + 1)


@pytest.mark.parametrize("status", [200, 400, 416])
def test_a_server_with_no_suffix_ranges(server, status):
    data = values((16, 2**15))
    write_v3(server.folder / "x", data, (4, 2**15), [sharding((2, 2**15))])
    zip_folder(server.folder / "x", server.folder / "x.zip")
    server.suffix_status = status
    for name in ("x", "x.zip"):
        server.requests.clear()
        assert_same(read(f"{server.url}/{name}"), data)
        assert sum((span or "").startswith("bytes=-") for _, span in server.requests) == 1


def test_values_kept_with_a_content_encoding(server, s3_options):
    write_v3(server.folder / "bucket/x", DATA, (8, 6), [sharding((2, 6))])
    (server.folder / "bucket/x/c/1/0").unlink()
    expected = np.concatenate([DATA[:8], 0 * DATA[8:]])
    server.gzipped = ("zarr.json",)
    assert_same(read("s3://bucket/x", **s3_options), expected)
    server.gzipped = ("zarr.json", "0")
    assert_same(read(f"{server.url}/bucket/x"), expected)


def test_throttling_under_any_status(server, s3_options):
    write_v2(server.folder / "bucket/x", DATA, (4, 6))
    for url, options in [("s3://bucket/x", s3_options), (f"{server.url}/bucket/x", {})]:
        faults = [(400, "Throttling"), (403, "RequestLimitExceeded"), (400, "RequestTimeout")]
        server.faults = {".zarray": faults[:], "1.0": faults[:]}
        assert_same(read(url, **options), DATA)
        server.faults = {"1.0": [(404, "NoSuchBucket")]}
        with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
            read(url, **options)


@pytest.mark.parametrize("status", [429, 503])
def test_a_file_systems_own_errors_are_retried(server, monkeypatch, status):
    kind = pytest.importorskip("gcsfs.core").GCSFileSystem
    write_v3(server.folder / "download/storage/v1/b/bucket/o/x", DATA, (4, 6))
    array = open_array(kind(token="anon", endpoint_url=server.url).get_mapper("bucket/x"))
    errors = [pytest.importorskip("gcsfs.retry").HttpError({"code": status})] * 2
    cat_file = kind._cat_file

    async def fail_at_first(*arguments, **options):
        if errors:
            raise errors.pop()
        return await cat_file(*arguments, **options)

    monkeypatch.setattr(kind, "_cat_file", fail_at_first)
    assert_same(read_all(array), DATA)


@pytest.mark.parametrize(
    ("more", "by_client"),
    [({}, 1), ({"anon": True}, 1), ({"config_kwargs": {"read_timeout": 5}}, 5)],
)
def test_only_the_first_s3_request_goes_through_botocore(
    server, s3_options, monkeypatch, more, by_client
):
    write_v3(server.folder / "bucket/a b+é", DATA, (4, 6))
    calls, original = [], s3.S3Transport._get_by_client
    monkeypatch.setattr(
        s3.S3Transport, "_get_by_client", lambda *a: calls.append(1) or original(*a)
    )
    assert_same(read("s3://bucket/a b+é", **s3_options, **more), DATA)
    assert len(calls) == by_client
    assert {target[: len("/bucket/a%20b%2B%C3%A9/")] for target in server.targets} == {
        "/bucket/a%20b%2B%C3%A9/"
    }
    for _, authorization in server.credentials:
        scope = re.search(r"Credential=dummy-id/\d+/eu-west-2/s3/", authorization or "")
        assert bool(scope) != ("anon" in more)


def test_another_librarys_s3_reads_only_the_range(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    data, fetched = values((64, 2**10)), []
    write_v3(tmp_path / "x", data, data.shape, [sharding((1, 2**10))])

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(min(end, self.size) - start)
            return (tmp_path / self.path).read_bytes()[start:end]

    class NotS3fs(fsspec.AbstractFileSystem):
        protocol = "s3"

        def info(self, path):
            return {"name": path, "type": "file", "size": (tmp_path / path).stat().st_size}

        def _open(self, path, **options):
            return File(self, path, **options)

    array = open_array(NotS3fs().get_mapper("x"))
    array.new_band(0)
    fetched.clear()
    assert_same(array.new_band(60), data[60:61])
    assert fetched == [2**10, 64 * 16 + 4]  # and the index, as nothing else would show a change


def test_a_upath_keeps_its_options(server):
    write_v2(server.folder, DATA, (4, 6))
    # All that is used of universal_pathlib, which is no dependency.
    options = {"headers": {"Authorization": "Bearer dummy"}}
    members = {"__module__": "upath.core", "__str__": lambda _: server.url}
    assert_same(read(type("UPath", (), {**members, "storage_options": options})()), DATA)
    assert server.credentials == {("", "Bearer dummy")}


def test_open_arrays_keeps_a_upaths_options(server):
    write_v2(server.folder, DATA, (4, 6))
    members = dict.fromkeys(("__str__", "__fspath__"), lambda _: server.url)
    members["__module__"] = "upath.core"
    options = {"headers": {"Authorization": "Bearer dummy"}}
    assert_same(open_arrays(type("UPath", (), {**members, "storage_options": options})())[:], DATA)
    assert server.credentials == {("", "Bearer dummy")}


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_cloudpathlib_path_keeps_its_clients_settings(server, s3_options, is_signed):
    write_v2(server.folder / "bucket/x", DATA, (4, 6))
    # All that is used of cloudpathlib and boto3, which are no dependencies.
    session = pytest.importorskip("botocore.session").Session()
    session.set_credentials("own-id", "own-secret")
    botocore = pytest.importorskip("botocore")
    config = botocore.config.Config(signature_version=None if is_signed else botocore.UNSIGNED)
    boto = session.create_client("s3", "eu-west-1", endpoint_url=server.url, config=config)
    client = SimpleNamespace(client=boto, sess=session, boto3_dl_extra_args={})
    members = {"__module__": "cloudpathlib.s3", "__str__": lambda _: "s3://bucket/x"}
    path = type("S3Path", (), {**members, "client": client})()
    assert options_of_path(path)["endpoint_url"] == server.url  # before any request is sent
    assert_same(read(path), DATA)
    for _, authorization in server.credentials:
        assert bool(re.search(r"=own-id/\d+/eu-west-1/", authorization or "")) == is_signed


def test_a_glob_on_the_hugging_face_hub_is_listed(tmp_path, monkeypatch):
    """A stand-in that names its entries as the hub's file system does, with the revision."""
    fsspec = pytest.importorskip("fsspec")
    for number in (10, 2):
        write_group(tmp_path / f"datasets/team/robot@v1/day_{number}.zarr", x=DATA + number)

    class Hub(fsspec.AbstractFileSystem):
        protocol, cachable = "hf", False

        def ls(self, path, detail=True, **_):
            names = [f"{path}/{child.name}" for child in (tmp_path / path).iterdir()]
            return list(map(self.info, names)) if detail else names

        def info(self, path, **_):
            kind = "directory" if (tmp_path / path).is_dir() else "file"
            return {"name": path, "type": kind, "size": (tmp_path / path).stat().st_size}

        def cat_file(self, path, start=None, end=None):
            return (tmp_path / path).read_bytes()[start:end]

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "hf", Hub)
    sources = open_sources("hf://datasets/team/robot@v1/day_*.zarr")
    assert [source.array_shapes() for source in sources] == [{"x": DATA.shape}] * 2
    for source, number in zip(sources, (2, 10), strict=True):
        assert source.name == f"hf://datasets/team/robot@v1/day_{number}.zarr"
        assert_same(read_all(source.open_array("x")), DATA + number)


def expect_refusal(array):
    with pytest.raises(StoreError, match=r"forked process.*spawn"):
        read_all(array)


@needs_zarr_3
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_obstore_is_refused_after_a_fork(tmp_path):
    backend = pytest.importorskip("obstore.store").LocalStore(write_v3(tmp_path, DATA, (4, 6)))
    array = open_array(zarr.storage.ObjectStore(backend, read_only=True))
    child = multiprocessing.get_context("fork").Process(
        target=expect_refusal, args=(array,), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert_same(read_all(array, fetch=True), DATA)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_shard_in_a_remote_zip(server, tmp_path, method):
    data = values((64, 2**12), most=256)
    write_v3(tmp_path / "x", data, data.shape, [sharding((1, 2**12))])
    zip_folder(tmp_path / "x", server.folder / "x.zip", method)
    array = open_array(f"{server.url}/x.zip")
    server.requests.clear()
    assert_same(array.new_band(3), data[3:4])
    spans = [map(int, span.removeprefix("bytes=").split("-")) for _, span in server.requests]
    most = 2**13 if method == zipfile.ZIP_STORED else 1.1 * data.nbytes
    assert sum(last - first for first, last in spans) < most
    assert_same(read_all(array, fetch=True), data)


@pytest.mark.parametrize("place", ["folder", "server", "cache", "mapping", "fsspec"])
def test_a_shard_that_is_written_again_with_more_chunks(server, tmp_path, place):
    def write(rows):
        data = np.concatenate([DATA[:rows], 0 * DATA[rows:]])
        write_v3(server.folder, data, DATA.shape, [sharding((2, 6))], shape=[rows, 6])
        for key in ("zarr.json", "c/0/0"):
            mapping[key] = (server.folder / key).read_bytes()

    mapping = {}
    if place == "fsspec":
        mapping = pytest.importorskip("fsspec").get_mapper(f"memory://{tmp_path.name}")
    write(8)
    array = open_array(
        {"folder": server.folder, "server": server.url, "cache": server.url}.get(place, mapping)
    )
    if place == "cache":
        array = array.with_cache_dir(tmp_path / "cache", 10**6)
    assert_same(array.new_band(3), DATA[6:8])
    write(12)
    for fetch in (False, True):
        assert_same(read_all(array, fetch), DATA[:8])


def test_files_by_url(server):
    np.save(server.folder / "2.npy", DATA)
    np.save(server.folder / "10.npy", DATA + 1)
    (server.folder / "unnamed").write_bytes((server.folder / "2.npy").read_bytes())
    array = open_array(f"{server.url}/2.npy")
    assert {path for path, _ in server.requests} == {"2.npy"}
    assert_same(read(f"{server.url}/unnamed"), DATA)
    joined = [read_all(source.open_array("")) for source in open_sources(f"{server.url}/*.npy")]
    assert_same(np.stack(joined), np.stack([DATA, DATA + 1]))
    server.faults = {"10.npy": [500]}
    with pytest.raises(OSError, match=r"10\.npy.*500"):
        read(f"{server.url}/10.npy", retries=0)
    np.save(server.folder / "2.npy", DATA[:, :3].repeat(2, 0)[:-1])
    with pytest.raises(StoreError, match="has changed since"):
        read_all(array)


def test_paths_and_globs_inside_files_by_url_and_in_a_zip(server):
    h5py = pytest.importorskip("h5py")
    (server.folder / "runs").mkdir()
    for first, name in [(0, "a.hdf5"), (2, "b.hdf5"), (4, "c.dat")]:
        with h5py.File(server.folder / "runs" / name, "w") as file:
            for number in (0, 1):
                file[f"data/demo_{number}/x"] = DATA + first + number
    zip_folder(server.folder / "runs", server.folder / "runs.zip")
    for root in (f"{server.url}/runs", f"{server.url}/runs.zip", server.folder / "runs.zip"):
        for path, expected in [
            ("a.hdf5/data/demo_1", [1]),
            ("c.dat/data/demo_*", [4, 5]),
            ("*.hdf5/data/demo_*", [0, 1, 2, 3]),
        ]:
            arrays = [source.open_array("x") for source in open_sources(f"{root}/{path}")]
            assert [read_all(array)[0, 0] - DATA[0, 0] for array in arrays] == expected


@pytest.mark.parametrize("token", [None, "dummy-token"])
def test_a_signature_is_botocores(token):
    auth = pytest.importorskip("botocore.auth")
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import ReadOnlyCredentials

    credentials, path = ReadOnlyCredentials("dummy-id", "dummy", token), "/bucket/a%20b/0.0"
    headers = {"host": "127.0.0.1:9", "x-amz-request-payer": "requester", "user-agent": "x"}
    ours = signing.signed(path, headers, "eu-west-2", credentials)
    signature = ours.pop("authorization").rpartition("=")[2]
    request = AWSRequest("GET", f"http://127.0.0.1:9{path}", ours)
    request.context["timestamp"] = ours["x-amz-date"]
    theirs = auth.S3SigV4Auth(credentials, "s3", "eu-west-2")
    text = theirs.string_to_sign(request, theirs.canonical_request(request))
    assert signature == theirs.signature(text, request)
    assert ours.get("x-amz-security-token") == token


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_dropping_a_store_closes_it_without_waiting(server, request, protocol):
    """The collector may run on a new thread, which the network's thread is waiting to see start."""
    write_v2(server.folder / "bucket", DATA, (4, 6))
    url, options = f"{server.url}/bucket", {}
    if protocol == "s3":
        url, options = "s3://bucket", request.getfixturevalue("s3_options")
    array = open_array(url, **options)
    assert_same(read_all(array), DATA)
    assert server.connections
    is_busy, may_go_on = threading.Event(), threading.Event()

    async def hold_up():
        is_busy.set()
        may_go_on.wait(30)

    network.start(hold_up())
    is_busy.wait(30)
    waiting, wait = [], threading.Condition.wait

    def noting_wait(condition, timeout=None):
        waiting.append(threading.get_ident())
        return wait(condition, timeout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Condition, "wait", noting_wait)
        del array
        gc.collect()
    may_go_on.set()
    assert threading.get_ident() not in waiting
    deadline = time.monotonic() + 30
    while server.connections and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not server.connections


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", ["x.npz", "x.zip"])
def test_a_zip_written_again_is_not_read_at_the_old_places(server, tmp_path, name, is_remote):
    write_v3(tmp_path / "array", DATA, (8, 6), [sharding((2, 6))])
    path = server.folder / name
    if name == "x.npz":
        np.savez(path, x=DATA)
    else:
        zip_folder(tmp_path / "array", path)
    array = open_array(f"{server.url}/{name}" if is_remote else path, "x" * (name == "x.npz"))
    assert_same(read_all(array), DATA)
    with zipfile.ZipFile(path, "a") as archive:  # which moves nothing
        archive.writestr("notes", "later")
    assert_same(read_all(array), DATA)
    np.savez(path.with_name("new.npz"), other=np.arange(999))
    path.with_name("new.npz").replace(path)
    with pytest.raises(StoreError, match="has changed"):
        read_all(array)
