"""Stores behind a web server that is slow, flaky or secretive."""

import asyncio
import json
import multiprocessing
import os
import pickle
import shutil
import ssl
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, StoreError
from fastpipe.formats import open_sources
from fastpipe.stores.remote import store as remote
from tests.formats.helpers import (
    assert_same,
    edit_json,
    open_array,
    read,
    read_all,
    sharding,
    values,
    write_group,
    write_json,
    write_v2,
    write_v3,
    zip_folder,
)
from tests.stores.server import Server

DATA = values((16, 6), "i2")
DUMMY_S3 = {
    "key": "dummy-key-id",
    "secret": "dummy-secret",
    "client_kwargs": {"region_name": "us-east-1"},
}


@pytest.fixture(params=["http", "s3"])
def flaky(request, server):
    """The URL and options of a plain array and a sharded one. S3's GET is plain HTTP too."""
    write_v3(server.folder / "bucket/plain", DATA, (4, 6))
    write_v3(server.folder / "bucket/sharded", DATA, (8, 6), [sharding((2, 6))])
    if request.param == "http":
        return f"{server.url}/bucket", {}
    pytest.importorskip("s3fs")
    return "s3://bucket", {**DUMMY_S3, "endpoint_url": server.url}


@pytest.mark.parametrize("version", [2, 3])
def test_groups_globs_lists_and_zips(server, version):
    root = write_group(server.folder / "my run", version)
    for number in (10, 2):
        episode = write_group(root / f"episode_{number}", version, x=DATA + number)
        zip_folder(episode, server.folder / f"{number}.zip")
    url = f"{server.url}/my%20run"
    assert open_sources(url)[0].array_shapes() == {"episode_2/x": (16, 6), "episode_10/x": (16, 6)}
    zip_folder(root, server.folder / "all.archive.zip")
    for source in (
        f"{url}/episode_*",
        [f"{url}/episode_2", f"{url}/episode_10/"],
        f"{server.url}/[12]*.zip",
        f"{server.url}/all.archive.zip/episode_*",
    ):
        arrays = [opened.open_array("x") for opened in open_sources(source)]
        assert all(array.is_remote for array in arrays)
        assert_same(
            np.stack([read_all(a, fetch=True) for a in arrays]), np.stack([DATA + 2, DATA + 10])
        )
    with pytest.raises(FileNotFoundError, match="no store at http"):
        open_sources(f"{server.url}/mistyped")


def test_a_recursive_glob_is_refused_rather_than_matched_in_part(server):
    for path in ("a/1", "a/b/1"):
        write_group(server.folder / "runs" / path, x=DATA)
    zipped = zip_folder(server.folder / "runs", server.folder / "runs.zip", prefix="runs/")
    for source in (f"{server.url}/runs/**/1", f"{zipped}/runs/**/1"):
        with pytest.raises(ValueError, match="each level"):
            open_sources(source)


@pytest.mark.parametrize("keys", [None, ["x"]])
@pytest.mark.parametrize("version", [2, 3])
def test_joined_sources_open_together(server, monkeypatch, version, keys):
    for number in range(12):
        write_group(server.folder / f"episode_{number}", version, x=DATA + number)
    get, alone = remote.RemoteStore.get, []

    def note(store, key, wanted):  # called, though not run, on the thread that will wait
        if threading.current_thread() is threading.main_thread():
            alone.append(f"{store.name}/{key}")
        return get(store, key, wanted)

    def by_helpers(work, items, when):
        assert when
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, items))

    monkeypatch.setattr(remote.RemoteStore, "get", note)
    formats = ("formats.protocol", "formats.recognition", "formats.zarr.source")
    for module in (*formats, "stores.globs", "datasets.table"):
        monkeypatch.setattr(f"fastpipe.{module}.map_concurrently", by_helpers)
    dataset = ChunkDataset(f"{server.url}/episode_*", keys)
    assert not [path for path in alone if "episode_" in path and "episode_0" not in path]
    assert len(set(server.requests)) == len(server.requests)
    assert [dataset[16 * number]["x"][0] - DATA[0, 0] for number in range(12)] == [*range(12)]


def test_a_fault_in_one_joined_source_is_raised_for_it(server):
    for number in range(4):
        write_group(server.folder / f"episode_{number}", x=DATA)
    server.faults = {"episode_2/x/.zarray": [500] * 9}
    with pytest.raises(OSError, match=r"episode_2/x/\.zarray.*500"):
        ChunkDataset(f"{server.url}/episode_*", storage_options={"retries": 0})


