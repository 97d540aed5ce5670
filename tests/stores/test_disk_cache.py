"""cache_dir: a second epoch needs no network, and nothing in the cache can give a wrong value."""

import hashlib
import multiprocessing
import os
import shutil
from pathlib import Path

import numcodecs
import pytest
import torch

from fastpipe import ChunkLoader, FastpipeWarning, StoreError
from fastpipe.stores.cache.disk_cache import FOLDER, DiskCache
from tests.formats.helpers import (
    BYTES,
    assert_same,
    open_array,
    read_all,
    sharding,
    values,
    write_v2,
    write_v3,
    zip_folder,
)

DATA = values((16, 6), "i2")


def cached(server, tmp_path, name=""):
    return open_array(f"{server.url}/{name}").with_cache_dir(tmp_path / "cache", 10**6)


def space_used(folder):
    """By the entries, in whole blocks."""
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in folder.glob("??/*"))


@pytest.mark.parametrize("name", ["plain", "last", "first", "plain.zip"])
def test_a_second_pass_and_a_second_run_need_no_network(server, tmp_path, name):
    write_v2(server.folder / "plain", DATA, (4, 3), numcodecs.Zstd())
    zip_folder(server.folder / "plain", server.folder / "plain.zip")
    write_v3(server.folder / "last", DATA, (8, 6), [sharding((2, 3))])
    write_v3(server.folder / "first", DATA, (8, 6), [sharding((2, 3), location="start")])
    first, later = cached(server, tmp_path, name), cached(server, tmp_path, name)
    assert_same(read_all(first, fetch=True), DATA)
    server.requests.clear()
    assert_same(read_all(first), DATA)  # ranges that were merged are now read one by one
    assert_same(read_all(later), DATA)
    assert server.requests == []


def test_a_loaders_second_epoch_needs_no_network(server, tmp_path):
    data = values((256, 2**14))
    write_v3(server.folder, data, (32, 2**14), [sharding((2, 2**14))])
    loader = ChunkLoader(server.url, 8, True, memory="2MiB", cache_dir=tmp_path / "cache")
    for _ in range(2):
        server.requests.clear()
        assert sorted(map(bytes, torch.cat(list(loader)).numpy())) == sorted(map(bytes, data))
    assert server.requests == []


def test_an_absence_is_remembered_for_one_run_only(server, tmp_path):
    write_v2(server.folder, DATA, (4, 6))
    (server.folder / "1.0").rename(server.folder / "uploading")
    array = cached(server, tmp_path)
    read_all(array)
    server.requests.clear()
    assert not read_all(array)[4:8].any() and server.requests == []
    (server.folder / "uploading").rename(server.folder / "1.0")
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (1000, 1000))
    assert_same(read_all(cached(server, tmp_path)), DATA)


def test_an_array_written_again_is_fetched_again(server, tmp_path):
    for version in (1, 2):
        write_v2(server.folder, DATA + version, (4, 6))
        os.utime(server.folder / ".zarray", (version, version))
        assert_same(read_all(cached(server, tmp_path)), DATA + version)


def test_what_a_kill_leaves_is_fetched_again(server, tmp_path):
    write_v2(server.folder, DATA, (4, 6))
    read_all(cached(server, tmp_path))
    entries = sorted((tmp_path / "cache" / FOLDER).glob("??/*"))
    for entry, left in zip(
        entries, [b"", bytes(4), bytes(52), entries[3].read_bytes()[:30]], strict=True
    ):
        entry.write_bytes(left)
    (tmp_path / "cache" / FOLDER / "used").write_bytes(b"")
    assert_same(read_all(cached(server, tmp_path)), DATA)


def test_a_damaged_download_is_not_kept(server, tmp_path):
    write_v2(server.folder, DATA, (4, 6))
    array, server.faults = cached(server, tmp_path), {"1.0": [b"junk"]}
    with pytest.raises(StoreError, match="too short"):
        read_all(array, fetch=True)
    assert_same(read_all(array), DATA)


def test_a_file_system_that_lists_to_find_a_file_lists_once_a_run(tmp_path, monkeypatch):
    memory = pytest.importorskip("fsspec.implementations.memory").MemoryFileSystem
    dropped, url = [], f"memory://{tmp_path.name}"
    monkeypatch.setattr(memory, "invalidate_cache", lambda _, path=None: dropped.append(path))
    monkeypatch.setattr(memory, "store", {})
    memory().put(f"{write_v2(tmp_path / 'x', DATA, (1, 6))}/", url, recursive=True)
    array = open_array(url)
    for _ in range(2):
        dropped.clear()
        assert_same(read_all(array.with_cache_dir(tmp_path / "cache", 10**6)), DATA)
        assert 1 <= len(dropped) <= 2