def test_passing_faults_are_retried(server, flaky):
    url, options = flaky
    for name, chunk in [("plain", "c/1/0"), ("sharded", "c/1/0"), ("plain", "zarr.json")]:
        for faults in ([500, 503, 429], ["reset", "short", "reset"]):
            server.faults = {f"{name}/{chunk}": faults}
            assert_same(read(f"{url}/{name}", **options), DATA)
            assert not faults
    server.faults = {"sharded/c/0/0": [None, "other range"]}
    assert_same(read(f"{url}/sharded", **options), DATA)


def test_retries_are_bounded_and_back_off(server, flaky, monkeypatch):
    (url, options), waits = flaky, []
    array = open_array(f"{url}/plain", retries=3, **options)
    server.faults = {"c/1/0": [503] * 9}
    monkeypatch.setattr(remote, "sleep", lambda wait: asyncio.sleep(0, waits.append(wait)))
    with pytest.raises(OSError, match=r"plain, chunk c/1/0: the server answered 503.*4 times"):
        read_all(array)
    assert len(server.faults["c/1/0"]) == 5
    assert len(waits) == 3 and waits == sorted(waits) and waits[2] >= 2 * waits[0]


def test_silence_times_out(server, flaky):
    url, options = flaky
    server.faults = {"c/1/0": ["stall"]}
    with pytest.raises(TimeoutError, match="chunk c/1/0: timed out"):
        read(f"{url}/plain", timeout=0.5, retries=0, **options)


def test_a_reply_that_never_ends_times_out(server):
    write_v2(server.folder, DATA, (16, 6))
    server.faults = {"0.0": ["trickle"]}
    with pytest.raises(TimeoutError, match="timed out"):
        read(server.url, timeout=0.05, retries=0)


def test_only_not_found_is_absent(server, flaky):
    url, options = flaky
    for name, rows in [("plain", slice(4, 8)), ("sharded", slice(8, 16))]:
        for status, error in [
            (401, PermissionError),
            (403, PermissionError),
            (400, OSError),
            (410, OSError),
        ]:
            server.faults = {"c/1/0": [status] * 9}
            with pytest.raises(error, match=f"c/1/0.*{status}"):
                read(f"{url}/{name}", **options)
            assert len(server.faults["c/1/0"]) == 8
        server.faults, expected = {"c/1/0": [404]}, DATA.copy()
        expected[rows] = 0
        assert_same(read(f"{url}/{name}", **options), expected)


def test_an_expired_token_is_a_refusal_of_credentials(server, flaky):
    url, options = flaky
    server.faults = {"c/1/0": [(400, "ExpiredToken")]}
    with pytest.raises(PermissionError, match=r"ExpiredToken.*credentials"):
        read(f"{url}/plain", **options)


@pytest.mark.parametrize("cached", [False, True])
def test_a_deleted_store_is_not_read_as_fill(server, flaky, tmp_path, cached):
    url, options = flaky
    arrays = [open_array(f"{url}/{name}", **options) for name in ("plain", "sharded")]
    shutil.rmtree(server.folder / "bucket")
    for array in arrays:
        with pytest.raises(OSError, match=r"chunk.*deleted or moved"):
            read_all(array.with_cache_dir(tmp_path / "cache", 2**20) if cached else array)


@pytest.mark.parametrize("wrapper", ["simplecache", "filecache"])
@pytest.mark.parametrize(("fault", "error"), [(403, PermissionError), (503, OSError)])
def test_a_wrapped_file_system_hides_no_failure(server, tmp_path, wrapper, fault, error):
    write_v3(server.folder / "plain", DATA, (4, 6))
    write_v3(server.folder / "sharded", DATA, (4, 6), [sharding((2, 6), location="start")])
    options = {"retries": 1, wrapper: {"cache_storage": str(tmp_path / "cache")}}
    expected = DATA.copy()
    expected[4:8] = 0
    for name in ("plain", "sharded"):
        url, server.faults = f"{wrapper}::{server.url}/{name}", {"c/1/0": [fault] * 99}
        with pytest.raises(error, match=f"c/1/0.*{fault}"):
            read(url, **options)
        server.faults = {"c/1/0": [404] * 99}
        assert_same(read(url, **options), expected)