def churn(folder, rank):
    cache = DiskCache(folder, 80_000)
    for number in range(150):
        name = str((number * (rank + 1)) % 70)
        found = cache.get(name)
        assert found is None or found == name.encode() * 500
        cache.put(name, name.encode() * 500)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_share_the_limit_and_survive_each_others_death(tmp_path):
    (tmp_path / "notes.txt").write_text("the user's")
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=churn, args=(tmp_path, rank), daemon=True) for rank in range(4)]
    for rank in ranks:
        rank.start()
    ranks[0].join(0.05)
    ranks[0].kill()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks[1:]] == [0, 0, 0]
    assert 40_000 < space_used(tmp_path / FOLDER) <= 80_000
    assert (tmp_path / "notes.txt").exists()


def test_the_longest_unused_goes_first(tmp_path):
    cache = DiskCache(tmp_path, 14_000)
    for name in "abc":
        cache.put(name, bytes(1000))
    for path in tmp_path.rglob("*"):
        os.utime(path, (1000, 1000))
    cache.get("a"), cache.get("c")
    cache.put("d", bytes(1000))
    cache.put("too large", bytes(16_000))
    assert [name for name in [*"abcd", "too large"] if cache.get(name)] == [*"acd"]


def test_a_cache_that_cannot_be_written_only_warns(server, tmp_path):
    write_v2(server.folder, DATA, (4, 6))
    array = cached(server, tmp_path)
    (tmp_path / "cache" / FOLDER / "used").mkdir()
    with pytest.warns(FastpipeWarning, match="cannot write to the cache"):
        assert_same(read_all(array), DATA)


def test_the_first_format_still_opens_and_no_other_is_read(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures" / FOLDER, tmp_path / "old" / FOLDER)
    assert DiskCache(tmp_path / "old", 1000).get("name") == b"value"
    (tmp_path / "old" / FOLDER).rename(tmp_path / "old" / "fastpipe-cache-v2")
    assert DiskCache(tmp_path / "old", 1000).get("name") is None


def test_nothing_outlives_a_run_where_the_server_dates_nothing(server, tmp_path):
    server.stamps = False
    for data in (DATA, DATA + 1):
        write_v3(server.folder, data, (4, *DATA.shape[1:]))
        array = open_array(server.url).with_cache_dir(tmp_path / "cache", 2**20)
        assert_same(read_all(array), data)


@pytest.mark.parametrize("hashes", [False, True])
@pytest.mark.parametrize("codecs", [[BYTES], [sharding((2, 6))]])
def test_a_later_run_fetches_what_was_overwritten_and_no_more(server, tmp_path, hashes, codecs):
    server.hashes, changed = hashes, DATA.copy()
    changed[4:8] += 1
    write_v3(server.folder, DATA, (4, 6), codecs)
    read_all(cached(server, tmp_path))
    shutil.copy(
        write_v3(tmp_path / "new", changed, (4, 6), codecs) / "c/1/0", server.folder / "c/1"
    )
    array = cached(server, tmp_path)
    server.requests.clear()
    assert_same(read_all(array, fetch=True), changed)
    assert {path for path, span in server.requests if span != "bytes=0-0"} == {"c/1/0"}
    server.requests.clear()
    assert_same(read_all(array), changed)
    assert server.requests == []


def test_entries_with_no_stamp_are_misses(server, tmp_path):
    """They are named here as the first release named them."""
    server.hashes, changed = True, DATA.copy()
    changed[:4] += 1
    write_v2(server.folder, changed, (4, 6))
    stamp = hashlib.md5((server.folder / ".zarray").read_bytes()).hexdigest()
    layout = ((16, 6), (4, 6), DATA.dtype.str, [("bytes", {"endian": "little"})])
    for number in range(4):
        name = f'None {server.url} "{stamp}"  {layout}\n{number}.0\nNone'
        DiskCache(tmp_path / "cache", 10**6).put(name, DATA[4 * number :][:4].tobytes())
    array = cached(server, tmp_path)
    server.requests.clear()
    assert_same(read_all(array), changed)
    assert [path for path, span in server.requests if span is None] == ["0.0", "1.0", "2.0", "3.0"]