def test_google_storage_takes_one_request_a_chunk(server):
    # The plain class, since the default one would ask Google for the kind of bucket.
    kind = pytest.importorskip("gcsfs.core").GCSFileSystem
    write_v3(server.folder / "download/storage/v1/b/bucket/o/x", DATA, (4, 6))
    source = kind(token="anon", endpoint_url=server.url).get_mapper("bucket/x")
    assert_same(read(source), DATA)
    assert len(server.requests) == 1 + 4
    server.faults = {"c/1/0": [403]}
    with pytest.raises(PermissionError, match="c/1/0"):
        read(source)
    server.faults = {"c/1/0": [404]}
    with pytest.raises(StoreError, match="absent"):
        read(source, missing="raise")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https(server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context, secure = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Server(server.folder)
    context.load_cert_chain(certificate, key)
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    write_v3(server.folder, DATA, (8, 6), [sharding((2, 6))])
    with secure:
        url, secure.faults = secure.url.replace("http", "https"), {"c/1/0": ["reset", "short"]}
        assert_same(read(url, ssl=ssl.create_default_context(cafile=certificate)), DATA)
        with pytest.raises(OSError, match="certificate verify failed") as caught:
            read(url)
        assert "tried" not in str(caught.value)


def test_damage_on_the_server(server, flaky):
    url, options = flaky
    for name, stored in [
        ("plain", b""),
        ("plain", bytes(10**6)),
        ("sharded", b""),
        ("sharded", b"x"),
    ]:
        (server.folder / f"bucket/{name}/c/1/0").write_bytes(stored)
        with pytest.raises(StoreError, match=r"c/1/0.* too (short|long)"):
            read(f"{url}/{name}", **options)


def test_neighbours_in_a_shard_share_a_request(server):
    data = values((8, 2**14 + 1))
    write_v3(server.folder, data, data.shape, [sharding((1, data.shape[1]))])
    array, out = open_array(server.url), np.empty_like(data[:1])
    server.requests.clear()
    bands = [6, 0, 1, 2, 7]
    for band, fetched in zip(bands, array.fetch(bands).result(), strict=True):
        array.read_band(band, out, fetched)
        assert_same(out[0], data[band])
    size = data.shape[1]  # the chunks lie in reverse order
    assert sorted(span for _, span in server.requests) == [
        "bytes=-132",
        f"bytes=0-{2 * size - 1}",
        f"bytes={5 * size}-{8 * size - 1}",
    ]


def test_a_server_that_ignores_ranges(server):
    write_v3(server.folder, DATA, (8, 6), [sharding((2, 6))])
    server.honours_ranges = False
    assert_same(read(server.url), DATA)


def test_the_chunks_of_a_band_are_in_flight_together(server):
    write_v2(server.folder, DATA, (16, 1))
    server.meeting = threading.Barrier(6)
    assert_same(read(server.url, retries=0), DATA)


def test_a_loader_keeps_more_requests_in_flight_than_it_has_threads(server):
    data = values((64, 2**15))
    write_v2(server.folder, data, (4, 2**15))
    server.meeting = threading.Barrier(16)
    loader = ChunkLoader(server.url, 8, threads=1, storage_options={"retries": 0})
    assert_same(torch.cat(list(loader)).numpy(), data)


@pytest.mark.parametrize("status", [404, 403])
@pytest.mark.parametrize("version", [2, 3])
def test_a_server_that_cannot_list(server, version, status):
    root = write_group(server.folder / "run", version)
    write_group(root / "data", version, x=DATA)
    server.lists, server.absent_status, url = False, status, f"{server.url}/run"
    assert_same(read(url, "data/x"), DATA)
    with pytest.raises(OSError, match=r"cannot list .* keys="):
        open_sources(url)[0].array_shapes()
    files = {
        p.relative_to(root).as_posix(): p for p in [*root.rglob(".z*"), *root.rglob("*/zarr.json")]
    }
    documents = {
        key.removesuffix("/zarr.json"): json.loads(p.read_bytes()) for key, p in files.items()
    }
    if version == 2:
        write_json(root / ".zmetadata", {"metadata": documents})
    else:
        edit_json(
            root / "zarr.json", consolidated_metadata={"kind": "inline", "metadata": documents}
        )
    [source] = open_sources(url)
    assert source.array_shapes() == {"data/x": (16, 6)}
    assert (source.has_array("meta/episode_ends"), source.attributes) == (False, {})


def test_a_remote_array_with_no_chunk_warns_once(server):
    write_v2(server.folder, DATA, (4, 6))
    for chunk in server.folder.glob("?.0"):
        chunk.unlink()
    with pytest.warns(FastpipeWarning, match="no chunk at all") as caught:
        assert not read(server.url).any()
    assert len(caught) == 1


def test_credentials_reach_the_server_and_nothing_else(server):
    write_group(server.folder / "run", x=DATA)
    hidden = "".join(["hunter", "2"])  # so that no traceback quotes it from this line
    for url, options in [
        (server.url.replace("//", f"//me:{hidden}@") + f"/run?sig={hidden}", {}),
        (server.url + "/run", {"headers": {"Authorization": f"Bearer {hidden}"}}),
    ]:
        server.credentials, server.faults = set(), {}
        options["retries"] = 0
        loader = ChunkLoader(url, 4, storage_options=options)
        [source] = open_sources(url, options)
        array = source.open_array("x")
        shown = [
            source,
            source.name,
            array,
            array.name,
            loader,
            loader.dataset,
            loader.state_dict(),
        ]
        for fault in (403, 500, "reset", "short", b"junk"):
            for key in ("x/0.0", ".zgroup"):
                server.faults = {key: [fault] * 3}
                with pytest.raises((OSError, StoreError)) as caught:
                    read(url, "x", **options)
                shown += traceback.format_exception(caught.value)
        assert hidden not in repr(shown)
        [(query, authorization)] = server.credentials
        assert authorization and query == url.partition("?")[2]


def test_other_libraries_messages_are_scrubbed(server, monkeypatch):
    write_v2(server.folder, DATA, (4, 6))
    array = open_array(server.url, headers={"Authorization": "Bearer t0ken"})

    def fail(*arguments):
        raise ValueError("bad t0ken for https://me:pw@host/x?sig=abc")

    monkeypatch.setattr(remote.HttpTransport, "get", fail)
    with pytest.raises(OSError, match=r"ValueError: bad \*\*\* for https://host/x$"):
        read_all(array)


@pytest.mark.parametrize("url", ["s3://id:hunter/2@bucket/x", "gs://id:hunter2@bucket"])
def test_credentials_in_a_buckets_url_are_refused_unshown(url):
    with pytest.raises(ValueError, match=r"://bucket.*storage_options") as caught:
        open_sources(url)
    assert "hunter" not in str(caught.value)


def check_in_child(array):
    assert_same(read_all(array), DATA)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pickling_and_forking(flaky):
    url, options = flaky
    array = open_array(f"{url}/sharded", **options)
    check_in_child(array)
    check_in_child(pickle.loads(pickle.dumps(array)))
    if hasattr(os, "fork"):
        child = multiprocessing.get_context("fork").Process(
            target=check_in_child, args=(array,), daemon=True
        )
        child.start()
        child.join(30)
        assert child.exitcode == 0


def test_any_other_fsspec_file_system(tmp_path):
    system = pytest.importorskip("fsspec").filesystem("memory")
    write_v3(write_group(tmp_path, 3, y=DATA) / "x", DATA, (8, 6), [sharding((2, 6))])
    system.put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    for source in (f"memory://{tmp_path.name}", system.get_mapper(tmp_path.name)):
        assert open_sources(source)[0].array_shapes() == {"x": (16, 6), "y": (16, 6)}
        assert_same(read(source, "x"), DATA)
        assert_same(read(source, "y"), DATA)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"timeout": 0}, ValueError, "timeout"),
        ({"retries": -1}, ValueError, "retries"),
        ("key", TypeError, "dict"),
    ],
)
def test_wrong_options(server, options, error, message):
    with pytest.raises(error, match=message):
        open_sources(server.url, options)


def test_a_missing_library_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[remote\]"'):
        open_sources(server.url)


def test_the_episode_ends_of_joined_sources_are_read_together(server):
    for number in range(4):
        root = write_group(server.folder / f"run{number}", x=DATA)
        write_group(root / "meta", episode_ends=np.array([3, len(DATA)]))
    server.meeting = threading.Barrier(4)
    urls = [f"{server.url}/run{number}/" for number in range(4)]
    assert len(ChunkDataset(urls, "x", storage_options={"retries": 0}).episode_ends) == 8
